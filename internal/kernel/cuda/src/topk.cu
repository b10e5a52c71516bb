// TopK. A block finds the best of one piece of a row, and the last block of the row merges the pieces'.
#include "common.cuh"

constexpr int THREADS = 256;

struct Candidate {
  int index;
  float value;
};

struct TopK {
  const float* x;
  Candidate* out;
  uint64_t* kept;  // (rows, pieces, k)
  unsigned* counters;
  int width, piece, k;
};

// A value's key and its index, as one number that orders them as they rank. Zero is none.
DEVICE uint64_t entry_of(float value, unsigned index) { return (uint64_t)(value != value ? 0xfffffffe : key_of(value)) << 32 | ~index; }

DEVICE uint64_t block_max(uint64_t entry, int turn) {
  __shared__ uint64_t best[2][THREADS / WARP];
  const uint32_t key = warp_max_bits(entry >> 32), rest = warp_max_bits(entry >> 32 == key ? (uint32_t)entry : 0);
  if (threadIdx.x % WARP == 0) best[turn % 2][threadIdx.x / WARP] = (uint64_t)key << 32 | rest;
  __syncthreads();
#pragma unroll
  for (uint64_t other : best[turn % 2]) entry = max(entry, other);
  return entry;
}

// Calls take(turn, entry) in one thread for each of the k best of entry_at(0) to entry_at(n - 1).
template <class Entries, class Take>
DEVICE void take_best(int n, int k, Entries entry_at, Take take) {
  auto best_below = [&](uint64_t limit) {
    uint64_t best = 0;
#pragma unroll 8
    for (int i = threadIdx.x; i < n; i += THREADS)
      if (const uint64_t entry = entry_at(i); entry < limit) best = max(best, entry);
    return best;
  };
  uint64_t own = best_below(~0ull);
#pragma unroll 1
  for (int turn = 0; turn < k; turn++) {
    const uint64_t best = block_max(own, turn);
    if (threadIdx.x == 0) take(turn, best);
    if (own == best && turn + 1 < k) own = best_below(best);
  }
}

// The grid is pieces × rows.
KERNEL __launch_bounds__(THREADS) top_k(const TopK p) {
  begin_kernel();
  const float* x = p.x + (size_t)blockIdx.y * p.width;
  uint64_t* kept = p.kept + (size_t)blockIdx.y * gridDim.x * p.k;
  const int first = blockIdx.x * p.piece;
  take_best(
      min(p.piece, p.width - first), p.k, [&](int i) { return entry_of(x[first + i], first + i); },
      [&](int turn, uint64_t entry) { kept[blockIdx.x * p.k + turn] = entry; });
  if (!last_block(p.counters + blockIdx.y, gridDim.x)) return;

  __shared__ int chosen[THREADS];  // k is at most that
  take_best(
      gridDim.x * p.k, p.k, [&](int i) { return __ldcg(kept + i); }, [&](int turn, uint64_t entry) { chosen[turn] = ~(uint32_t)entry; });
  __syncthreads();
  if (threadIdx.x < p.k) p.out[(size_t)blockIdx.y * p.k + threadIdx.x] = {chosen[threadIdx.x], x[chosen[threadIdx.x]]};
}
