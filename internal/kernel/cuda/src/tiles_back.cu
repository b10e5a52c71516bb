// MatMulBack on tensor cores.
//
// The sum runs over the matrix's rows, which no lane can decode along, so here the weights do pass
// through shared memory, and are read back transposed. The gradient comes from stage_rows, as scaled
// halves. Each row of the grid sums one part of the matrix's rows, into a result of its own.
#include "halves.cuh"
#include "product.cuh"

constexpr int THREADS = 128;  // a block has STEP columns, 32 for each warp
constexpr int DEPTH = 64;     // rows at a time
constexpr int SLICES = DEPTH * STEP / SLICE / THREADS;  // that a thread decodes of them

// In chunks of 8 halves. The one that is spare staggers the rows over the banks.
struct Shared {
  uint4 grad[2][TILE_TOKENS][DEPTH / 8 + 1];
  uint4 weights[DEPTH][STEP / 8 + 1];
};

// Starts copying one step of the gradient. A job's rows are consecutive.
DEVICE void fetch_step(const TiledProduct& p, const Job& job, Shared& shared, int step) {
  constexpr int CHUNKS = DEPTH / 8;
  const uint4* grad = static_cast<const uint4*>(p.x) + step * CHUNKS;
#pragma unroll
  for (int i = 0; i < TILE_TOKENS * CHUNKS / THREADS; i++) {
    const int token = threadIdx.x / CHUNKS + i * (THREADS / CHUNKS), chunk = threadIdx.x % CHUNKS;
    const size_t row = job.first + min(token, job.count - 1);
    copy_async(&shared.grad[step % 2][token][chunk], grad + row * (p.x_stride / 8) + chunk, token < job.count);
  }
  commit_copies();
}

DEVICE void store_slice(uint4 (&row)[STEP / 8 + 1], const uint32_t (&w)[SLICE / 2], int span) {
#pragma unroll
  for (int i = 0; i < 4; i++)
    row[2 * run_of_slice(span, threadIdx.x % 4, i / 2) + i % 2] = {w[4 * i], w[4 * i + 1], w[4 * i + 2], w[4 * i + 3]};
}

DEVICE void multiply_step(float (&sums)[TILE_TOKENS / 16][4][4], const Shared& shared, int step, int tokens) {
  const int lane = threadIdx.x % WARP, first = threadIdx.x / WARP * 4;
#pragma unroll
  for (int k = 0; k < DEPTH / 16; k++) {
    uint32_t w[2][4];
#pragma unroll
    for (int i = 0; i < 2; i++) load_matrices_transposed(w[i], &shared.weights[16 * k + lane % 16][first + 2 * i + lane / 16]);
#pragma unroll
    for (int m = 0; m < TILE_TOKENS / 16; m++) {
      if (16 * m >= tokens) break;
      uint32_t grad[4];
      load_matrices(grad, &shared.grad[step % 2][16 * m + lane % 16][2 * k + lane / 16]);
#pragma unroll
      for (int n = 0; n < 4; n++) mma(sums[m][n], grad, w[n / 2][n % 2 * 2], w[n / 2][n % 2 * 2 + 1]);
    }
  }
}

DEVICE void store_sums(const TiledProduct& p, const Tile& tile, const float (&sums)[TILE_TOKENS / 16][4][4]) {
  const int first = tile.first + threadIdx.x / WARP * WARP + threadIdx.x % 4 * 2;
#pragma unroll
  for (int i = 0; i < TILE_TOKENS / 8; i++) {
    const int token = 8 * i + threadIdx.x % WARP / 4, row = tile.job.first + token;
    if (token >= tile.job.count) return;
    float* out = p.matrices[0].out + ((size_t)blockIdx.y * p.work.tokens + row) * p.cols + first;
    const float scale = p.scales[row];
    float before[8];
#pragma unroll
    for (int j = 0; j < 8; j++) before[j] = p.accumulate && first + j / 2 * 8 + j % 2 < p.cols ? out[j / 2 * 8 + j % 2] : 0;
#pragma unroll
    for (int j = 0; j < 8; j++)
      if (first + j / 2 * 8 + j % 2 < p.cols) out[j / 2 * 8 + j % 2] = fmaf(sums[i / 2][j / 2][i % 2 * 2 + j % 2], scale, before[j]);
  }
}

KERNEL __launch_bounds__(THREADS, 3) tiles_back(const __grid_constant__ TiledProduct p) {
  __shared__ Shared shared;
  const Tile tile = p.tile();
  const Matrix& m = p.matrices[0];
  const int steps = (m.rows + DEPTH - 1) / DEPTH, share = (steps + gridDim.y - 1) / gridDim.y;
  const int first = blockIdx.y * share, end = min(first + share, steps);
  int span = 1, offset = 0, bytes = 0;  // of the block's columns, in a row
  with_format(m.type, [&](auto named) {
    using F = typename decltype(named)::Format;
    span = F::SPAN, offset = tile.first / F::VALUES * F::BYTES, bytes = (STEP + F::VALUES - 1) / F::VALUES * F::BYTES;
  });
  // The gradient is zero past the last row, so any finite weights serve there.
  auto row_of = [&](int step, int i) { return m.weights(tile.job, min(step * DEPTH + i * (THREADS / 4) + (int)threadIdx.x / 4, m.rows - 1)); };

  begin_kernel();
  if (first < end) fetch_step(p, tile.job, shared, first);
  float sums[TILE_TOKENS / 16][4][4] = {};
#pragma unroll 1
  for (int step = first; step < end; step++) {
    constexpr int STEPS_AHEAD = 3;
    uint32_t w[SLICES][SLICE / 2];
#pragma unroll
    for (int i = 0; i < SLICES; i++) prefetch(row_of(step + STEPS_AHEAD, i).blocks + min(offset + (int)threadIdx.x % 4 * bytes / 3, m.row_bytes - 1));
    with_format(m.type, [&](auto named) {
#pragma unroll
      for (int i = 0; i < SLICES; i++)
        decode_halves<typename decltype(named)::Format>(row_of(step, i), p.cols, tile.first / SLICE + threadIdx.x % 4, w[i]);
    });
    __syncthreads();
#pragma unroll
    for (int i = 0; i < SLICES; i++) store_slice(shared.weights[i * (THREADS / 4) + threadIdx.x / 4], w[i], span);
    await_copies<0>();
    __syncthreads();
    if (step + 1 < end) fetch_step(p, tile.job, shared, step + 1);
    multiply_step(sums, shared, step, tile.job.count);
  }
  store_sums(p, tile, sums);
}
