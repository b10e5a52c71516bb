// The kernels that read no weight matrix.
#include "input.cuh"
#include "product.cuh"
#include "route.cuh"

// Any of Combine, Add and RMSNorm, with a block for each row.
KERNEL __launch_bounds__(ROW_THREADS, 2) chain_rows(const __grid_constant__ Input in) {
  start_next_kernel();
  auto discard = [](int, Quad) {};
  in.aligned ? chain_row<true>(in, blockIdx.x, true, discard) : chain_row<false>(in, blockIdx.x, true, discard);
}

struct NarrowNorm {
  const float *x, *weight;
  float* out;
  int rows, width;
  float eps;
};

// RMSNorm of at most NARROW_ROW values, with a warp for each row.
KERNEL narrow_norm(const NarrowNorm p) {
  begin_kernel();
  const size_t row = (size_t)blockIdx.x * (blockDim.x / WARP) + threadIdx.x / WARP;
  if (row >= p.rows) return;
  const int lane = threadIdx.x % WARP;
  float x[NARROW_ROW / WARP], squares = 0;
#pragma unroll
  for (int i = 0; i < NARROW_ROW / WARP; i++) {
    x[i] = lane + i * WARP < p.width ? p.x[row * p.width + lane + i * WARP] : 0;
    squares = fmaf(x[i], x[i], squares);
  }
  const float scale = rms_scale(warp_sum(squares), p.width, p.eps);
#pragma unroll
  for (int i = 0; i < NARROW_ROW / WARP; i++)
    if (int c = lane + i * WARP; c < p.width) p.out[row * p.width + c] = x[i] * scale * p.weight[c];
}

// In the order of kernel.Arithmetic.
enum Arithmetic { ADD, SUB, MUL };

struct Binary {
  const float *a, *b;
  float* out;
  size_t n;
  int kind;
};

// Each thread does four elements.
KERNEL binary(const Binary p) {
  begin_kernel();
  const size_t first = (size_t)blockIdx.x * blockDim.x * 4 + threadIdx.x;
  float a[4], b[4];
#pragma unroll
  for (int i = 0; i < 4; i++)
    if (size_t at = first + i * blockDim.x; at < p.n) a[i] = p.a[at], b[i] = p.b[at];
#pragma unroll
  for (int i = 0; i < 4; i++)
    if (size_t at = first + i * blockDim.x; at < p.n)
      p.out[at] = p.kind == ADD ? a[i] + b[i] : p.kind == SUB ? a[i] - b[i] : a[i] * b[i];
}

// A block of one warp for each token.
KERNEL route(const __grid_constant__ Router r) {
  begin_kernel();
  route_token(r, blockIdx.x, dynamic_shared<uint32_t>());
}

constexpr int STAGE_THREADS = 256;

struct Stage {
  float* x;
  const float* up;  // optional
  __half* halves;   // optional; its rows are padded with zeros to `stride` values
  float* scales;    // what each row of halves is to be multiplied by
  Activation activation;
  int activated;  // x is first replaced by activate(x, up)
  int width, stride, aligned;
  TileWork work;
};

DEVICE uint32_t block_max_bits(uint32_t x) {
  __shared__ uint32_t partial[STAGE_THREADS / WARP];
  x = warp_max_bits(x);
  if (threadIdx.x % WARP == 0) partial[threadIdx.x / WARP] = x;
  __syncthreads();
#pragma unroll
  for (uint32_t p : partial) x = max(x, p);
  return x;
}

template <bool ALIGNED>
DEVICE void stage_row(const Stage& p, size_t from, size_t to) {
  float* x = p.x + from * p.width;
  uint32_t most = 0;
#pragma unroll 1
  for (int c = 4 * threadIdx.x; c < p.width; c += 4 * STAGE_THREADS) {
    Quad q = p.activated ? activate_quad<ALIGNED>(p.activation, p.x, p.up, from * p.width + c, p.width - c)
                         : load_quad<ALIGNED>(x + c, p.width - c);
    if (p.activated) store_quad<ALIGNED>(x + c, p.width - c, q);
    most = max(most, magnitude_bits(q));
  }
  if (!p.halves) return;

  // A power of two brings the largest value just under 2^15, so that no float overflows a half.
  const int shift = max((int)(block_max_bits(most) >> 23) - 127 - 14, -126);
  const float factor = __int_as_float((127 - shift) << 23);
  if (threadIdx.x == 0) p.scales[to] = __int_as_float((127 + shift) << 23);
#pragma unroll 1
  for (int c = 4 * threadIdx.x; c < p.stride; c += 4 * STAGE_THREADS) {
    Quad q = load_quad<ALIGNED>(x + c, p.width - c);
    struct alignas(8) Halves {
      __half2 low, high;
    };
    *reinterpret_cast<Halves*>(p.halves + to * p.stride + c) = {__floats2half2_rn(q.v[0] * factor, q.v[1] * factor),
                                                                __floats2half2_rn(q.v[2] * factor, q.v[3] * factor)};
  }
}

// Readies the input of a tiled product, with TILE_TOKENS blocks for each job.
KERNEL __launch_bounds__(STAGE_THREADS) stage_rows(const __grid_constant__ Stage p) {
  begin_kernel();
  const Job job = p.work.job(blockIdx.x / TILE_TOKENS, TILE_TOKENS);
  const int i = blockIdx.x % TILE_TOKENS;
  if (i >= job.count) return;
  const int from = p.work.from.row(job, i), to = p.work.to.row(job, i);
  if (p.aligned) {
    stage_row<true>(p, from, to);
  } else {
    stage_row<false>(p, from, to);
  }
}
