// LimitBack, with a thread for each value.
#include "common.cuh"

struct LimitBack {
  const float *x, *grad;
  float* out;
  size_t n;
  float limit;
  int soft;
};

KERNEL limit_back(const LimitBack p) {
  begin_kernel();
  const size_t i = (size_t)blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= p.n) return;
  const float y = p.soft ? tanhf(p.x[i] / p.limit) : 0;
  p.out[i] = !p.soft && fabsf(p.x[i]) > p.limit ? 0 : p.grad[i] * (1 - y * y);
}
