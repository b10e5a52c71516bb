// The operations on a residual of several streams.
#include "common.cuh"

struct StreamParams {
  const float *x, *gates, *y;  // a StreamNorm's weight is y
  float* out;
  int tokens, count, width;
  float constant;  // a StreamNorm's Eps, or an Inject's Factor
  int root;
};

constexpr int THREADS = 256;

// A block for each stream of each token.
KERNEL __launch_bounds__(THREADS) stream_norm(const StreamParams p) {
  __shared__ float sums[THREADS / WARP];
  begin_kernel();
  const float *x = p.x + (size_t)blockIdx.x * p.width, *weight = p.y + (size_t)(blockIdx.x % p.count) * p.width;
  float squares = 0;
#pragma unroll 4
  for (int i = threadIdx.x; i < p.width; i += THREADS) squares = fmaf(x[i], x[i], squares);
  squares = warp_sum(squares);
  if (threadIdx.x % WARP == 0) sums[threadIdx.x / WARP] = squares;
  __syncthreads();
  const float scale = rms_scale(warp_sum<THREADS / WARP>(sums[threadIdx.x % (THREADS / WARP)]), p.width, p.constant);
#pragma unroll 4
  for (int i = threadIdx.x; i < p.width; i += THREADS) p.out[(size_t)blockIdx.x * p.width + i] = x[i] * scale * weight[i];
}

// The grid is tokens × blocks of columns.
KERNEL mix_streams(const StreamParams p) {
  begin_kernel();
  const int column = blockIdx.y * THREADS + threadIdx.x;
  if (column >= p.width) return;
  float sum = 0;
#pragma unroll 4
  for (int s = 0; s < p.count; s++) {
    const size_t at = ((size_t)blockIdx.x * p.count + s) * p.width + column;
    sum += times_sigmoid(p.x[at], p.gates[at]);
  }
  p.out[(size_t)blockIdx.x * p.width + column] = sum;
}

DEVICE float signed_root(float x) { return x == 0 || x != x ? x : copysignf(sqrtf(fmaxf(fabsf(x), 1e-6f)), x); }

// The grid is (tokens × streams) × blocks of columns.
KERNEL inject(const StreamParams p) {
  begin_kernel();
  const int column = blockIdx.y * THREADS + threadIdx.x;
  if (column >= p.width) return;
  float factor = p.constant;
  if (p.gates) factor *= sigmoid(p.root ? signed_root(p.gates[blockIdx.x]) : p.gates[blockIdx.x]);
  const size_t at = (size_t)blockIdx.x * p.width + column;
  const float y = factor * p.y[(size_t)(blockIdx.x / p.count) * p.width + column];
  p.out[at] = p.x ? p.x[at] + y : y;
}
