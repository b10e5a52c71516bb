// AttentionBack on tensor cores. D comes from the including file, as it does for attention.cuh.
//
// Queries, keys and values are rounded to halves as in the forward pass. Gradients may have any size, and so
// are rounded in units that are powers of two: each row of Grad has its own, and each row of a result has one
// that grows with the largest factor that it has met.
#pragma once

#include "attention.cuh"
#include "attention_back.cuh"

// The base of Statistics is 2 here, and a row of Grad has its unit taken out of both: a weight comes out
// times the unit, and a gradient of one divided by it.
struct HalvesParams {
  AttentionBack back;
  __half *q, *grad, *k, *v;  // (heads or kv_heads, tokens, D)
  int block_rows;            // a multiple of WARP_ROWS, as many as shared memory has room for
};

// The greatest power of two that is no larger than x, which is not negative. Below the normal floats it is zero.
DEVICE float power_below(float x) { return __uint_as_float(__float_as_uint(x) & 0x7f800000u); }

DEVICE float inverse_of_power(float x) { return __uint_as_float(0x7f000000u - __float_as_uint(x)); }

constexpr float LEAST_UNIT = 0x1p-126f, GREATEST_UNIT = 0x1p126f;

// One head of one token in a warp's registers.
struct Vector {
  float at[D / WARP];

  DEVICE Vector(const float* array, size_t row, int dim) {
#pragma unroll
    for (int i = 0; i < D / WARP; i++) at[i] = column(i) < dim ? array[row * dim + column(i)] : 0;
  }

  DEVICE static int column(int i) { return i * WARP + threadIdx.x % WARP; }

  DEVICE float unit() const {
    float top = LEAST_UNIT;
#pragma unroll
    for (const float x : at) top = fmaxf(top, fabsf(x));
    return fminf(power_below(warp_max(top)), GREATEST_UNIT);
  }

  DEVICE void round(__half* array, size_t row, float factor) const {
#pragma unroll
    for (int i = 0; i < D / WARP; i++) array[row * D + column(i)] = __float2half_rn(at[i] * factor);
  }
};

// A warp for each head and each key head of each token.
KERNEL round_inputs(const HalvesParams t) {
  begin_kernel();
  const AttentionBack& p = t.back;
  const size_t warp = ((size_t)blockIdx.x * blockDim.x + threadIdx.x) / WARP, token = warp / (p.heads + p.kv_heads);
  const int head = warp % (p.heads + p.kv_heads), kv_head = head - p.heads;
  if (token >= p.tokens) return;
  if (kv_head >= 0) {
    const size_t from = token * p.kv_heads + kv_head, to = (size_t)kv_head * p.tokens + token;
    const Vector k(p.k, from, p.dim), v(p.v, from, p.dim);
    k.round(t.k, to, 1), v.round(t.v, to, 1);
    return;
  }
  const size_t from = token * p.heads + head, to = (size_t)head * p.tokens + token;
  const Vector q(p.q, from, p.dim), grad(p.grad, from, p.dim);
  const float unit = grad.unit();
  q.round(t.q, to, p.scale * LOG2_E), grad.round(t.grad, to, inverse_of_power(unit));
  if (threadIdx.x % WARP == 0) p.statistics[to] = {-log2f(unit), 0};
}

// A warp's sums take half its registers.
constexpr int WARP_ROWS = D > 128 ? 16 : 32, TILE = 32, THREADS = 4 * WARP;

// The forward pass's products serve here too. Its rows are a warp's own tokens, and its columns those of a tile.
using Fragments = Softmax<WARP_ROWS / 16, TILE>;
constexpr int LANE_ROWS = WARP_ROWS / 8, LANE_COLUMNS = TILE / 4;

// A lane's score in its r-th row and its i-th column, and that column's place in the tile.
DEVICE float& element(Fragments& f, int r, int i) { return f.scores[r / 2][i / 2][r % 2 * 2 + i % 2]; }
DEVICE int place(int i) { return Fragments::column(i / 2) + i % 2; }

struct HalvesShared {
  Statistics statistics[TILE];  // of a tile of queries
  Row early[TILE], late[TILE];  // the two arrays of a tile, in the order of their use
  Row own[2 * 4 * WARP_ROWS];   // only block_rows of either array are allocated
};

// One head's two arrays from some token on: the factors of logits, q or k, and those of weights' gradients, grad or v.
struct Factors {
  const __half *of_logits, *of_grads;
};

// The block starts copying rows. Those from `count` on belong to another span, and arrive as zeros.
DEVICE void fetch_rows(Row* to, const __half* from, int rows, int count) {
  constexpr int STEP = THREADS / CHUNKS;
  const int row = threadIdx.x / CHUNKS, d = threadIdx.x % CHUNKS * 8;
#pragma unroll
  for (int i = 0; i < rows; i += STEP) copy_async(&to[row + i].at[d], from + (row + i) * D + d, row + i < count);
  commit_copies();
}

enum Pass { STATISTICS, QUERIES, KEYS, VALUES };

// Takes a block's own tokens past the others that they meet, and for each tile that matters to the warp
// scores the logits and calls f(grads, shared). Hidden logits are −∞, and VALUES has no grads. One array of a tile
// arrives while the other is in use.
template <Pass PASS, class F>
DEVICE void each_tile(const HalvesParams& t, const Share& s, Fragments& logits, F f) {
  constexpr bool OWNS_KEYS = PASS == KEYS || PASS == VALUES;
  HalvesShared& shared = *dynamic_shared<HalvesShared>();
  const AttentionBack& p = t.back;
  auto row_of = [&](int head, int token) { return (size_t)head * p.tokens + s.span.first + token; };
  auto factors = [&](bool keys, int head, int token) {
    const size_t at = row_of(keys ? p.kv_head(head) : head, token) * D;
    return keys ? Factors{t.k + at, t.v + at} : Factors{t.q + at, t.grad + at};
  };
  auto fetch = [&](Row* tile, int head, int token) {
    const Factors from = factors(!OWNS_KEYS, head, token);
    fetch_rows(tile, (tile == shared.early) == (PASS == VALUES) ? from.of_logits : from.of_grads, TILE, s.to - token);
  };

  const int offset = threadIdx.x / WARP * WARP_ROWS, first = s.first + offset, last = min(first + WARP_ROWS, s.end) - 1;
  const int heads = OWNS_KEYS ? p.part_heads() : 1, end_head = (s.head + 1) * heads;
  int head = s.head * heads, other = s.from;
  const Factors own = factors(OWNS_KEYS, head, s.first);
  fetch_rows(shared.own, own.of_logits, t.block_rows, s.end - s.first);
  if (PASS != VALUES) fetch_rows(shared.own + t.block_rows, own.of_grads, t.block_rows, s.end - s.first);
  fetch(shared.early, head, other);

#pragma unroll 1
  while (head < end_head) {
    // How far a query lies after a key, at the least and at the most.
    const int nearest = OWNS_KEYS ? other - last : first - (other + TILE - 1), farthest = OWNS_KEYS ? other + TILE - 1 - first : last - other;
    const bool matters = first <= last && farthest >= 0 && nearest < p.window;
    const bool brings = OWNS_KEYS && threadIdx.x < TILE;
    Fragments grads;
    await_copies<0>();
    __syncthreads();
    fetch(shared.late, head, other);
    const Statistics brought = brings ? p.statistics[row_of(head, min(other + (int)threadIdx.x, s.to - 1))] : Statistics{};
    if (matters) PASS == VALUES ? logits.score(shared.own + offset, shared.early) : grads.score(shared.own + t.block_rows + offset, shared.early);
    if (brings) shared.statistics[threadIdx.x] = brought;
    await_copies<0>();
    __syncthreads();

    const int tile = other;
    if (other += TILE; other >= s.to) other = s.from, head++;
    if (head < end_head) fetch(shared.early, head, other);
    if (!matters) continue;
    if (PASS != VALUES) logits.score(shared.own + offset, shared.late);
    if (nearest < 0 || farthest >= p.window || tile + TILE > s.to) {
#pragma unroll
      for (int n = 0; n < LANE_ROWS * LANE_COLUMNS; n++) {
        const int r = n / LANE_COLUMNS, i = n % LANE_COLUMNS, mine = first + Fragments::row(r), theirs = tile + place(i);
        if (theirs >= s.to || !(OWNS_KEYS ? p.sees(theirs, mine) : p.sees(mine, theirs))) element(logits, r, i) = -INFINITY;
      }
    }
    f(grads, shared);
  }
}

// The token of a lane's r-th row. The block has it if it is below the share's end.
DEVICE int own_token(const Share& s, int r) { return s.first + threadIdx.x / WARP * WARP_ROWS + Fragments::row(r); }

DEVICE Statistics& own_statistics(const AttentionBack& p, const Share& s, int r) {
  return p.statistics[(size_t)s.head * p.tokens + s.span.first + min(own_token(s, r), s.end - 1)];
}

KERNEL __launch_bounds__(THREADS) softmax_statistics(const __grid_constant__ HalvesParams t) {
  begin_kernel();
  const AttentionBack& p = t.back;
  const Share s = share_of_queries(p, t.block_rows);
  if (s.empty()) return;
  Fragments softmax;
  float along[LANE_ROWS] = {};
  each_tile<STATISTICS>(t, s, softmax, [&](Fragments& grads, const HalvesShared&) {
    float before[LANE_ROWS];
#pragma unroll
    for (int r = 0; r < LANE_ROWS; r++) before[r] = softmax.peak[r];
    softmax.weigh();
#pragma unroll
    for (int r = 0; r < LANE_ROWS; r++) {
      along[r] *= power_of_two(before[r] - softmax.peak[r]);
#pragma unroll
      for (int i = 0; i < LANE_COLUMNS; i++) along[r] = fmaf(element(softmax, r, i), element(grads, r, i), along[r]);
    }
  });
  softmax.finish();
#pragma unroll
  for (int r = 0; r < LANE_ROWS; r++) {
    const float total = softmax.total[r] + (p.sinks ? power_of_two(p.sinks[s.head] * LOG2_E - softmax.peak[r]) : 0);
    const float mean = warp_sum<4>(along[r]) / total;
    if (own_token(s, r) >= s.end || place(0) > 0) continue;
    Statistics& own = own_statistics(p, s, r);
    own = {own.log_total + (softmax.peak[r] + log2f(total)), mean};
  }
}

// Divides a lane's r-th row of scores by its unit, which first grows to keep them below 2¹⁵. The row's sums follow it.
DEVICE void fit_to_halves(Fragments& f, int r, float& unit) {
  float top = 0;
#pragma unroll
  for (int i = 0; i < LANE_COLUMNS; i++) top = fmaxf(top, fabsf(element(f, r, i)));
  const float next = fmaxf(unit, power_below(warp_max<4>(top) * 0x1p-14f)), inverse = inverse_of_power(next);
  if (next != unit) {
    const float fade = unit * inverse;
#pragma unroll
    for (int i = 0; i < D / 4; i++) f.sum[r / 2][i / 2][r % 2 * 2 + i % 2] *= fade;
  }
  unit = next;
#pragma unroll
  for (int i = 0; i < LANE_COLUMNS; i++) element(f, r, i) *= inverse;
}

template <Pass PASS>
DEVICE void gradients(const HalvesParams& t, float* out, int out_heads, float factor) {
  begin_kernel();
  const AttentionBack& p = t.back;
  const Share s = PASS == QUERIES ? share_of_queries(p, t.block_rows) : share_of_keys(p, t.block_rows);
  if (s.empty()) return;
  Fragments f;
  Statistics own[LANE_ROWS];
  float units[LANE_ROWS];
#pragma unroll
  for (int r = 0; r < LANE_ROWS; r++) own[r] = PASS == QUERIES ? own_statistics(p, s, r) : Statistics{}, units[r] = LEAST_UNIT;

  each_tile<PASS>(t, s, f, [&](Fragments& grads, const HalvesShared& tile) {
#pragma unroll
    for (int n = 0; n < LANE_ROWS * LANE_COLUMNS; n++) {
      const int r = n % LANE_ROWS, i = n / LANE_ROWS;
      const Statistics of_query = PASS == QUERIES ? own[r] : tile.statistics[place(i)];
      const float weight = power_of_two(element(f, r, i) - of_query.log_total);
      element(f, r, i) = PASS == VALUES ? weight : weight * (element(grads, r, i) - of_query.mean);
    }
#pragma unroll
    for (int r = 0; r < LANE_ROWS; r++) fit_to_halves(f, r, units[r]);
    f.accumulate(tile.late);
  });

#pragma unroll
  for (int r = 0; r < LANE_ROWS; r++) {
    if (own_token(s, r) >= s.end) break;
    float* row = out + ((size_t)(s.span.first + own_token(s, r)) * out_heads + s.head) * p.dim + place(0);
#pragma unroll
    for (int n = 0; n < D / 8; n++) {
      if (8 * n < p.dim) row[8 * n] = f.pair(r, n).x * factor * units[r], row[8 * n + 1] = f.pair(r, n).y * factor * units[r];
    }
  }
}

KERNEL __launch_bounds__(THREADS) query_gradients(const __grid_constant__ HalvesParams t) {
  gradients<QUERIES>(t, t.back.q_grad, t.back.heads, t.back.scale);
}

// The rounded queries already have the scale.
KERNEL __launch_bounds__(THREADS) key_gradients(const __grid_constant__ HalvesParams t) {
  gradients<KEYS>(t, t.back.k_parts, t.back.kv_heads * t.back.parts, 1 / LOG2_E);
}

KERNEL __launch_bounds__(THREADS) value_gradients(const __grid_constant__ HalvesParams t) {
  gradients<VALUES>(t, t.back.v_parts, t.back.kv_heads * t.back.parts, 1);
}
