// The tiled product on tensor cores, for prompts.
//
// Weights never pass through shared memory. A sum does not care about the order of its terms, so
// the four lanes that share a row of an mma's first operand each decode one whole slice of it, and
// take the input's values in the same order. The input comes from stage_rows, as scaled halves.
#include "halves.cuh"
#include "product.cuh"

constexpr int THREADS = 128;           // and rows in a tile: 32 for each warp, of which a lane decodes 4
constexpr int CHUNKS = STEP * 2 / 16;  // of 16 bytes, in a token's step
constexpr int STEPS_AHEAD = 4;         // how early weights are asked of L2

struct Shared {
  uint4 x[2][TILE_TOKENS][CHUNKS];
  unsigned from[TILE_TOKENS], to[TILE_TOKENS];
  float scales[TILE_TOKENS];
};

// Where a token keeps a chunk. The eight that two tokens' lanes read at once then lie in different
// banks, whatever the format's SPAN.
DEVICE unsigned place(unsigned token, unsigned chunk) { return chunk ^ (chunk & 8 ? 6 : 0) ^ token % 2; }

// Starts copying one step of the input.
DEVICE void fetch_step(const TiledProduct& p, Shared& shared, int tokens, int step) {
  constexpr int AT_ONCE = THREADS / CHUNKS;
  const int chunk = threadIdx.x % CHUNKS, first = threadIdx.x / CHUNKS;
  const char* x = static_cast<const char*>(p.x) + (step * CHUNKS + chunk) * 16;
  uint4* to = &shared.x[step % 2][first][place(first, chunk)];
  unsigned rows[TILE_TOKENS / AT_ONCE];
#pragma unroll
  for (int i = 0; i < TILE_TOKENS / AT_ONCE; i++) rows[i] = shared.from[first + i * AT_ONCE];
#pragma unroll
  for (int i = 0; i < TILE_TOKENS / AT_ONCE; i++)
    copy_async(to + i * THREADS, x + (size_t)rows[i] * (2u * p.x_stride), first + i * AT_ONCE < tokens);
  commit_copies();
}

// Adds one step to the sums of a warp's 32 rows, 16 tokens at a time.
DEVICE void multiply_step(float (&sums)[TILE_TOKENS / 8][2][4], const uint32_t (&w)[4][SLICE / 2],
                          const uint4 (&x)[TILE_TOKENS][CHUNKS], int tokens, int span) {
  const int g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
#pragma unroll
  for (int first = 0; first < TILE_TOKENS / 8; first += 2) {
    if (first * 8 >= tokens) break;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const unsigned at = place(g, 2 * run_of_slice(span, t, i / 2) + i % 2);
      const uint4 b[2] = {x[first * 8 + g][at], x[first * 8 + 8 + g][at]};
#pragma unroll
      for (int j = 0; j < 8; j++) {
        const int m = j % 2, n = j / 2 % 2, late = j / 4, k = 4 * i + 2 * late;
        const uint32_t a[4] = {w[2 * m][k], w[2 * m + 1][k], w[2 * m][k + 1], w[2 * m + 1][k + 1]};
        mma(sums[first + n][m], a, late ? b[n].z : b[n].x, late ? b[n].w : b[n].y);
      }
    }
  }
}

DEVICE void store_sums(const Matrix& m, const Job& job, const Shared& shared, int first_row,
                       const float (&sums)[TILE_TOKENS / 8][2][4]) {
  float bias[4];
#pragma unroll
  for (int i = 0; i < 4; i++) bias[i] = m.bias_of(job, min(first_row + 8 * i, m.rows - 1));
#pragma unroll
  for (int j = 0; j < TILE_TOKENS / 4; j++) {
    const int token = j / 2 * 8 + threadIdx.x % 4 * 2 + j % 2;
    const float scale = shared.scales[token];
    float* out = m.out + (size_t)shared.to[token] * m.rows + first_row;
#pragma unroll
    for (int i = 0; i < 4; i++)
      if (token < job.count && first_row + 8 * i < m.rows) out[8 * i] = fmaf(sums[j / 2][i / 2][i % 2 * 2 + j % 2], scale, bias[i]);
  }
}

KERNEL __launch_bounds__(THREADS, 3) tiles_halves(const __grid_constant__ TiledProduct p) {
  __shared__ Shared shared;
  const Tile tile = p.tile();
  const Matrix& m = p.matrices[tile.matrix];
  const int first_row = tile.first + threadIdx.x / WARP * WARP + threadIdx.x % WARP / 4;  // then every eighth
  int span = 1, step_bytes = 0;
  with_format(m.type, [&](auto named) {
    using F = typename decltype(named)::Format;
    span = F::SPAN, step_bytes = STEP * F::BYTES / F::VALUES;
  });
  const WeightRow own_row = m.weights(tile.job, min(tile.first + (int)threadIdx.x, m.rows - 1));
  auto prefetch_step = [&](int step) {
#pragma unroll 1
    for (int at = step * step_bytes; at < min((step + 1) * step_bytes, m.row_bytes); at += 64) prefetch(own_row.blocks + at);
  };

  start_next_kernel();
#pragma unroll 1
  for (int step = 0; step < STEPS_AHEAD; step++) prefetch_step(step);
#pragma unroll 1
  for (int at = 0; at < m.scales.line_bytes; at += 64) prefetch(own_row.scales + at);
  await_inputs();
  if (threadIdx.x < TILE_TOKENS) {
    int i = min((int)threadIdx.x, tile.job.count - 1);
    shared.from[threadIdx.x] = p.work.from.row(tile.job, i);
    shared.to[threadIdx.x] = p.work.to.row(tile.job, i);
    shared.scales[threadIdx.x] = p.scales[shared.from[threadIdx.x]];
  }
  __syncthreads();
  fetch_step(p, shared, tile.job.count, 0);

  float sums[TILE_TOKENS / 8][2][4] = {};
  const int steps = p.x_stride / STEP;
#pragma unroll 1
  for (int step = 0; step < steps; step++) {
    prefetch_step(step + STEPS_AHEAD);
    uint32_t w[4][SLICE / 2];
    with_format(m.type, [&](auto named) {
#pragma unroll
      for (int i = 0; i < 4; i++)
        decode_halves<typename decltype(named)::Format>(
            m.weights(tile.job, min(first_row + 8 * i, m.rows - 1)), p.cols, 4 * step + threadIdx.x % 4, w[i]);
    });
    await_copies<0>();
    __syncthreads();
    if (step + 1 < steps) fetch_step(p, shared, tile.job.count, step + 1);
    multiply_step(sums, w, shared.x[step % 2], tile.job.count, span);
  }
  store_sums(m, tile.job, shared, first_row, sums);
}
