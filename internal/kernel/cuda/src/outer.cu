// The gradient of a product's weights, and the sum of a result that was made in parts.
#include "common.cuh"

// Some consecutive tokens, which have a result of their own.
struct OuterJob {
  float* out;
  int first, tokens;
};

struct OuterParams {
  const float *grad, *x;
  int rows, cols;
  OuterJob jobs[128];  // one for each row of the grid
};

// A block makes a tile of the result, each thread 8 adjacent rows of 8 columns that lie 16 apart.
constexpr int OUTER_ROWS = 64, OUTER_COLS = 128, OUTER_DEPTH = 16, OUTER_THREADS = 128;

// A thread's share of the next OUTER_DEPTH tokens, which travels while the last ones are multiplied.
struct OuterFetch {
  float grad[OUTER_DEPTH / 2], x[OUTER_DEPTH];

  DEVICE void load(const OuterParams& p, int row, int col, int first, int end) {
#pragma unroll
    for (int i = 0; i < OUTER_DEPTH / 2; i++) {
      const int token = first + 2 * i + threadIdx.x / OUTER_ROWS;
      grad[i] = token < end && row < p.rows ? p.grad[(size_t)token * p.rows + row] : 0;
    }
#pragma unroll
    for (int i = 0; i < OUTER_DEPTH; i++) {
      x[i] = p.x && first + i < end && col < p.cols ? p.x[(size_t)(first + i) * p.cols + col] : 1;
    }
  }
};

KERNEL __launch_bounds__(OUTER_THREADS) outer(const OuterParams p) {
  __shared__ __align__(16) float grad[OUTER_DEPTH][OUTER_ROWS], x[OUTER_DEPTH][OUTER_COLS];
  begin_kernel();
  const int across = (p.cols + OUTER_COLS - 1) / OUTER_COLS;
  const int top = blockIdx.x / across * OUTER_ROWS, left = blockIdx.x % across * OUTER_COLS;
  const int row = threadIdx.x / 16 * 8, col = threadIdx.x % 16;
  float sum[8][8] = {};
  const OuterJob job = p.jobs[blockIdx.y];
  const int end = job.first + job.tokens;
  OuterFetch next;
#pragma unroll 1
  for (int first = job.first; first < end + OUTER_DEPTH; first += OUTER_DEPTH) {
    next.load(p, top + threadIdx.x % OUTER_ROWS, left + threadIdx.x, first, end);
    if (first > job.first) {
#pragma unroll 4
      for (int t = 0; t < OUTER_DEPTH; t++) {
#pragma unroll
        for (int i = 0; i < 64; i++) sum[i / 8][i % 8] = fmaf(grad[t][row + i / 8], x[t][col + i % 8 * 16], sum[i / 8][i % 8]);
      }
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < OUTER_DEPTH; i++) {
      if (i % 2 == 0) grad[i + threadIdx.x / OUTER_ROWS][threadIdx.x % OUTER_ROWS] = next.grad[i / 2];
      x[i][threadIdx.x] = next.x[i];
    }
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < 64; i++) {
    const int r = top + row + i / 8, c = left + col + i % 8 * 16;
    if (r < p.rows && c < p.cols) job.out[(size_t)r * p.cols + c] = sum[i / 8][i % 8];
  }
}

struct SumParams {
  const float* parts;  // (any, count, width)
  float* out;          // (any, width), which makes n values
  size_t n, width;
  int count, accumulate;
};

KERNEL sum_parts(const SumParams p) {
  begin_kernel();
  const size_t i = (size_t)blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= p.n) return;
  const float* first = p.parts + i / p.width * p.count * p.width + i % p.width;
  float sum = p.accumulate ? p.out[i] : 0;
#pragma unroll 4
  for (int part = 0; part < p.count; part++) sum += first[part * p.width];
  p.out[i] = sum;
}
