// HeadMatMulBack and HeadOuter, in float32.
#include "formats.cuh"
#include "square.cuh"

struct HeadProductBack {
  Address weights;
  float *grad, *out;
  int type, rows, cols, row_bytes;  // of one head
  int heads, tokens, accumulate;
};

// The grid is squares of tokens × squares of columns × heads. Each thread decodes a run of a square of weights.
KERNEL __launch_bounds__(THREADS) multiply_heads_back(const HeadProductBack p) {
  __shared__ SharedSquare weights;
  begin_kernel();
  const int token = blockIdx.x * SIDE, col = blockIdx.y * SIDE, head = blockIdx.z;
  const int line = threadIdx.x / (SIDE / RUN), part = threadIdx.x % (SIDE / RUN);
  const View grad = head_view(p.grad, 0, p.tokens, p.heads, head, p.rows);
  Square sums;
#pragma unroll 1
  for (int first = 0; first < p.rows; first += SIDE) {
    const Address row = p.weights + ((size_t)head * p.rows + min(first + line, p.rows - 1)) * p.row_bytes;
    float run[RUN];
    with_format(p.type, [&](auto named) { decode<typename decltype(named)::Format>({row}, p.cols, col / RUN + part, run); });
#pragma unroll
    for (int i = 0; i < RUN; i++) weights.at[line][RUN * part + i] = run[i];
    __syncthreads();
    sums.add_product(grad.from(token, first), weights.view());
  }
  sums.store(head_view(p.out, 0, p.tokens, p.heads, head, p.cols).from(token, col), p.accumulate);
}

struct HeadOuter {
  float *grad, *x, *out;
  int rows, cols;  // of one head
  int heads, tokens;
};

// The grid is squares of rows × squares of columns × heads.
KERNEL __launch_bounds__(THREADS) head_outer(const HeadOuter p) {
  begin_kernel();
  const int row = blockIdx.x * SIDE, col = blockIdx.y * SIDE, head = blockIdx.z;
  const View grad = head_view(p.grad, 0, p.tokens, p.heads, head, p.rows), x = head_view(p.x, 0, p.tokens, p.heads, head, p.cols);
  product(grad.transposed().from(row, 0), x.from(0, col)).store(head_view(p.out, head * p.rows, p.rows, 1, 0, p.cols).from(row, col));
}
