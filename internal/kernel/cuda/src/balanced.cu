// Balance and Blend.
#include "common.cuh"

constexpr int MAX_STREAMS = 16;

struct Balance {
  const float *logits, *base, *scales;
  float* out;
  int count, width, iterations;
  float eps;
};

// A block for each token, with a thread for each element of the matrix.
KERNEL balance(const Balance p) {
  __shared__ float matrices[2][MAX_STREAMS * MAX_STREAMS];  // in turn, so that one barrier serves
  begin_kernel();
  const int n = p.count, i = threadIdx.x;
  const float* logits = p.logits + (size_t)blockIdx.x * p.width;
  float* out = p.out + (size_t)blockIdx.x * p.width;
  auto logit = [&](int part) { return logits[part * n + i] * p.scales[part] + p.base[part * n + i]; };
  if (i < n) out[i] = sigmoid(logit(0)) + p.eps;
  if (p.width == n) return;
  if (i < n) out[n + i] = 2 * sigmoid(logit(1));

  int turn = 0;
  auto publish = [&](float x) {
    float* m = matrices[turn ^= 1];
    m[i] = x;
    __syncthreads();
    return m;
  };
  auto total = [&](const float* line, int step) {
    float sum = 0;
    for (int j = 0; j < n; j++) sum += line[j * step];
    return sum;
  };
  const int row = i / n * n, column = i % n;
  float x = logit(2), peak = x;
  const float* all = publish(x);
  for (int j = 0; j < n; j++) peak = fmaxf(peak, all[row + j]);
  x = expf(x - peak);
  x = x / total(publish(x) + row, 1) + p.eps;
#pragma unroll 1
  for (int iteration = 0; iteration < p.iterations; iteration++) {
    if (iteration > 0) x = x / (total(publish(x) + row, 1) + p.eps);
    x = x / (total(publish(x) + column, n) + p.eps);
  }
  out[2 * n + i] = x;
}

struct Blend {
  const float *x, *y, *weights;
  float* out;
  int count, width, stride;
};

// The grid is the rows of the result × blocks of columns.
KERNEL blend(const Blend p) {
  begin_kernel();
  const int n = p.count, column = blockIdx.y * blockDim.x + threadIdx.x, stream = p.y ? blockIdx.x % n : 0;
  const size_t token = p.y ? blockIdx.x / n : blockIdx.x;
  if (column >= p.width) return;
  const float* weights = p.weights + token * p.stride;
  float sum = p.y ? weights[n + stream] * p.y[token * p.width + column] : 0;
#pragma unroll 4
  for (int s = 0; s < n; s++) sum = fmaf(weights[p.y ? (2 + s) * n + stream : s], p.x[(token * n + s) * p.width + column], sum);
  p.out[(size_t)blockIdx.x * p.width + column] = sum;
}
