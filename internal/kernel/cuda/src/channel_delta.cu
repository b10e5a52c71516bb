// The recurrence of Kimi's delta attention.
//
// The columns of a head's state evolve apart, so a block takes COLUMNS of them through all the tokens, in
// registers. A team of TEAM lanes holds one column, lane l rows l, l + TEAM, and so on. In memory a state
// is (heads, columns, rows). The block stages a token for each of its warps, and then runs over those.
#include "common.cuh"

struct ChannelDelta {
  const Span* spans;
  const float *q, *k, *v, *decay, *beta, *rate, *decay_bias;
  float* out;
  size_t offset;
  int heads, dim;
  float floor;
};

constexpr int TEAM = 8, COLUMNS = WARP, THREADS = TEAM * COLUMNS, CHUNK = THREADS / WARP;

// A token as the recurrence needs it, with zeros up to K channels.
template <int K>
struct Token {
  float q[K], k[K], fade[K], v[COLUMNS], beta;
};

DEVICE float fade_of(const ChannelDelta& p, float x) {
  const float rate = p.rate[blockIdx.x];
  return expf(p.floor < 0 ? p.floor * sigmoid(-rate * x) : rate * (x > 20 ? x : log1pf(expf(x))));
}

// A warp stages a token.
template <int K>
DEVICE void stage(const ChannelDelta& p, size_t token, Token<K>& to) {
  const int lane = threadIdx.x % WARP, column = blockIdx.y * COLUMNS + lane;
  const size_t head = token * p.heads + blockIdx.x, first = head * p.dim;
  float q[K / WARP], k[K / WARP], qq = 0, kk = 0;
#pragma unroll
  for (int i = 0; i < K / WARP; i++) {
    const int c = i * WARP + lane;
    q[i] = c < p.dim ? p.q[first + c] : 0, k[i] = c < p.dim ? p.k[first + c] : 0;
    to.fade[c] = c < p.dim ? fade_of(p, p.decay[first + c] + p.decay_bias[blockIdx.x * p.dim + c]) : 0;
    qq = fmaf(q[i], q[i], qq), kk = fmaf(k[i], k[i], kk);
  }
  const float fq = rsqrtf((warp_sum(qq) + 1e-6f) * p.dim), fk = rsqrtf(warp_sum(kk) + 1e-6f);
#pragma unroll
  for (int i = 0; i < K / WARP; i++) to.q[i * WARP + lane] = q[i] * fq, to.k[i * WARP + lane] = k[i] * fk;
  to.v[lane] = column < p.dim ? p.v[first + column] : 0;
  if (lane == 0) to.beta = sigmoid(p.beta[head]);
}

// A team takes its column through a token, and returns the result.
template <int K>
DEVICE float advance(float (&state)[K / TEAM], const Token<K>& t) {
  const int lane = threadIdx.x % TEAM;
  float recalled = 0, out = 0;
#pragma unroll
  for (int i = 0; i < K / TEAM; i++) {
    state[i] = __fmul_rn(state[i], t.fade[i * TEAM + lane]);
    recalled = fmaf(state[i], t.k[i * TEAM + lane], recalled);
  }
  const float change = t.beta * (t.v[threadIdx.x / TEAM] - warp_sum<TEAM>(recalled));
#pragma unroll
  for (int i = 0; i < K / TEAM; i++) {
    state[i] = fmaf(t.k[i * TEAM + lane], change, state[i]);
    out = fmaf(state[i], t.q[i * TEAM + lane], out);
  }
  return warp_sum<TEAM>(out);
}

// The grid is heads × blocks of columns × spans.
template <int K>
DEVICE void channel_delta(const ChannelDelta& p) {
  __shared__ Token<K> chunk[CHUNK];
  begin_kernel();
  const Span span = p.spans[blockIdx.z];
  const int lane = threadIdx.x % TEAM, warp = threadIdx.x / WARP, column = blockIdx.y * COLUMNS + threadIdx.x / TEAM;
  const size_t place = (size_t)blockIdx.x * p.dim + column, own = place * p.dim + lane;
  const int rows = column < p.dim ? p.dim / TEAM : 0;

  float state[K / TEAM];
#pragma unroll
  for (int i = 0; i < K / TEAM; i++) {
    state[i] = span.before && i < rows ? reinterpret_cast<const float*>(span.before + p.offset)[own + i * TEAM] : 0;
  }
#pragma unroll 1
  for (int first = 0; first < span.rows; first += CHUNK) {
    const int count = min(CHUNK, span.rows - first);
    if (warp < count) stage(p, span.first + first + warp, chunk[warp]);
    __syncthreads();
#pragma unroll 1
    for (int t = 0; t < count; t++) {
      const float out = advance(state, chunk[t]);
      if (rows > 0 && lane == 0) p.out[(size_t)(span.first + first + t) * p.heads * p.dim + place] = out;
    }
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < K / TEAM; i++) {
    if (i < rows) reinterpret_cast<float*>(span.after + p.offset)[own + i * TEAM] = state[i];
  }
}

KERNEL __launch_bounds__(THREADS) channel_delta_128(const ChannelDelta p) { channel_delta<128>(p); }
KERNEL __launch_bounds__(THREADS) channel_delta_256(const ChannelDelta p) { channel_delta<256>(p); }
