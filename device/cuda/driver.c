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

static CUresult launch_one(CUstream stream, const launch *l, char *params, int may_overlap) {
	CUlaunchAttribute overlap = {
		.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
		.value.programmaticStreamSerializationAllowed = 1,
	};
	CUlaunchConfig config = {
		.gridDimX = l->grid[0], .gridDimY = l->grid[1], .gridDimZ = l->grid[2],
		.blockDimX = l->block[0], .blockDimY = l->block[1], .blockDimZ = l->block[2],
		.sharedMemBytes = l->shared, .hStream = stream,
		.attrs = &overlap, .numAttrs = l->overlap && may_overlap,
	};
	void *param = params + l->params;
	return cuLaunchKernelEx(&config, (CUfunction)l->function, &param, NULL);
}

made sluice_launch(handle ctx, handle stream, const launch *list, int count, char *params) {
	int i = 0;
	IN_CONTEXT(ctx, while (i < count && (status = launch_one((CUstream)stream, &list[i], params, 1)) == CUDA_SUCCESS) i++);
	return (made){status, i};
}

// The capture has a stream of its own, so that it takes in nothing that others queue meanwhile.
static CUresult capture(CUgraphExec *made, const launch *list, int count, char *params, int may_overlap) {
	CUstream stream;
	CUresult status = cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING);
	if (status != CUDA_SUCCESS)
		return status;
	CUgraph graph = NULL;
	if ((status = cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)) == CUDA_SUCCESS) {
		for (int i = 0; i < count && status == CUDA_SUCCESS; i++)
			status = launch_one(stream, &list[i], params, may_overlap);
		CUresult ended = cuStreamEndCapture(stream, &graph);
		status = status == CUDA_SUCCESS ? ended : status;
	}
	if (status == CUDA_SUCCESS)
		status = cuGraphInstantiateWithFlags(made, graph, 0);
	if (graph)
		cuGraphDestroy(graph);
	cuStreamDestroy(stream);
	return status;
}

enum { OVERLAP_IN_GRAPHS_VERSION = 12030 };

made sluice_capture(handle ctx, const launch *list, int count, char *params) {
	CUgraphExec graph = NULL;
	int version = 0;
	cuDriverGetVersion(&version);
	IN_CONTEXT(ctx, status = capture(&graph, list, count, params, version >= OVERLAP_IN_GRAPHS_VERSION));
	return (made){status, (handle)graph};
}

CUresult sluice_graph_launch(handle ctx, handle stream, handle graph) {
	IN_CONTEXT(ctx, status = cuGraphLaunch((CUgraphExec)graph, (CUstream)stream));
	return status;
}

CUresult sluice_graph_destroy(handle ctx, handle graph) {
	IN_CONTEXT(ctx, status = cuGraphExecDestroy((CUgraphExec)graph));
	return status;
}

CUresult sluice_copy(handle ctx, handle stream, CUdeviceptr dst, CUdeviceptr src, size_t n) {
	IN_CONTEXT(ctx, status = cuMemcpyAsync(dst, src, n, (CUstream)stream));
	return status;
}

// Older headers lack these, so here they are as CUDA 12.8 has them.
typedef struct {
	int source_order, source_hint[2], destination_hint[2];
	unsigned flags;
} batch_attributes;

typedef CUresult batch_function(CUdeviceptr *dsts, CUdeviceptr *srcs, size_t *sizes, size_t count,
	batch_attributes *attributes, size_t *starts, size_t runs, size_t *failed, CUstream stream);

enum { BATCH_VERSION = 12080, IN_STREAM_ORDER = 1, MAX_BATCH = 16 };

handle sluice_find_batch(void) {
	void *f = NULL;
	return cuGetProcAddress("cuMemcpyBatchAsync", &f, BATCH_VERSION, 0, NULL) == CUDA_SUCCESS ? (handle)f : 0;
}

static CUresult copy_batch(CUstream stream, batch_function *batch, const transfer *list, size_t count) {
	CUresult status = CUDA_SUCCESS;
	for (size_t i = 0; i < count && status == CUDA_SUCCESS;) {
		CUdeviceptr dsts[MAX_BATCH], srcs[MAX_BATCH];
		size_t sizes[MAX_BATCH], n = 0, start = 0, failed;
		for (; i < count && n < MAX_BATCH; i++) {
			dsts[n] = list[i].dst, srcs[n] = list[i].src, sizes[n] = list[i].n;
			n += list[i].n > 0;
		}
		batch_attributes attributes = {.source_order = IN_STREAM_ORDER};
		status = batch && n > 1 ? batch(dsts, srcs, sizes, n, &attributes, &start, 1, &failed, stream) : CUDA_ERROR_NOT_SUPPORTED;
		if (status == CUDA_ERROR_NOT_SUPPORTED) {
			status = CUDA_SUCCESS;
			for (size_t j = 0; j < n && status == CUDA_SUCCESS; j++)
				status = cuMemcpyAsync(dsts[j], srcs[j], sizes[j], stream);
		}
	}
	return status;
}

CUresult sluice_copy_batch(handle ctx, handle stream, handle batch, const transfer *list, size_t count) {
	IN_CONTEXT(ctx, status = copy_batch((CUstream)stream, (batch_function *)batch, list, count));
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
