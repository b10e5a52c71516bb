// Matrix-vector products, for decoding.
//
// A row of the grid serves one token or pair, and there are about as many blocks as multiprocessors.
// Each block asks L2 for its share of the weights while the kernels ahead still run, then computes
// the whole input row into shared memory, and then multiplies. A weight row is summed by `lanes`
// lanes in an order that depends on the number of columns alone.
#pragma once

#include "formats.cuh"
#include "input.cuh"
#include "product.cuh"
#include "route.cuh"

struct VectorProduct {
  Input input;
  Matrix matrices[MAX_MATRICES];
  int count;  // of matrices
  int lanes;  // a power of two
  int ahead;  // how many bytes of weights a block asks for before it needs them
  Router router;  // if it has ids, the last block of each token routes it
  unsigned* counters;
  Work<32> work;
};

struct Share {
  int first, rows;
};

DEVICE Share share_of(const Matrix& m) {
  int first = min(m.rows, (int)blockIdx.x * m.share);
  return {first, min(m.share, m.rows - first)};
}

DEVICE void prefetch_start(const VectorProduct& p, const Job& job) {
  const int warp = threadIdx.x / WARP;
  if (warp < p.count) {
    const Matrix& m = p.matrices[warp];
    Share share = share_of(m);
    prefetch_range(m.row(job, share.first), min((size_t)p.ahead, (size_t)share.rows * m.row_bytes));
  } else if (warp == MAX_MATRICES && p.input.normed) {
    prefetch_range(p.input.norm, 4 * p.input.width);
  }
}

// Multiplies the block's share of m. The warp starts at row `next` of it, and leaves there where it
// starts in the next matrix, so that small matrices do not all fall to the first warps.
template <class Dot>
DEVICE void multiply_share(const VectorProduct& p, const Matrix& m, const Job& job, int out_row, int& next, Dot dot) {
  const Share share = share_of(m);
  const int shift = __ffs(p.lanes) - 1, together = WARP >> shift;
  const int lane = threadIdx.x & (p.lanes - 1), mine = threadIdx.x % WARP >> shift;
  const uint8_t* weights = m.row(job, share.first);
  const size_t bytes = (size_t)share.rows * m.row_bytes;
  float* out = m.out + (size_t)out_row * m.rows + share.first;
#pragma unroll 1
  for (; next < share.rows; next += ROW_THREADS >> shift) {
    if (size_t later = (size_t)next * m.row_bytes + p.ahead; later < bytes)
      prefetch_range(weights + later, min(bytes - later, (size_t)(together * m.row_bytes)));
    int r = min(next + mine, share.rows - 1);
    float bias = m.bias_of(job, share.first + r);
    float sum = dot(weights + (size_t)r * m.row_bytes, lane);
#pragma unroll
    for (int step = WARP / 2; step > 0; step /= 2) {
      float other = __shfl_xor_sync(ALL_LANES, sum, step);
      if (step < p.lanes) sum += other;
    }
    if (lane == 0 && r == next + mine) out[r] = sum + bias;
  }
  next -= (share.rows + together - 1) & -together;
}

// A Vector is the input row in shared memory: store(column, quad) fills it, and for the formats F
// that it SERVES, dot<F>(row, lane, lanes) is one lane's part of its product with a row of weights.
template <class Vector>
DEVICE void vector_product(const VectorProduct& p, const Job& job, Vector x) {
  start_next_kernel();
  prefetch_start(p, job);
  await_inputs();
  const int out_row = p.work.to.row(job, 0);
  compute_row(p.input, p.work.from.row(job, 0), blockIdx.x == gridDim.x - 1, [&](int c, Quad q) { x.store(c, q); });
  __syncthreads();

  int next = threadIdx.x / WARP * (WARP >> (__ffs(p.lanes) - 1));
#pragma unroll 1
  for (int i = 0; i < p.count; i++) {
    with_format(p.matrices[i].type, [&](auto format) {
      using F = decltype(format);
      if constexpr (Vector::template SERVES<F>)
        multiply_share(p, p.matrices[i], job, out_row, next,
                       [&](const uint8_t* row, int lane) { return x.template dot<F>(row, lane, p.lanes); });
    });
  }
}
