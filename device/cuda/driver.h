// The driver calls that are made too often to go through gorgonia.org/cu.
//
// A context is current per OS thread, and a goroutine may change threads between two cgo calls
// but not during one. So each function here enters the context, does its work and leaves, and
// needs no locked thread. Handles cross as integers, which Go neither checks nor moves to its heap.
#pragma once

#include <cuda.h>
#include <stdint.h>

typedef uintptr_t handle;

// What a call that makes something returns.
typedef struct {
	CUresult status;
	handle value;
} made;

typedef struct {
	handle function;
	unsigned grid[3], block[3], shared;
	unsigned params; // offset of the kernel's parameter in the list's buffer
	int overlap;
} launch;

// The twin of device.Transfer.
typedef struct {
	CUdeviceptr dst, src;
	size_t n;
} transfer;

// sluice_find_batch returns the driver's cuMemcpyBatchAsync, which came with CUDA 12.8, or zero.
handle sluice_find_batch(void);
CUresult sluice_copy_batch(handle ctx, handle stream, handle batch, const transfer *list, size_t count);

// sluice_launch stops at the first failure, whose index is the value.
made sluice_launch(handle ctx, handle stream, const launch *list, int count, char *params);
// sluice_capture makes an executable graph of the launches.
made sluice_capture(handle ctx, const launch *list, int count, char *params);
CUresult sluice_graph_launch(handle ctx, handle stream, handle graph);
CUresult sluice_graph_destroy(handle ctx, handle graph);

CUresult sluice_copy(handle ctx, handle stream, CUdeviceptr dst, CUdeviceptr src, size_t n);
CUresult sluice_fill(handle ctx, handle stream, CUdeviceptr dst, unsigned char value, size_t n);
CUresult sluice_record(handle ctx, handle stream, handle event);
CUresult sluice_wait(handle ctx, handle stream, handle event);
CUresult sluice_stream_sync(handle ctx, handle stream);

made sluice_event_create(handle ctx);
CUresult sluice_event_query(handle ctx, handle event);
CUresult sluice_event_sync(handle ctx, handle event);
CUresult sluice_event_destroy(handle ctx, handle event);
