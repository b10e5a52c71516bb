// What the launches of a CachedExperts share. The kernel `dispatch` looks the experts up and leaves a
// Dispatch. The vector products that follow take their jobs from it, and an extra row of their blocks
// moves what has to cross PCIe meanwhile.
#pragma once

#include "product.cuh"

// The twin of kernel.Source.
struct Source {
  Address from;
  uint32_t offset, bytes;
};

// The twin of kernel.Split.
constexpr int SPLIT_UNIT = 64, SPLIT_MISSES = 9;
struct Split {
  int credit, late;
  int gathered[SPLIT_MISSES + 1];
};

// The twin of kernel.HostShare.
struct HostShare {
  Split* split;
  float *x, *out;
  volatile int *done, *late;
};

struct Gathered {
  Address slot;
  const Source* sources;
};

// Each array has room for every pair. The jobs that are left over have a count of zero.
struct Dispatch {
  Job *hit_jobs, *gathered_jobs, *all_jobs;
  int* pairs;  // of the jobs
  Gathered* gathered;
  int* host_pairs;
  int* counts;  // of gathered, and of host_pairs
};

// Reads what an earlier kernel wrote, past L1.
template <class T>
DEVICE T fresh(const T* p) {
  return *const_cast<const volatile T*>(p);
}

// A token's weights flush L2, so a block asks again for the start of a layer's table of slots.
DEVICE void prefetch_slots(const Address* slots) {
  if (threadIdx.x < WARP) prefetch(slots + 8 * threadIdx.x);
}

// Each thread keeps several loads in flight, since one takes a round trip over PCIe. A warp's load
// starts at a cache line of the source, which spares the link short packets.
template <class T>
DEVICE void copy_across(Address to, Address from, unsigned bytes) {
  constexpr int IN_FLIGHT = 4, LINE = 128;
  const int n = bytes / sizeof(T), stride = gridDim.x * blockDim.x;
#pragma unroll 1
  for (int first = blockIdx.x * blockDim.x + threadIdx.x - from % LINE / sizeof(T); first < n; first += IN_FLIGHT * stride) {
    T loaded[IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; i++)
      if (const unsigned at = first + i * stride; at < n) loaded[i] = reinterpret_cast<const T*>(from)[at];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; i++)
      if (const unsigned at = first + i * stride; at < n) reinterpret_cast<T*>(to)[at] = loaded[i];
  }
}

DEVICE void gather_experts(const Dispatch& d, int pieces) {
  const int count = fresh(&d.counts[0]);
#pragma unroll 1
  for (int i = 0; i < count * pieces; i++) {
    const Gathered* expert = &d.gathered[i / pieces];
    const Source s = fresh(&expert->sources)[i % pieces];
    const Address to = fresh(&expert->slot) + s.offset, alignment = to | s.from | s.bytes;
    if (alignment % 16 == 0) {
      copy_across<uint4>(to, s.from, s.bytes);
    } else if (alignment % 4 == 0) {
      copy_across<uint32_t>(to, s.from, s.bytes);
    } else {
      copy_across<uint8_t>(to, s.from, s.bytes);
    }
  }
}

constexpr uint64_t HOST_DEADLINE_NS = 50'000'000;  // kernel.HostDeadline

DEVICE uint64_t nanoseconds() {
  uint64_t t;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(t));
  return t;
}

// Reports to the whole block whether the host has answered in time.
DEVICE bool await_host(const HostShare& host) {
  bool late = false;
  if (threadIdx.x == 0) {
    for (const uint64_t start = nanoseconds(); !*host.done && !late;) late = nanoseconds() - start > HOST_DEADLINE_NS;
    if (late) host.split->late = *host.late = 1;
    __threadfence_system();
  }
  return !__syncthreads_or(late);
}

// Brings the CPU's results to `out`, a block for each.
DEVICE void collect_results(const Dispatch& d, const HostShare& host, float* out, int width) {
  const int count = fresh(&d.counts[1]);
  if (blockIdx.x >= count || !await_host(host)) return;
#pragma unroll 1
  for (int i = blockIdx.x; i < count; i += gridDim.x) {
    const size_t row = (size_t)fresh(&d.host_pairs[i]) * width;
#pragma unroll 4
    for (int c = threadIdx.x; c < width; c += blockDim.x) out[row + c] = __ldcv(host.out + row + c);
  }
}
