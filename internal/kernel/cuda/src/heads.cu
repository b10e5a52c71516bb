// HeadMatMul, in float32. A team of lanes takes a row of the weights past a few tokens at a time.
#include "formats.cuh"

struct HeadProduct {
  Address weights;
  const float* x;
  float* out;
  int type, rows, cols, row_bytes;  // of one head
  int heads, tokens;
};

constexpr int THREADS = 256, TEAM = 8, BLOCK_ROWS = THREADS / TEAM, BLOCK_TOKENS = 8;
constexpr int MAX_RUNS = 512 / RUN;

// The padding gives each lane of a team its own banks.
struct alignas(16) PaddedRun {
  float at[RUN + 4];
};

// The grid is blocks of tokens × blocks of rows × heads.
KERNEL __launch_bounds__(THREADS) multiply_heads(const HeadProduct p) {
  __shared__ PaddedRun x[BLOCK_TOKENS][MAX_RUNS];
  const int first = blockIdx.x * BLOCK_TOKENS, tokens = min(BLOCK_TOKENS, p.tokens - first), runs = (p.cols + RUN - 1) / RUN;
  const int head = blockIdx.z, row = blockIdx.y * BLOCK_ROWS + threadIdx.x / TEAM, lane = threadIdx.x % TEAM;
  const Address weights = p.weights + ((size_t)head * p.rows + min(row, p.rows - 1)) * p.row_bytes;
  for (int at = lane * 128; at < p.row_bytes; at += TEAM * 128) prefetch(weights + at);
  begin_kernel();
  for (int t = threadIdx.x / WARP; t < tokens; t += THREADS / WARP) {
    const float* from = p.x + ((size_t)(first + t) * p.heads + head) * p.cols;
#pragma unroll 4
    for (int i = threadIdx.x % WARP; i < runs * RUN; i += WARP) x[t][i / RUN].at[i % RUN] = i < p.cols ? from[i] : 0;
  }
  __syncthreads();

  float sums[BLOCK_TOKENS] = {};
#pragma unroll 1
  for (int r = lane; r < runs; r += TEAM) {
    float w[RUN];
    with_format(p.type, [&](auto named) { decode<typename decltype(named)::Format>({weights}, p.cols, r, w); });
#pragma unroll
    for (int t = 0; t < BLOCK_TOKENS; t++) {
      if (t >= tokens) break;
#pragma unroll
      for (int i = 0; i < RUN; i++) sums[t] = fmaf(w[i], x[t][r].at[i], sums[t]);
    }
  }
#pragma unroll
  for (int t = 0; t < BLOCK_TOKENS; t++) {
    if (t >= tokens) break;
    const float sum = warp_sum<TEAM>(sums[t]);
    if (lane == 0 && row < p.rows) p.out[((size_t)(first + t) * p.heads + head) * p.rows + row] = sum;
  }
}
