// The vector product of quantised weights, with the input rounded to 8 bits.
#include "vector.cuh"

// Each run of the input has its own scale.
struct ByteVector {
  template <class F>
  static constexpr bool SERVES = F::QUANTISED;

  int cols;
  uint4* levels;
  float2* scales;  // a run's scale, and the sum of its rounded values

  // Reversing every other eight runs spreads the lanes over the banks, whatever a format's SPAN.
  static DEVICE unsigned place(unsigned run) { return run & 8 ? run ^ 7 : run; }

  DEVICE void store(int c, Quad q) const {
    uint32_t most = magnitude_bits(q);
    most = max(most, __shfl_xor_sync(ALL_LANES, most, 1));
    most = max(most, __shfl_xor_sync(ALL_LANES, most, 2));
    float scale = __uint_as_float(most) * (1.0f / 127), inverse = scale >= 0x1p-126f ? __fdividef(1, scale) : 0;
    uint32_t word = 0;
#pragma unroll
    for (int i = 0; i < 4; i++) word |= (__float2int_rn(q.v[i] * inverse) & 255u) << 8 * i;
    int sum = __dp4a((int)word, 0x01010101, 0);
    sum += __shfl_xor_sync(ALL_LANES, sum, 1);
    sum += __shfl_xor_sync(ALL_LANES, sum, 2);
    unsigned at = place(c / RUN), part = c / 4 % 4;
    reinterpret_cast<uint32_t*>(levels + at)[part] = word;
    if (part == 0) scales[at] = {scale, scale * sum};
  }

  template <class F>
  DEVICE float add_slice(float sum, const uint8_t* row, unsigned s) const {
#pragma unroll
    for (int h = 0; h < 2; h++) {
      Run w = unpack<F>(row, s, h);
      unsigned at = place(run_of_slice(F::SPAN, s, h));
      uint4 x = levels[at];
      float2 scale = scales[at];
      int dot = __dp4a((int)w.q[0], (int)x.x, 0);
      dot = __dp4a((int)w.q[1], (int)x.y, dot);
      dot = __dp4a((int)w.q[2], (int)x.z, dot);
      dot = __dp4a((int)w.q[3], (int)x.w, dot);
      float product = scale.x * dot;
      if (F::ZERO) product = fmaf(-F::ZERO, scale.y, product);
      sum = fmaf(w.scale, product, sum);
      if (F::OFFSET) sum = fmaf(w.offset, scale.y, sum);
    }
    return sum;
  }

  template <class F>
  DEVICE float dot(const uint8_t* row, int lane, int lanes) const {
    const unsigned slices = (unsigned)cols / SLICE;
    float sum = 0;
#pragma unroll 1
    for (unsigned s = lane; s < slices; s += 2 * lanes) {
      // No branch stands between the two slices, so that their loads travel together.
      bool both = s + lanes < slices;
      float one = add_slice<F>(sum, row, s), two = add_slice<F>(one, row, both ? s + lanes : s);
      sum = both ? two : one;
    }
    return sum;
  }
};

KERNEL __launch_bounds__(ROW_THREADS, 2) vector_bytes(const __grid_constant__ VectorProduct p) {
  uint4* memory = dynamic_shared<uint4>();
  int runs = (p.input.width + 127) / 128 * 8;
  vector_product(p, p.work.job(blockIdx.y, 1), ByteVector{p.input.width, memory, reinterpret_cast<float2*>(memory + runs)});
}
