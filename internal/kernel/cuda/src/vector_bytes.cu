// The vector product of quantised weights, with the input rounded to 8 bits.
#include "vector.cuh"

// Each run of the input has its own scale. A unit is a slice.
struct ByteVector {
  template <class F>
  static constexpr bool SERVES = F::QUANTISED;

  uint4* levels;
  float2* scales;  // a run's scale, and the sum of its rounded values

  DEVICE void store(int c, Quad q) const {
    uint32_t most = magnitude_bits(q);
    most = max(most, __shfl_xor_sync(ALL_LANES, most, 1));
    most = max(most, __shfl_xor_sync(ALL_LANES, most, 2));
    const float scale = __uint_as_float(most) * (1.0f / 127), inverse = scale >= 0x1p-126f ? __fdividef(1, scale) : 0;
    uint32_t b[4];  // adding 1.5 * 2^23 rounds, and leaves the integer in the low bits
#pragma unroll
    for (int i = 0; i < 4; i++) b[i] = __float_as_uint(fmaf(q.v[i], inverse, 0x1.8p23f));
    const uint32_t word = permute(permute(b[0], b[1], 0x40), permute(b[2], b[3], 0x40), 0x5410);
    int sum = __dp4a((int)word, 0x01010101, 0);
    sum += __shfl_xor_sync(ALL_LANES, sum, 1);
    sum += __shfl_xor_sync(ALL_LANES, sum, 2);
    reinterpret_cast<uint32_t*>(levels)[c / 4] = word;
    if (c % RUN == 0) scales[c / RUN] = {scale, scale * sum};
  }

  struct Part {
    uint4 levels[2];
    float2 scales[2];
  };

  template <class F>
  DEVICE Part part(unsigned s) const {
    const unsigned first = run_of_slice(F::SPAN, s, 0), second = first + F::SPAN;
    return {{levels[first], levels[second]}, {scales[first], scales[second]}};
  }

  template <class F>
  DEVICE Slice<F> load(Address row, unsigned s) const {
    return {row, s};
  }

  template <class F>
  DEVICE float dot(const Slice<F>& slice, const Part& x, unsigned s) const {
    float sum;
#pragma unroll
    for (int h = 0; h < 2; h++) {
      const Run w = slice.run(s, h);
      int dot = __dp4a((int)w.levels.words[0], (int)x.levels[h].x, 0);
      dot = __dp4a((int)w.levels.words[1], (int)x.levels[h].y, dot);
      dot = __dp4a((int)w.levels.words[2], (int)x.levels[h].z, dot);
      dot = __dp4a((int)w.levels.words[3], (int)x.levels[h].w, dot);
      const float product = F::ZERO ? fmaf(x.scales[h].x, dot, -F::ZERO * x.scales[h].y) : x.scales[h].x * dot;
      sum = h ? fmaf(w.scale, product, sum) : w.scale * product;
      if (F::OFFSET) sum = fmaf(w.offset, x.scales[h].y, sum);
    }
    return sum;
  }
};

KERNEL __launch_bounds__(ROW_THREADS, 2) vector_bytes(const __grid_constant__ VectorProduct p) {
  uint4* memory = dynamic_shared<uint4>();
  const int runs = (p.input.width + 127) / 128 * 8;
  vector_product(p, ByteVector{memory, reinterpret_cast<float2*>(memory + runs)});
}
