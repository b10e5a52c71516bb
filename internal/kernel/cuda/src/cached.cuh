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

// Stores 16 bytes at any address.
DEVICE void store_chunk(Address to, uint4 v) {
  if (to % 16 == 0) {
    *reinterpret_cast<uint4*>(to) = v;
    return;
  }
#pragma unroll 1
  for (int i = 0; i < 4; i++, to += 4, v = {v.y, v.z, v.w}) {
    if (to % 4 == 0) {
      *reinterpret_cast<uint32_t*>(to) = v.x;
    } else {
#pragma unroll
      for (int j = 0; j < 4; j++) reinterpret_cast<uint8_t*>(to)[j] = v.x >> 8 * j;
    }
  }
}

// A block copies n aligned chunks of the source. Each thread keeps several loads in flight, since one takes a
// round trip over PCIe. A warp's load starts at a cache line of the source, which spares the link short packets.
//
// The next kernel may start once the last loads are on their way: its own then follow without a pause,
// and hold up none of these.
DEVICE void copy_across(Address to, Address from, int n) {
  constexpr int IN_FLIGHT = 4, LINE = 128;
#pragma unroll 1
  for (int first = threadIdx.x - from % LINE / 16; first < n; first += IN_FLIGHT * ROW_THREADS) {
    uint4 loaded[IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; i++)
      if (const unsigned at = first + i * ROW_THREADS; at < n) loaded[i] = reinterpret_cast<const uint4*>(from)[at];
    if (first + IN_FLIGHT * ROW_THREADS >= n) start_next_kernel();
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; i++)
      if (const unsigned at = first + i * ROW_THREADS; at < n) store_chunk(to + 16 * at, loaded[i]);
  }
}

// Brings the bytes [lo, hi) of a slot from the host. A few on either side may come too, which keeps the
// loads wide; whoever else writes those writes the same.
DEVICE void gather_range(const Source* sources, int pieces, Address slot, unsigned lo, unsigned hi) {
#pragma unroll 1
  for (int i = 0; i < pieces; i++) {
    const Source s = sources[i];
    if (hi <= s.offset || lo >= s.offset + s.bytes) continue;
    // These count from the start of the source's first chunk, which like its last may be only partly its own.
    const unsigned skew = s.from % 16, first = max((max(lo, s.offset) - s.offset + skew) & ~15u, skew);
    const unsigned end = min((hi - s.offset + skew + 15) & ~15u, skew + s.bytes);
    const unsigned whole = min((first + 15) & ~15u, end), tail = max(end & ~15u, whole);
    const Address to = slot + s.offset - skew, from = s.from - skew;
    const unsigned odd = first + threadIdx.x + (first + threadIdx.x < whole ? 0 : tail - whole);
    if (odd < end) *reinterpret_cast<uint8_t*>(to + odd) = *reinterpret_cast<const uint8_t*>(from + odd);
    copy_across(to + whole, from + whole, (tail - whole) / 16);
  }
}

// Brings a block's share of a matrix, of its bias and of its scales. The block must meet at a barrier before
// it reads them.
DEVICE void gather_share(const Matrix (&matrices)[MAX_MATRICES], const Source* sources, int pieces, Address slot) {
  const Share share = share_of(matrices, blockIdx.x);
  const Matrix& m = matrices[share.matrix];
  const unsigned end = min(share.first + m.share, m.rows);
#pragma unroll 1
  for (int part = 0; part < 3; part++) {  // one copy of the code
    const Table rows = part == 0 ? Table{m.data, (unsigned)m.row_bytes} : part == 1 ? Table{m.bias, 4u * m.biased} : m.scales;
    if (rows.line_bytes) gather_range(sources, pieces, slot, rows.line(share.first), rows.line(end - 1) + rows.line_bytes);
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
