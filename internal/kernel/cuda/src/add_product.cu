// AddProduct for decoded tokens, several at once. A row of the grid has one token.
#include "input.cuh"

constexpr int MAX_TERMS = 4;
constexpr int LANES = 4, THREADS = 256;  // that share a row of weights, and in a block

struct Term {
  const float *weights, *x;
  float* out;
  int rows, cols, aligned;
  int first;  // of the blocks that compute it
};

struct AddProducts {
  Term terms[MAX_TERMS];
  int count;
};

template <bool ALIGNED>
DEVICE float lane_sum(const float* weights, const float* x, int cols) {
  float sum = 0;
#pragma unroll 4
  for (int c = threadIdx.x % LANES * 4; c < cols; c += 4 * LANES) {
    const Quad a = load_quad<ALIGNED>(weights + c, cols - c), b = load_quad<ALIGNED>(x + c, cols - c);
#pragma unroll
    for (int i = 0; i < 4; i++) sum = fmaf(a.v[i], b.v[i], sum);
  }
  return sum;
}

KERNEL __launch_bounds__(THREADS) add_products(const __grid_constant__ AddProducts p) {
  int own = 0;
  while (own + 1 < p.count && blockIdx.x >= p.terms[own + 1].first) own++;
  const Term t = p.terms[own];
  const int row = (blockIdx.x - t.first) * (THREADS / LANES) + threadIdx.x / LANES;
  const float *weights = t.weights + (size_t)min(row, t.rows - 1) * t.cols, *x = t.x + (size_t)blockIdx.y * t.cols;
  float* out = t.out + (size_t)blockIdx.y * t.rows + row;
  const bool writes = row < t.rows && threadIdx.x % LANES == 0;

  start_next_kernel();
  for (int c = threadIdx.x % LANES * 8; c < t.cols; c += 8 * LANES) prefetch(weights + c);
  await_inputs();
  const float before = writes ? *out : 0;
  const float sum = warp_sum<LANES>(t.aligned ? lane_sum<true>(weights, x, t.cols) : lane_sum<false>(weights, x, t.cols));
  if (writes) *out = before + sum;
}
