// Scale and Activate: a thread for each value.
#include "common.cuh"

struct ScaleParams {
  const float* x;
  float* out;
  size_t n;
  float factor, limit;
  int soft;
};

KERNEL scale(const ScaleParams p) {
  begin_kernel();
  const size_t i = (size_t)blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= p.n) return;
  const float y = p.x[i] * p.factor;
  p.out[i] = p.soft ? p.limit * tanhf(y / p.limit) : p.limit > 0 && fabsf(y) > p.limit ? copysignf(p.limit, y) : y;
}

struct ActivateParams {
  const float *gate, *up;
  float* out;
  size_t n;
  Activation activation;
};

KERNEL activate_values(const ActivateParams p) {
  begin_kernel();
  const size_t i = (size_t)blockIdx.x * blockDim.x + threadIdx.x;
  if (i < p.n) p.out[i] = activate(p.activation, p.gate[i], p.up ? p.up[i] : 1.0f);
}
