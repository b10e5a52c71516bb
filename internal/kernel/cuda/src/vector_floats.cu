// The vector product in float32: for float weights, routers among them, and for Exact.
#include "vector.cuh"

// A unit is a run.
struct FloatVector {
  template <class F>
  static constexpr bool SERVES = true;

  int cols;
  Quad* quads;

  DEVICE void store(int c, Quad q) const { quads[c / 4] = q; }

  struct Part {
    Quad quads[RUN / 4];
  };

  template <class F>
  DEVICE Part part(unsigned r) const {
    return reinterpret_cast<const Part*>(quads)[r];
  }

  template <class F>
  DEVICE ExactRun<F> load(Address row, unsigned r) const {
    return {row, cols, r};
  }

  template <class F>
  DEVICE float dot(const ExactRun<F>& run, const Part& x, unsigned r) const {
    float w[RUN], sum = 0;
    run.decode(r, w);
#pragma unroll
    for (int i = 0; i < RUN; i++) sum = fmaf(w[i], x.quads[i / 4].v[i % 4], sum);
    return sum;
  }
};

KERNEL __launch_bounds__(ROW_THREADS, 2) vector_floats(const __grid_constant__ VectorProduct p) {
  vector_product(p, FloatVector{p.input.width, dynamic_shared<Quad>()});
  if (p.router.ids && last_block(p.counters + blockIdx.y, gridDim.x) && threadIdx.x < WARP)
    route_token(p.router, blockIdx.y, dynamic_shared<uint32_t>());
}
