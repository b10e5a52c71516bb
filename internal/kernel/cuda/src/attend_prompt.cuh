// Attention for prompts: append_cache, and then attend_prompt.
//
// Tiles of keys start at fixed positions, and one that a row cannot see changes nothing in its sums.
// So a row's bits do not depend on where its prompt was cut.
#pragma once

#include "attention.cuh"

struct PromptParams {
  Attention attention;
  const float *q, *k, *v;
  int block_rows;  // a multiple of WARP_ROWS, as many as shared memory has room for
};

// A warp's sums take half its registers.
constexpr int WARP_ROWS = D > 128 ? 16 : 32, PROMPT_TILE = D > 128 ? 32 : 64;
constexpr int PROMPT_THREADS = 4 * WARP;

using PromptSoftmax = Softmax<WARP_ROWS / 16, PROMPT_TILE>;

struct PromptShared {
  Row keys[PROMPT_TILE], values[PROMPT_TILE];
  Row queries[4 * WARP_ROWS];  // only block_rows are allocated
};

// A thread for each value of the longest span, and a row of the grid for each span.
KERNEL append_cache(const PromptParams t) {
  begin_kernel();
  const Attention& p = t.attention;
  const Span span = p.spans[blockIdx.y];
  const size_t width = p.kv_heads * p.dim, i = (size_t)blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= span.rows * width) return;
  const float k = t.k[span.first * width + i], v = t.v[span.first * width + i];
  const int token = i / width, column = i - token * width;
  cached(p, span, KEYS_OF_PAGE, 0, span.past + token)[column] = __float2half_rn(k);
  cached(p, span, VALUES_OF_PAGE, 0, span.past + token)[column] = __float2half_rn(v);
}

// The rows of one key head in one span.
struct PromptRows {
  int group, kv_head, count;
  int first_token;  // of the span, in the arrays

  DEVICE int token(int row) const { return row / group; }
  DEVICE int head(int row) const { return kv_head * group + row % group; }
};

// A warp rounds its queries. Rows past the last repeat it.
DEVICE void load_queries(const PromptParams& t, const PromptRows& rows, int first, Row* queries) {
  const Attention& p = t.attention;
  const int lane = threadIdx.x % WARP, mine = min(first + lane, rows.count - 1);
  const int index = (rows.first_token + rows.token(mine)) * p.heads + rows.head(mine);
#pragma unroll 8
  for (int row = 0; row < WARP_ROWS; row++) {
    const float* q = t.q + (size_t)__shfl_sync(ALL_LANES, index, row) * p.dim;
#pragma unroll
    for (int i = 0; i < D; i += WARP) {
      queries[row].at[i + lane] = __float2half_rn(i + lane < p.dim ? q[i + lane] * (p.scale * LOG2_E) : 0);
    }
  }
}

DEVICE void store_rows(const Attention& p, const PromptRows& rows, int first, const PromptSoftmax& softmax) {
#pragma unroll
  for (int r = 0; r < WARP_ROWS / 8; r++) {
    const int row = first + softmax.row(r), token = rows.first_token + rows.token(row), head = rows.head(row);
    if (row >= rows.count) break;
    const float f = normaliser(p, head, softmax.peak[r], softmax.total[r]);
    float* out = p.out + ((size_t)token * p.heads + head) * p.dim + softmax.column(0);
#pragma unroll
    for (int n = 0; n < D / 8; n++) {
      if (8 * n < p.dim) out[8 * n] = softmax.pair(r, n).x * f, out[8 * n + 1] = softmax.pair(r, n).y * f;
    }
  }
}

// The grid is (blocks of rows × key heads) × spans. The last rows have the most keys, so they go
// first. Values arrive while keys are scored, and the next keys while values are summed.
KERNEL __launch_bounds__(PROMPT_THREADS) attend_prompt(const __grid_constant__ PromptParams t) {
  PromptShared& s = *dynamic_shared<PromptShared>();
  const Attention& p = t.attention;
  const int group = p.heads / p.kv_heads, block = gridDim.x - 1 - blockIdx.x;
  const Span span = p.spans[blockIdx.y];
  const PromptRows rows{group, block % p.kv_heads, span.rows * group, span.first};
  const int block_first = block / p.kv_heads * t.block_rows, block_end = min(block_first + t.block_rows, rows.count);
  const int offset = threadIdx.x / WARP * WARP_ROWS, first = block_first + offset;
  const bool active = first < block_end;  // other warps only help to fetch

  const int earliest = span.past + rows.token(block_first), end = span.past + rows.token(block_end - 1) + 1;
  const int begin = max(0, earliest + 1 - p.window) / PROMPT_TILE * PROMPT_TILE;
  auto fetch = [&](Row* tile, Half half, int key) {
    fetch_tile<PROMPT_TILE, PROMPT_THREADS>(tile, p, cached(p, span, half, rows.kv_head, key), end - key);
  };

  begin_kernel();
  if (block_first >= rows.count) return;  // another span is longer
  fetch(s.keys, KEYS_OF_PAGE, begin);
  if (active) load_queries(t, rows, first, s.queries + offset);

  PromptSoftmax softmax;
#pragma unroll 1
  for (int key = begin; key < end; key += PROMPT_TILE) {
    await_copies<0>();
    __syncthreads();
    fetch(s.values, VALUES_OF_PAGE, key);
    if (active) softmax.score(s.queries + offset, s.keys);
    await_copies<0>();
    __syncthreads();
    if (key + PROMPT_TILE < end) fetch(s.keys, KEYS_OF_PAGE, key + PROMPT_TILE);
    if (!active) continue;
    if (key + PROMPT_TILE - 1 > earliest || key < end - p.window) {
#pragma unroll
      for (int r = 0; r < WARP_ROWS / 8; r++) softmax.mask(r, span.past + rows.token(first + softmax.row(r)) - key, p.window);
    }
    softmax.weigh();
    softmax.accumulate(s.values);
  }
  if (!active) return;
  softmax.finish();
  store_rows(p, rows, first, softmax);
}
