// LayerNorm, for narrow rows: each has one warp.
#include "common.cuh"

struct LayerNorm {
  const float *x, *weight, *bias;
  float* out;
  int rows, width;
  float eps;
};

KERNEL layer_norm(const LayerNorm p) {
  begin_kernel();
  const int lane = threadIdx.x % WARP;
  const size_t row = (size_t)blockIdx.x * (blockDim.x / WARP) + threadIdx.x / WARP;
  if (row >= p.rows) return;
  const float* x = p.x + row * p.width;
  float sum = 0, squares = 0;
  for (int i = lane; i < p.width; i += WARP) sum += x[i];
  const float mean = warp_sum(sum) / p.width;
  for (int i = lane; i < p.width; i += WARP) squares = fmaf(x[i] - mean, x[i] - mean, squares);
  const float scale = rms_scale(warp_sum(squares), p.width, p.eps);
  for (int i = lane; i < p.width; i += WARP) p.out[row * p.width + i] = fmaf((x[i] - mean) * scale, p.weight[i], p.bias[i]);
}
