// The vector product in float32: for float weights, routers among them, and for Exact.
#include "vector.cuh"

struct FloatVector {
  template <class F>
  static constexpr bool SERVES = true;

  int cols;
  Quad* quads;

  // Spreads the lanes over the banks, whether each takes one, two or four quads at a time.
  DEVICE Quad& at(unsigned quad) const { return quads[quad ^ (quad >> 3 & 3)]; }

  DEVICE void store(int c, Quad q) const { at(c / 4) = q; }

  // Adds the product of w and the input's i-th N values.
  template <int N>
  DEVICE float add(float sum, const float (&w)[N], unsigned i) const {
#pragma unroll
    for (int q = 0; q < N / 4; q++) {
      Quad x = at(i * (N / 4) + q);
#pragma unroll
      for (int j = 0; j < 4; j++) sum = fmaf(w[4 * q + j], x.v[j], sum);
    }
    return sum;
  }

  template <class F>
  DEVICE float dot_aligned(const uint4* row, int lane, int lanes) const {
    constexpr int IN_FLIGHT = 8;
    const int loads = cols / F::PER_LOAD;
    float sum = 0;
#pragma unroll 1
    for (int first = lane; first < loads; first += IN_FLIGHT * lanes) {
      uint4 bits[IN_FLIGHT];
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; i++) bits[i] = row[min(first + i * lanes, loads - 1)];
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; i++) {
        float w[F::PER_LOAD];
        widen_all<F>(bits[i], w);
        float more = add(sum, w, min(first + i * lanes, loads - 1));
        if (first + i * lanes < loads) sum = more;
      }
    }
    return sum;
  }

  template <class F>
  DEVICE float dot(const uint8_t* row, int lane, int lanes) const {
    if constexpr (!F::QUANTISED)
      if (cols % F::PER_LOAD == 0) return dot_aligned<F>(reinterpret_cast<const uint4*>(row), lane, lanes);
    float sum = 0;
#pragma unroll 1
    for (int r = lane; r * RUN < cols; r += lanes) {
      float w[RUN];
      decode<F>(row, cols, r, w);
      sum = add(sum, w, r);
    }
    return sum;
  }
};

KERNEL __launch_bounds__(ROW_THREADS, 2) vector_floats(const __grid_constant__ VectorProduct p) {
  vector_product(p, p.work.job(blockIdx.y, 1), FloatVector{p.input.width, dynamic_shared<Quad>()});
  if (p.router.ids && last_block(p.counters + blockIdx.y, gridDim.x) && threadIdx.x < WARP)
    route_token(p.router, blockIdx.y, dynamic_shared<uint32_t>());
}
