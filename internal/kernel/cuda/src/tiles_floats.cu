// The tiled products in float32: for F32 weights and for Exact, forward and back.
#include "formats.cuh"
#include "product.cuh"

constexpr int THREADS = 256;
constexpr int SIDE = TILE_TOKENS;  // of the output tile, and of the steps along the sum
constexpr int SPREAD = 16;         // a thread has every 16th token and every 16th output

// The index that is summed over runs along a row. The padding staggers the rows over the banks.
using Panel = float[SIDE][SIDE + 4];

DEVICE void store_run(float* to, const float (&run)[RUN]) {
#pragma unroll
  for (int i = 0; i < RUN; i += 4) *reinterpret_cast<float4*>(to + i) = {run[i], run[i + 1], run[i + 2], run[i + 3]};
}

DEVICE void multiply_panels(float (&sums)[4][4], const Panel& x, const Panel& w) {
#pragma unroll 2
  for (int k = 0; k < SIDE; k += 4) {
    float4 a[4], b[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
      a[i] = *reinterpret_cast<const float4*>(&x[threadIdx.x / SPREAD + SPREAD * i][k]);
      b[i] = *reinterpret_cast<const float4*>(&w[threadIdx.x % SPREAD + SPREAD * i][k]);
    }
#pragma unroll
    for (int i = 0; i < 4; i++)
#pragma unroll
      for (int j = 0; j < 4; j++)
        sums[i][j] = fmaf(a[i].w, b[j].w, fmaf(a[i].z, b[j].z, fmaf(a[i].y, b[j].y, fmaf(a[i].x, b[j].x, sums[i][j]))));
  }
}

DEVICE void store_sums(const TiledProduct& p, const Matrix& m, const Tile& tile, int outputs, const float (&sums)[4][4]) {
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const int token = threadIdx.x / SPREAD + SPREAD * i;
    if (token >= tile.job.count) return;
    float* out = m.out + (size_t)p.work.to.row(tile.job, token) * outputs;
#pragma unroll
    for (int j = 0; j < 4; j++)
      if (int o = tile.first + threadIdx.x % SPREAD + SPREAD * j; o < outputs)
        out[o] = sums[i][j] + (p.accumulate ? out[o] : m.bias_of(tile.job, o));
  }
}

KERNEL __launch_bounds__(THREADS, 2) tiles_floats(const __grid_constant__ TiledProduct p) {
  __shared__ __align__(16) Panel x, w;
  begin_kernel();
  const Tile tile = p.tile();
  const Matrix& m = p.matrices[tile.matrix];
  const int terms = p.x_stride;

  // Each thread carries one run of each panel, a step ahead of the arithmetic.
  const int line = threadIdx.x / 4, part = threadIdx.x % 4;
  const float* x_row = static_cast<const float*>(p.x) + (size_t)p.work.from.row(tile.job, min(line, tile.job.count - 1)) * terms;
  float x_run[RUN], w_run[RUN], sums[4][4] = {};
#pragma unroll 1
  for (int k = 0; k < terms + SIDE; k += SIDE) {
    decode<F32>({(Address)x_row}, terms, k / RUN + part, x_run);
    const int row = (p.back ? k : tile.first) + line, run = (p.back ? tile.first : k) / RUN + part;
    with_format(m.type, [&](auto named) {
      decode<typename decltype(named)::Format>(m.weights(tile.job, row), row < m.rows ? p.cols : 0, run, w_run);
    });
    if (k > 0) multiply_panels(sums, x, w);
    __syncthreads();
    store_run(&x[line][RUN * part], x_run);
    if (p.back) {
#pragma unroll
      for (int i = 0; i < RUN; i++) w[RUN * part + i][line] = w_run[i];
    } else {
      store_run(&w[line][RUN * part], w_run);
    }
    __syncthreads();
  }
  store_sums(p, m, tile, p.back ? p.cols : m.rows, sums);
}
