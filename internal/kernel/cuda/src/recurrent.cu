// The two stateful steps of a gated delta net.
#include "common.cuh"

// One span's share of an operation.
struct State {
  const float* before;  // optional
  float* after;
  int first, tokens;
};

DEVICE State state_of(const Span* spans, size_t offset) {
  const Span s = spans[blockIdx.z];
  return {reinterpret_cast<const float*>(s.before ? s.before + offset : nullptr), reinterpret_cast<float*>(s.after + offset), s.first, s.rows};
}

struct ConvParams {
  const Span* spans;
  const float *x, *weight;
  float* out;
  size_t offset;
  int channels, taps;
};

constexpr int MAX_TAPS = 8, CONV_RUN = 8;

// Token t's input, where negative tokens are those of earlier calls.
DEVICE float conv_input(const ConvParams& p, const State& s, int t, int channel) {
  if (t >= 0) return p.x[(size_t)(s.first + t) * p.channels + channel];
  return s.before ? s.before[(size_t)(t + p.taps - 1) * p.channels + channel] : 0;
}

// A thread takes one channel through CONV_RUN tokens. The grid is runs × blocks of channels × spans.
KERNEL causal_conv(const ConvParams p) {
  begin_kernel();
  const int channel = blockIdx.y * blockDim.x + threadIdx.x, first = blockIdx.x * CONV_RUN;
  const State s = state_of(p.spans, p.offset);
  if (channel >= p.channels || first >= s.tokens) return;
  const int inputs = min(CONV_RUN, s.tokens - first) + p.taps - 1;
  float weight[MAX_TAPS], x[CONV_RUN + MAX_TAPS - 1];
#pragma unroll
  for (int j = 0; j < MAX_TAPS; j++) weight[j] = j < p.taps ? p.weight[channel * p.taps + j] : 0;
#pragma unroll
  for (int i = 0; i < CONV_RUN + MAX_TAPS - 1; i++) x[i] = i < inputs ? conv_input(p, s, first + i - (p.taps - 1), channel) : 0;

#pragma unroll
  for (int t = 0; t < CONV_RUN; t++) {
    if (first + t >= s.tokens) break;
    float sum = 0;
#pragma unroll
    for (int j = 0; j < MAX_TAPS; j++) sum = j < p.taps ? fmaf(weight[j], x[t + j], sum) : sum;
    p.out[(size_t)(s.first + first + t) * p.channels + channel] = sum * sigmoid(sum);
  }
  if (first + CONV_RUN < s.tokens) return;
  // The last run's last inputs are the next call's first.
#pragma unroll
  for (int i = 1; i < CONV_RUN + MAX_TAPS - 1; i++) {
    const int row = i - (s.tokens - first);
    if (row >= 0 && i < inputs) s.after[(size_t)row * p.channels + channel] = x[i];
  }
}

// The columns of a head's state evolve apart, so a block takes COLUMNS of them through all the
// tokens, in registers. A team of TEAM lanes holds two columns, lane l rows l, l + TEAM, and so on.
// In memory a state is (value heads, value dim, key dim).
//
// Only the recurrence is serial. While a block's first warps run it over one chunk of tokens, its
// other warps fetch and normalise the next chunk, a team for each token.
struct DeltaParams {
  const Span* spans;
  const float *qkv, *decay, *beta, *rate, *decay_bias;
  float* out;
  size_t offset;
  int key_heads, value_heads, key_dim, value_dim, tiled;
};

constexpr int TEAM = 8, COLUMNS = 32, STATE_THREADS = COLUMNS / 2 * TEAM;

// A token as the recurrence needs it, with keys padded to K values.
template <int K>
struct DeltaToken {
  float4 q[K / TEAM / 4][TEAM], k[K / TEAM / 4][TEAM];
  float v[COLUMNS];
  float fade, beta, overlap;  // overlap is k·q
};

DEVICE float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

template <int K>
DEVICE void stage_token(const DeltaParams& p, int token, DeltaToken<K>& to) {
  constexpr int N = K / TEAM;
  const int lane = threadIdx.x % TEAM, head = blockIdx.x, keys = p.key_heads * p.key_dim;
  const int key_head = p.tiled ? head % p.key_heads : head / (p.value_heads / p.key_heads);
  const float* row = p.qkv + (size_t)token * (2 * keys + p.value_heads * p.value_dim);
  const size_t gate = (size_t)token * p.value_heads + head;

  float q[N], k[N], v[COLUMNS / TEAM];
#pragma unroll
  for (int i = 0; i < N; i++) {
    const float* at = row + key_head * p.key_dim + lane + i * TEAM;
    q[i] = i * TEAM < p.key_dim ? at[0] : 0;
    k[i] = i * TEAM < p.key_dim ? at[keys] : 0;
  }
#pragma unroll
  for (int i = 0; i < COLUMNS / TEAM; i++) {
    const int column = blockIdx.y * COLUMNS + lane + i * TEAM;
    v[i] = column < p.value_dim ? row[2 * keys + head * p.value_dim + column] : 0;
  }
  const float fade = expf(p.rate[head] * softplus(p.decay[gate] + p.decay_bias[head])), beta = sigmoid(p.beta[gate]);

  float qq = 0, kk = 0, kq = 0;
#pragma unroll
  for (int i = 0; i < N; i++) qq = fmaf(q[i], q[i], qq), kk = fmaf(k[i], k[i], kk), kq = fmaf(k[i], q[i], kq);
  const float fq = rsqrtf((warp_sum<TEAM>(qq) + 1e-6f) * p.key_dim), fk = rsqrtf(warp_sum<TEAM>(kk) + 1e-6f);
  const float overlap = warp_sum<TEAM>(kq) * fq * fk;
#pragma unroll
  for (int i = 0; i < N; i += 4) {
    to.q[i / 4][lane] = {q[i] * fq, q[i + 1] * fq, q[i + 2] * fq, q[i + 3] * fq};
    to.k[i / 4][lane] = {k[i] * fk, k[i + 1] * fk, k[i + 2] * fk, k[i + 3] * fk};
  }
#pragma unroll
  for (int i = 0; i < COLUMNS / TEAM; i++) to.v[lane + i * TEAM] = v[i];
  if (lane == 0) to.fade = fade, to.beta = beta, to.overlap = overlap;
}

// Both products are taken with the old state, so that their sums cross the team together:
// the new state times q is fade · Sᵀq + change · (k·q).
template <int K>
DEVICE float2 advance(float (&state)[2][K / TEAM], const DeltaToken<K>& t) {
  constexpr int N = K / TEAM;
  const int lane = threadIdx.x % TEAM, column = threadIdx.x / TEAM * 2;
  float q[N], k[N], out[2];
#pragma unroll
  for (int i = 0; i < N; i += 4) {
    const float4 a = t.q[i / 4][lane], b = t.k[i / 4][lane];
    q[i] = a.x, q[i + 1] = a.y, q[i + 2] = a.z, q[i + 3] = a.w;
    k[i] = b.x, k[i + 1] = b.y, k[i + 2] = b.z, k[i + 3] = b.w;
  }
  const float fade = t.fade, beta = t.beta, overlap = t.overlap, v[2] = {t.v[column], t.v[column + 1]};
  float sums[4] = {};  // Sᵀk and Sᵀq, for each column
#pragma unroll
  for (int i = 0; i < 2 * N; i++) {
    const int c = i % 2, row = i / 2;
    sums[c] = fmaf(state[c][row], k[row], sums[c]);
    sums[2 + c] = fmaf(state[c][row], q[row], sums[2 + c]);
  }
#pragma unroll
  for (int step = TEAM / 2; step > 0; step /= 2) {
#pragma unroll
    for (int i = 0; i < 4; i++) sums[i] += __shfl_xor_sync(ALL_LANES, sums[i], step);
  }
#pragma unroll
  for (int c = 0; c < 2; c++) {
    const float change = beta * fmaf(-fade, sums[c], v[c]);
    out[c] = fmaf(change, overlap, fade * sums[2 + c]);
#pragma unroll
    for (int i = 0; i < N; i++) state[c][i] = fmaf(k[i], change, state[c][i] * fade);
  }
  return {out[0], out[1]};
}

// The grid is value heads × blocks of columns × spans. A block has STATE_THREADS + CHUNK·TEAM threads.
template <int K, int CHUNK>
DEVICE void delta_rule(const DeltaParams& p) {
  __shared__ DeltaToken<K> chunks[2][CHUNK];
  const State s = state_of(p.spans, p.offset);
  begin_kernel();
  const int lane = threadIdx.x % TEAM, team = threadIdx.x / TEAM, column = blockIdx.y * COLUMNS + 2 * team;
  const bool stages = threadIdx.x >= STATE_THREADS, owns = !stages && column < p.value_dim;
  const size_t place = (size_t)blockIdx.x * p.value_dim + column, width = (size_t)p.value_heads * p.value_dim;

  float state[2][K / TEAM];
#pragma unroll
  for (int i = 0; i < 2 * K / TEAM; i++) {
    const int c = i % 2, row = i / 2 * TEAM;
    state[c][i / 2] = owns && s.before && row < p.key_dim ? s.before[(place + c) * p.key_dim + row + lane] : 0;
  }
#pragma unroll 1
  for (int first = -CHUNK, turn = 0; first < s.tokens; first += CHUNK, turn ^= 1) {
    if (stages) {
      const int slot = team - STATE_THREADS / TEAM;
      if (first + CHUNK < s.tokens) stage_token(p, s.first + min(first + CHUNK + slot, s.tokens - 1), chunks[turn ^ 1][slot]);
    } else if (first >= 0) {
      const int count = min(CHUNK, s.tokens - first);
      float* out = p.out + (s.first + first) * width + place + lane;
#pragma unroll 2
      for (int t = 0; t < count; t++, out += width) {
        const float2 result = advance(state, chunks[turn][t]);
        if (owns && lane < 2) *out = lane == 0 ? result.x : result.y;
      }
    }
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < 2 * K / TEAM; i++) {
    const int c = i % 2, row = i / 2 * TEAM;
    if (owns && row < p.key_dim) s.after[(place + c) * p.key_dim + row + lane] = state[c][i / 2];
  }
}

KERNEL __launch_bounds__(STATE_THREADS + 16 * TEAM) delta_rule_128(const DeltaParams p) { delta_rule<128, 16>(p); }
KERNEL __launch_bounds__(STATE_THREADS + 8 * TEAM) delta_rule_256(const DeltaParams p) { delta_rule<256, 8>(p); }
