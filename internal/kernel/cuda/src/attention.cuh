// What attention's kernels share: one warp's softmax over tiles of keys, and the merging of such
// softmaxes. D, the head size that smaller heads are padded to, comes from the including file.
//
// A row is one query head of one token. The rows that read the same key head are numbered token by
// token, so that a tile of keys serves all the heads of a group. Scores are in units of log 2:
// queries are multiplied by Scale·log₂e before they are rounded to halves.
#pragma once

#include "common.cuh"

constexpr int PAGE_TOKENS = 64;

struct Attention {
  const Span* spans;
  const float* sinks;
  float* out;
  size_t offset;  // of this layer in a page
  int heads, kv_heads, dim;
  int window;  // no window is one that holds every position
  float scale;
};

enum Half { KEYS_OF_PAGE, VALUES_OF_PAGE };

// Where a span keeps the key or the value of one key head at one position.
DEVICE __half* cached(const Attention& p, const Span& span, Half half, int kv_head, unsigned position) {
  __half* page = reinterpret_cast<__half*>(span.pages[position / PAGE_TOKENS] + p.offset);
  return page + ((size_t)(half * PAGE_TOKENS + position % PAGE_TOKENS) * p.kv_heads + kv_head) * p.dim;
}

constexpr float LOG2_E = 1.44269504f;
// The peak of a softmax that has seen nothing. It is finite, so that two of them can be subtracted.
constexpr float NO_PEAK = -1e30f;

// A row of queries, keys or values in shared memory. The padding spreads rows over the banks.
struct alignas(16) Row {
  __half at[D + 8];
};
constexpr int CHUNKS = D / 8;  // of 16 bytes, in a row

// A row's softmax over some of its keys: Σ 2^(score − peak) · value, and the sum of those weights.
struct alignas(16) Partial {
  float sum[D];
  float peak, total;
};

DEVICE float power_of_two(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

DEVICE uint32_t pack_halves(float low, float high) {
  __half2 pair = __floats2half2_rn(low, high);
  return *reinterpret_cast<uint32_t*>(&pair);
}

// THREADS threads start copying a tile of one key head's positions, which lies within a page. Those
// from `count` on may be NaN, which a weight of zero would not cancel, so they arrive as zeros.
template <int KEYS, int THREADS>
DEVICE void fetch_tile(Row* tile, const Attention& p, const __half* first, int count) {
  constexpr int STEP = THREADS / CHUNKS;
  const int thread = threadIdx.x % THREADS, row = thread / CHUNKS, d = thread % CHUNKS * 8;
  const int stride = p.kv_heads * p.dim, present = d < p.dim ? count - row : 0;
  const __half* from = first + row * stride + d;
#pragma unroll
  for (int i = 0; i < KEYS; i += STEP) copy_async(&tile[row + i].at[d], from + i * stride, i < present);
  commit_copies();
}

// One warp's running softmax for 16·M rows, taking KEYS keys at a time. A lane has a share in 2·M
// rows: its r-th is row lane / 4 + 8·r, which the fragments hold at [r / 2][·][2·(r % 2)] and next.
template <int M, int KEYS>
struct Softmax {
  float sum[M][D / 8][4] = {};
  float scores[M][KEYS / 8][4];
  float peak[2 * M];
  float total[2 * M] = {};  // over this lane's keys, until finish

  DEVICE Softmax() {
#pragma unroll
    for (int r = 0; r < 2 * M; r++) peak[r] = NO_PEAK;
  }

  DEVICE static int row(int r) { return threadIdx.x % WARP / 4 + 8 * r; }
  DEVICE static int column(int n) { return threadIdx.x % 4 * 2 + 8 * n; }

  DEVICE void score(const Row* queries, const Row* keys) {
    const int lane = threadIdx.x % WARP;
#pragma unroll
    for (int i = 0; i < M * KEYS / 2; i++) scores[i / (KEYS / 2)][i / 4 % (KEYS / 8)][i % 4] = 0;
#pragma unroll
    for (int d = 0; d < D; d += 16) {
      uint32_t q[M][4], k[4];
#pragma unroll
      for (int m = 0; m < M; m++) load_matrices(q[m], &queries[16 * m + lane % 16].at[d + lane / 16 * 8]);
#pragma unroll
      for (int n = 0; n < KEYS / 8; n += 2) {
        load_matrices(k, &keys[8 * n + lane / 16 * 8 + lane % 8].at[d + lane / 8 % 2 * 8]);
#pragma unroll
        for (int m = 0; m < M; m++) {
          mma(scores[m][n], q[m], k[0], k[1]);
          mma(scores[m][n + 1], q[m], k[2], k[3]);
        }
      }
    }
  }

  // Hides from the r-th row the keys after the tile's `own`-th, and those before its window.
  DEVICE void mask(int r, int own, unsigned window) {
#pragma unroll
    for (int i = 0; i < KEYS / 4; i++) {
      if ((unsigned)(own - column(i / 2) - i % 2) >= window) scores[r / 2][i / 2][r % 2 * 2 + i % 2] = -INFINITY;
    }
  }

  // Turns the scores into weights, and rescales what came before to the new peaks.
  DEVICE void weigh() {
#pragma unroll
    for (int r = 0; r < 2 * M; r++) {
      const int m = r / 2, c = r % 2 * 2;
      float top = peak[r];
#pragma unroll
      for (int n = 0; n < KEYS / 8; n++) top = fmaxf(top, fmaxf(scores[m][n][c], scores[m][n][c + 1]));
      top = warp_max<4>(top);
      float fade = power_of_two(peak[r] - top);
      peak[r] = top;
      total[r] *= fade;
#pragma unroll
      for (int i = 0; i < KEYS / 4; i++) {
        float& s = scores[m][i / 2][c + i % 2];
        s = power_of_two(s - top);
        total[r] += s;
      }
#pragma unroll
      for (int i = 0; i < D / 4; i++) sum[m][i / 2][c + i % 2] *= fade;
    }
  }

  DEVICE void accumulate(const Row* values) {
    const int lane = threadIdx.x % WARP;
#pragma unroll
    for (int key = 0; key < KEYS; key += 16) {
      uint32_t weights[M][4], v[4];
#pragma unroll
      for (int i = 0; i < 4 * M; i++) {
        const float* pair = &scores[i / 4][key / 8 + i / 2 % 2][i % 2 * 2];
        weights[i / 4][i % 4] = pack_halves(pair[0], pair[1]);
      }
#pragma unroll
      for (int n = 0; n < D / 8; n += 2) {
        load_matrices_transposed(v, &values[key + lane % 16].at[8 * n + lane / 16 * 8]);
#pragma unroll
        for (int m = 0; m < M; m++) {
          mma(sum[m][n], weights[m], v[0], v[1]);
          mma(sum[m][n + 1], weights[m], v[2], v[3]);
        }
      }
    }
  }

  DEVICE void finish() {
#pragma unroll
    for (int r = 0; r < 2 * M; r++) total[r] = warp_sum<4>(total[r]);
  }

  DEVICE float2 pair(int r, int n) const { return {sum[r / 2][n][r % 2 * 2], sum[r / 2][n][r % 2 * 2 + 1]}; }

  DEVICE void save(int r, Partial* to) const {
#pragma unroll
    for (int n = 0; n < D / 8; n++) *reinterpret_cast<float2*>(&to->sum[column(n)]) = pair(r, n);
    if (column(0) == 0) *reinterpret_cast<float2*>(&to->peak) = {peak[r], total[r]};
  }
};

// Where each warp has a strip of the columns, replaces its share of the scores by their sum.
template <int KEYS, int STRIPS>
DEVICE void add_strips(Softmax<1, KEYS>& softmax, float4 (&shares)[STRIPS][KEYS / 8][WARP]) {
  const int lane = threadIdx.x % WARP;
#pragma unroll
  for (int n = 0; n < KEYS / 8; n++) {
    const float* s = softmax.scores[0][n];
    shares[threadIdx.x / WARP][n][lane] = {s[0], s[1], s[2], s[3]};
  }
  __syncthreads();
#pragma unroll
  for (int n = 0; n < KEYS / 8; n++) {
    float* s = softmax.scores[0][n];
    s[0] = s[1] = s[2] = s[3] = 0;
#pragma unroll
    for (int strip = 0; strip < STRIPS; strip++) {
      const float4 share = shares[strip][n][lane];
      s[0] += share.x, s[1] += share.y, s[2] += share.z, s[3] += share.w;
    }
  }
}

// Returns what turns a whole row's sum into its result. The sink joins the softmax here.
DEVICE float normaliser(const Attention& p, int head, float peak, float total) {
  return 1.0f / (p.sinks ? total + power_of_two(p.sinks[head] * LOG2_E - peak) : total);
}

// Four columns of a Partial, from d on, in one thread's registers.
struct Slice {
  int d;
  float4 sum = {0, 0, 0, 0};
  float peak = NO_PEAK, total = 0;

  // Adds partial(0) to partial(count − 1), in order, with BATCH of them in flight.
  template <int BATCH, class Partials>
  DEVICE void merge(int count, Partials partial) {
#pragma unroll 1
    for (int first = 0; first < count; first += BATCH) {
      float4 sums[BATCH];
      float2 weights[BATCH];  // peak and total
      float top = peak;
#pragma unroll
      for (int i = 0; i < BATCH; i++) {
        const Partial& part = partial(min(first + i, count - 1));
        sums[i] = *reinterpret_cast<const float4*>(&part.sum[d]);
        weights[i] = *reinterpret_cast<const float2*>(&part.peak);
        top = fmaxf(top, weights[i].x);
      }
      float fade = power_of_two(peak - top);
      sum = {sum.x * fade, sum.y * fade, sum.z * fade, sum.w * fade};
      total *= fade;
      peak = top;
#pragma unroll
      for (int i = 0; i < BATCH; i++) {
        float w = first + i < count ? power_of_two(weights[i].x - top) : 0;
        sum = {fmaf(w, sums[i].x, sum.x), fmaf(w, sums[i].y, sum.y), fmaf(w, sums[i].z, sum.z), fmaf(w, sums[i].w, sum.w)};
        total = fmaf(w, weights[i].y, total);
      }
    }
  }

  DEVICE void save(Partial* to) const {
    *reinterpret_cast<float4*>(&to->sum[d]) = sum;
    if (d == 0) *reinterpret_cast<float2*>(&to->peak) = {peak, total};
  }

  // Writes the result of the given head of the given token.
  DEVICE void output(const Attention& p, int token, int head) const {
    if (d >= p.dim) return;
    float f = normaliser(p, head, peak, total);
    float* out = p.out + ((size_t)token * p.heads + head) * p.dim + d;
    out[0] = sum.x * f, out[1] = sum.y * f, out[2] = sum.z * f, out[3] = sum.w * f;
  }
};
constexpr int SLICES = D / 4;  // in a row
