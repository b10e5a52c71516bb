//go:build gpu

#include "driver.h"

// IN_CONTEXT runs a statement that sets status, with ctx current. A thread that had no context
// keeps ours, which makes the next call cheaper. One that had the caller's own gets it back.
#define IN_CONTEXT(ctx, statement)                                \
	CUcontext before = NULL;                                      \
	CUresult status = cuCtxGetCurrent(&before);                   \
	if (status == CUDA_SUCCESS && before != (CUcontext)(ctx))     \
		status = cuCtxSetCurrent((CUcontext)(ctx));               \
	if (status == CUDA_SUCCESS) {                                 \
		statement;                                                \
		if (before != NULL && before != (CUcontext)(ctx))         \
			cuCtxSetCurrent(before);                              \
	}

static CUresult launch_one(CUstream stream, const launch *l, char *params) {
	CUlaunchAttribute overlap = {
		.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
		.value.programmaticStreamSerializationAllowed = 1,
	};
	CUlaunchConfig config = {
		.gridDimX = l->grid[0], .gridDimY = l->grid[1], .gridDimZ = l->grid[2],
		.blockDimX = l->block[0], .blockDimY = l->block[1], .blockDimZ = l->block[2],
		.sharedMemBytes = l->shared, .hStream = stream,
		.attrs = &overlap, .numAttrs = l->overlap ? 1 : 0,
	};
	void *param = params + l->params;
	return cuLaunchKernelEx(&config, (CUfunction)l->function, &param, NULL);
}

made sluice_launch(handle ctx, handle stream, const launch *list, int count, char *params) {
	int i = 0;
	IN_CONTEXT(ctx, while (i < count && (status = launch_one((CUstream)stream, &list[i], params)) == CUDA_SUCCESS) i++);
	return (made){status, i};
}

CUresult sluice_copy(handle ctx, handle stream, CUdeviceptr dst, CUdeviceptr src, size_t n) {
	IN_CONTEXT(ctx, status = cuMemcpyAsync(dst, src, n, (CUstream)stream));
	return status;
}

CUresult sluice_fill(handle ctx, handle stream, CUdeviceptr dst, unsigned char value, size_t n) {
	IN_CONTEXT(ctx, status = cuMemsetD8Async(dst, value, n, (CUstream)stream));
	return status;
}

CUresult sluice_record(handle ctx, handle stream, handle event) {
	IN_CONTEXT(ctx, status = cuEventRecord((CUevent)event, (CUstream)stream));
	return status;
}

CUresult sluice_wait(handle ctx, handle stream, handle event) {
	IN_CONTEXT(ctx, status = cuStreamWaitEvent((CUstream)stream, (CUevent)event, 0));
	return status;
}

CUresult sluice_stream_sync(handle ctx, handle stream) {
	IN_CONTEXT(ctx, status = cuStreamSynchronize((CUstream)stream));
	return status;
}

made sluice_event_create(handle ctx) {
	CUevent event = NULL;
	IN_CONTEXT(ctx, status = cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
	return (made){status, (handle)event};
}

CUresult sluice_event_query(handle ctx, handle event) {
	IN_CONTEXT(ctx, status = cuEventQuery((CUevent)event));
	return status;
}

CUresult sluice_event_sync(handle ctx, handle event) {
	IN_CONTEXT(ctx, status = cuEventSynchronize((CUevent)event));
	return status;
}

CUresult sluice_event_destroy(handle ctx, handle event) {
	IN_CONTEXT(ctx, status = cuEventDestroy((CUevent)event));
	return status;
}
