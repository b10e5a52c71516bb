// Matrix-vector products, for decoding.
//
// A row of the grid serves one token or pair, each block has some rows of one matrix, and there are
// about as many blocks as multiprocessors. A block asks L2 for its first weights while the kernels
// ahead still run, computes the whole input row into shared memory, and then multiplies.
//
// Unpacking at the speed of memory leaves few instructions to spare. So a thread keeps to one unit
// of the columns, with that part of the input in registers, and walks down the rows. The threads
// that cover a row are a team. Their partial sums meet in shared memory, in an order that depends
// on the number of columns alone.
#pragma once

#include "formats.cuh"
#include "input.cuh"
#include "product.cuh"
#include "route.cuh"

constexpr int TURNS = 8;  // rows for each team before the partial sums are added up

struct VectorProduct {
  Input input;
  Matrix matrices[MAX_MATRICES];
  int units;       // in a row
  int team_size;   // min(units, ROW_THREADS)
  int teams;       // in a block
  int ahead;       // how many rows ahead of its work a block asks L2 for weights
  Router router;   // if it has ids, the last block of each token routes it
  unsigned* counters;
  Work<32> work;
};

// Where a thread is in its block's rows.
struct Walk {
  Address row;
  unsigned stride;  // to its team's next row
  unsigned ahead;   // from a row to the thread's part of the one that is prefetched meanwhile
  int column, team;
};

// Leaves the partial sums of the block's next `rows` rows. It has `left` in all.
template <class F, class Vector>
DEVICE void multiply_rows(const VectorProduct& p, Vector x, Walk walk, int rows, int left, float* partial) {
#pragma unroll 1
  for (int unit = walk.column; unit < p.units; unit += ROW_THREADS) {
    Address row = walk.row;
    auto weights = x.template load<F>(row, unit);
    const auto part = x.template part<F>(unit);
    float* sum = partial + threadIdx.x;
#pragma unroll 1
    for (int r = walk.team; r < rows; r += p.teams, sum += p.teams * p.team_size) {
      if (r < left - p.ahead) prefetch(row + walk.ahead);
      if (r < rows - p.teams) row += walk.stride;
      float product;
      if constexpr (sizeof(weights) < 64) {  // the registers hold the next row's too
        const auto next = x.template load<F>(row, unit);
        product = x.dot(weights, part, unit);
        weights = next;
      } else {
        product = x.dot(weights, part, unit);
        if (r < rows - p.teams) weights = x.template load<F>(row, unit);
      }
      *sum = unit < ROW_THREADS ? product : *sum + product;
    }
  }
}

// Adds up the partial sums of each row with eight lanes, and calls store(row, sum) in one.
template <class Store>
DEVICE void add_partial_sums(const float* partial, int rows, int per_row, Store store) {
  constexpr int LANES = 8;
  const int lane = threadIdx.x % LANES;
#pragma unroll 1
  for (int r = threadIdx.x / LANES; (r & -(WARP / LANES)) < rows; r += ROW_THREADS / LANES) {
    const float* own = partial + min(r, rows - 1) * per_row;
    float sum = 0;
    if (per_row % 4 == 0) {
#pragma unroll 1
      for (int i = 4 * lane; i < per_row; i += 8 * LANES)
        sum += total(load_quad<true>(own + i, 1)) + total(load_quad<true>(own + i + 4 * LANES, per_row - i - 4 * LANES));
    } else {
#pragma unroll 1
      for (int i = lane; i < per_row; i += LANES) sum += own[i];
    }
    sum = warp_sum<LANES>(sum);
    if (lane == 0 && r < rows) store(r, sum);
  }
}

// A Vector is the input row in shared memory, and store(column, quad) fills it. For the formats F
// that it SERVES, dot multiplies a unit of weights, from load<F>, by the input's, from part<F>.
template <class Vector>
DEVICE void vector_product(const VectorProduct& p, Vector x) {
  __shared__ __align__(16) float partial[TURNS * ROW_THREADS];
  start_next_kernel();
  const Job job = p.work.job(blockIdx.y, 1);
  const Share share = share_of(p.matrices, blockIdx.x);
  const Matrix& m = p.matrices[share.matrix];
  const int rows = min(m.share, m.rows - share.first);

  Walk walk;
  walk.team = threadIdx.x / p.team_size, walk.column = threadIdx.x % p.team_size;
  walk.row = m.row(job, share.first + walk.team), walk.stride = p.teams * m.row_bytes;
  const unsigned own = (unsigned)walk.column * m.row_bytes / p.team_size;
  walk.ahead = p.ahead * m.row_bytes + own;
  if (walk.team >= p.teams) walk.team = rows;  // a thread that is left over has none
#pragma unroll 1
  for (int r = 0; r + walk.team < min(rows, p.ahead); r += p.teams) prefetch(walk.row + (r * m.row_bytes + own));
  if (m.biased && threadIdx.x < rows) prefetch(m.bias_at(job, share.first + threadIdx.x));
  if (p.input.stages & NORMED && 4 * threadIdx.x < p.input.width) prefetch(p.input.norm + 4 * threadIdx.x);

  float* out = m.out + (size_t)p.work.to.row(job, 0) * m.rows + share.first;
  compute_row(p.input, p.work.from.row(job, 0), blockIdx.x == gridDim.x - 1, [&](int c, Quad q) { x.store(c, q); });

#pragma unroll 1
  for (int done = 0; done < rows; done += TURNS * p.teams, walk.row += TURNS * walk.stride) {
    const int now = min(TURNS * p.teams, rows - done);
    __syncthreads();
    if (walk.team < now) {
      with_format(m.type, [&](auto named) {
        using F = typename decltype(named)::Format;
        if constexpr (Vector::template SERVES<F>) multiply_rows<F>(p, x, walk, now, rows - done, partial);
      });
    }
    __syncthreads();
    add_partial_sums(partial, now, p.team_size,
                     [&](int r, float sum) { out[done + r] = sum + m.bias_of(job, share.first + done + r); });
  }
}
