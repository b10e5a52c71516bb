// What the launches of a CachedExperts share. Its vector products take their jobs from a Dispatch,
// which dispatch.cuh leaves. A block whose expert is missing gathers the very rows that it multiplies,
// so none waits for another's.
#pragma once

#include "input.cuh"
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
  unsigned step;
  int gathered[SPLIT_MISSES + 1];
};

// The twin of kernel.HostShare.
struct HostShare {
  Split* split;
  unsigned* used;
  float *x, *out;
  volatile int *done, *late;
};

// Each array has room for every pair. The jobs that are left over have a count of zero.
struct Dispatch {
  Job* jobs;        // the first of each expert that is gathered, and then all those of the hits
  Job* later_jobs;  // the others of the gathered experts
  int* pairs;              // of both
  const Source** sources;  // for each of jobs, its expert's if that is gathered, or null
  int *host_pairs, *host_count;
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

// A block copies. Each thread keeps several loads in flight, since one takes a round trip over PCIe. A
// warp's load starts at a cache line of the source, which spares the link short packets.
//
// The next kernel may start once the last loads are on their way: its own then follow without a pause,
// and hold up none of these.
template <class T>
DEVICE void copy_across(Address to, Address from, unsigned bytes) {
  constexpr int IN_FLIGHT = 4, LINE = 128;
  const int n = bytes / sizeof(T);
#pragma unroll 1
  for (int first = threadIdx.x - from % LINE / sizeof(T); first < n; first += IN_FLIGHT * ROW_THREADS) {
    T loaded[IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; i++)
      if (const unsigned at = first + i * ROW_THREADS; at < n) loaded[i] = reinterpret_cast<const T*>(from)[at];
    if (first + IN_FLIGHT * ROW_THREADS >= n) start_next_kernel();
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; i++)
      if (const unsigned at = first + i * ROW_THREADS; at < n) reinterpret_cast<T*>(to)[at] = loaded[i];
  }
}

// Brings the bytes [lo, hi) of a slot from the host. A few on either side may come too, which keeps the
// loads wide; whoever else writes those writes the same.
DEVICE void gather_range(const Source* sources, int pieces, Address slot, unsigned lo, unsigned hi) {
#pragma unroll 1
  for (int i = 0; i < pieces; i++) {
    const Source s = sources[i];
    if (hi <= s.offset || lo >= s.offset + s.bytes) continue;
    const unsigned first = (max(lo, s.offset) - s.offset) & ~15u, bytes = min((hi - s.offset + 15) & ~15u, s.bytes) - first;
    const Address to = slot + s.offset + first, from = s.from + first, alignment = to | from | bytes;
    if (alignment % 16 == 0) {
      copy_across<uint4>(to, from, bytes);
    } else if (alignment % 4 == 0) {
      copy_across<uint32_t>(to, from, bytes);
    } else {
      copy_across<uint8_t>(to, from, bytes);
    }
  }
}

// Brings a block's share of a matrix and of its bias. The block must meet at a barrier before it reads them.
DEVICE void gather_share(const Matrix (&matrices)[MAX_MATRICES], const Source* sources, int pieces, Address slot) {
  const Share share = share_of(matrices, blockIdx.x);
  const Matrix& m = matrices[share.matrix];
  const unsigned end = min(share.first + m.share, m.rows);
#pragma unroll 1
  for (int bias = 0; bias <= m.biased; bias++) {
    const unsigned start = bias ? m.bias : m.data, size = bias ? 4 : m.row_bytes;
    gather_range(sources, pieces, slot, start + share.first * size, start + end * size);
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
  const int count = fresh(d.host_count);
  if (blockIdx.x >= count || !await_host(host)) return;
#pragma unroll 1
  for (int i = blockIdx.x; i < count; i += gridDim.x) {
    const size_t row = (size_t)fresh(&d.host_pairs[i]) * width;
#pragma unroll 4
    for (int c = threadIdx.x; c < width; c += blockDim.x) out[row + c] = __ldcv(host.out + row + c);
  }
}
