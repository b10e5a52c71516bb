// The operations of backward passes that read no quantised weights.
#include "common.cuh"

// The kernels that work row by row give each row a warp.
DEVICE size_t warp_row() { return ((size_t)blockIdx.x * blockDim.x + threadIdx.x) / WARP; }

struct ActivateBackParams {
  const float *gate, *up, *grad;
  float *gate_grad, *up_grad;
  size_t n;
  Activation activation;
};

// The derivative of g·σ(z), where z depends on g with the given slope.
DEVICE float swish_slope(float g, float z, float slope) {
  const float s = sigmoid(z);
  return s + g * (s * sigmoid(-z)) * slope;
}

// The derivatives of activate by g and by u. A clamp passes the gradient up to its limit.
DEVICE float2 activation_slopes(Activation a, float g, float u) {
  const float by_up = activate(a, g, a.function == CLAMPED_SWIGLU ? 0.0f : 1.0f);
  switch (a.function) {
    case SILU:
      return {swish_slope(g, g, 1) * u, by_up};
    case GELU:
      return {(normcdff(g) + g * 0.39894228f * expf(-0.5f * g * g)) * u, by_up};
    case GELU_TANH:
      return {swish_slope(g, 1.59576912f * (g + 0.044715f * g * g * g), 1.59576912f * (1 + 0.134145f * g * g)) * u, by_up};
    case RELU:
      return {g > 0 ? u : 0, by_up};
    case CLAMPED_SWIGLU: {
      const bool clamped = fabsf(u) > a.limit;
      const float factor = (clamped ? copysignf(a.limit, u) : u) + 1;
      return {g > a.limit ? 0 : swish_slope(g, a.alpha * g, a.alpha) * factor, clamped ? 0 : by_up};
    }
    case CLAMPED_SILU: {
      const bool clamped = fabsf(u) > a.limit;
      return {g > a.limit ? 0 : swish_slope(g, g, 1) * (clamped ? copysignf(a.limit, u) : u), clamped ? 0 : activate({SILU}, g > a.limit ? a.limit : g, 1)};
    }
    default:
      return {sigmoid(g) * sigmoid(-g) * u, by_up};
  }
}

KERNEL activate_back(const ActivateBackParams p) {
  begin_kernel();
  const size_t i = (size_t)blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= p.n) return;
  const float grad = p.grad[i];
  const float2 slopes = activation_slopes(p.activation, p.gate[i], p.up ? p.up[i] : 1.0f);
  p.gate_grad[i] = grad * slopes.x;
  if (p.up) p.up_grad[i] = grad * slopes.y;
}

struct NormBackParams {
  const float *x, *grad, *weight;
  float* out;
  int rows, width;
  float eps;
};

KERNEL rms_norm_back(const NormBackParams p) {
  begin_kernel();
  if (warp_row() >= p.rows) return;
  const size_t at = warp_row() * p.width;
  float squares = 0, along = 0;
  for (int i = threadIdx.x % WARP; i < p.width; i += WARP) {
    const float x = p.x[at + i];
    squares = fmaf(x, x, squares);
    along = fmaf(p.grad[at + i] * p.weight[i], x, along);
  }
  const float scale = rms_scale(warp_sum(squares), p.width, p.eps), pull = warp_sum(along) * scale * scale / p.width;
  for (int i = threadIdx.x % WARP; i < p.width; i += WARP) {
    p.out[at + i] = scale * fmaf(p.grad[at + i], p.weight[i], -pull * p.x[at + i]);
  }
}

// Gather, and with `to`, Scatter.
struct MoveParams {
  const float *x, *factors;
  const int *from, *to;
  float* out;
  int rows, width, divisor;
};

// A block for each row.
KERNEL move_rows(const MoveParams p) {
  begin_kernel();
  const int row = blockIdx.x, pair = p.from ? p.from[row] : row;
  const float* x = p.x + (size_t)(pair / p.divisor) * p.width;
  float* out = p.out + (size_t)(p.to ? p.to[row] : row) * p.width;
  const float factor = p.factors ? p.factors[pair] : 1.0f;
  for (int i = threadIdx.x; i < p.width; i += blockDim.x) out[i] = x[i] * factor;
}

struct DotParams {
  const float *a, *b;
  float* out;
  int rows, width;
};

KERNEL row_dot(const DotParams p) {
  begin_kernel();
  if (warp_row() >= p.rows) return;
  const size_t at = warp_row() * p.width;
  float sum = 0;
  for (int i = threadIdx.x % WARP; i < p.width; i += WARP) sum = fmaf(p.a[at + i], p.b[at + i], sum);
  sum = warp_sum(sum);
  if (threadIdx.x % WARP == 0) p.out[warp_row()] = sum;
}

struct RouteBackParams {
  const float *logits, *grad, *expert_scales;
  const int* ids;
  float* out;
  int tokens, experts, top_k, scoring, normalize;
  float scale;
};

// The scores of one token's experts.
struct Scores {
  int scoring;
  float peak = -INFINITY, total = 0;

  DEVICE Scores(const RouteBackParams& p, const float* logits) : scoring(p.scoring) {
    if (scoring != SOFTMAX_SCORES) return;
    for (int e = threadIdx.x % WARP; e < p.experts; e += WARP) peak = fmaxf(peak, logits[e]);
    peak = warp_max(peak);
#pragma unroll 1
    for (int e = threadIdx.x % WARP; e < p.experts; e += WARP) total += expf(logits[e] - peak);
    total = warp_sum(total);
  }

  DEVICE float of(float logit) const {
    return scoring == SOFTMAX_SCORES ? expf(logit - peak) / total : scoring == SIGMOID_SCORES ? sigmoid(logit) : sqrt_softplus(logit);
  }

  // The derivative of a score by its own logit, with a softmax's denominator held still.
  DEVICE float slope(float logit) const {
    if (scoring == SQRT_SOFTPLUS_SCORES) return sigmoid(logit) / fmaxf(2 * of(logit), 1e-20f);
    return of(logit) * (scoring == SIGMOID_SCORES ? sigmoid(-logit) : 1.0f);
  }
};

KERNEL route_back(const RouteBackParams p) {
  begin_kernel();
  if (warp_row() >= p.tokens) return;
  const int lane = threadIdx.x % WARP;
  const float *logits = p.logits + warp_row() * p.experts;
  const int* ids = p.ids + warp_row() * p.top_k;
  float* out = p.out + warp_row() * p.experts;
  const Scores scores(p, logits);
  auto grad = [&](int k) { return p.grad[warp_row() * p.top_k + k] * (p.expert_scales ? p.expert_scales[ids[k]] : 1); };

  float chosen = 0, along = 0;
#pragma unroll 1
  for (int k = lane; k < p.top_k; k += WARP) {
    const float score = scores.of(logits[ids[k]]);
    chosen += score;
    along = fmaf(grad(k), score, along);
  }
  const float divisor = p.normalize ? warp_sum(chosen) + 1e-20f : 1.0f;
  along = warp_sum(along) / divisor;

  // A softmax ties every score to every logit, unless normalising cancels its denominator.
  const bool tied = p.scoring == SOFTMAX_SCORES && !p.normalize;
#pragma unroll 1
  for (int e = lane; e < p.experts; e += WARP) out[e] = tied ? -p.scale * along * scores.of(logits[e]) : 0;
  __syncwarp();
#pragma unroll 1
  for (int k = lane; k < p.top_k; k += WARP) {
    const float slope = scores.slope(logits[ids[k]]);
    out[ids[k]] = p.scale * (slope / divisor) * (tied || p.normalize ? grad(k) - along : grad(k));
  }
}
