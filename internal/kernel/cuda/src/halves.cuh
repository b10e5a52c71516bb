// Weights as halves, for the products on tensor cores.
#pragma once

#include "formats.cuh"

constexpr int STEP = 4 * SLICE;  // columns at a time

template <class F>
DEVICE void round_run(const Run& run, uint32_t* out) {
  if constexpr (F::WIDE) {
    const __half2 scale = __float2half2_rn(run.scale * WIDE_UNIT);
#pragma unroll
    for (int i = 0; i < RUN / 2; i++) out[i] = bits_of(__hmul2(wide_halves(run.levels, i), scale));
    return;
  }
  // An unsigned byte under 0x64 is the half 1024 + byte.
  const __half2 zero = halves_of((0x6400 + (F::NEGATIVE ? 128 : F::ZERO)) * 0x10001u);
  const __half2 both = __floats2half2_rn(run.scale, run.offset), scale = __low2half2(both), offset = __high2half2(both);
#pragma unroll
  for (int i = 0; i < RUN / 2; i++) {
    const uint32_t bytes = run.levels.words[i / 2] ^ (F::NEGATIVE ? 0x80808080u : 0);
    const __half2 level = __hsub2(halves_of(permute(bytes, 0x64, i % 2 ? 0x4342 : 0x4140)), zero);
    out[i] = bits_of(F::OFFSET ? __hfma2(level, scale, offset) : __hmul2(level, scale));
  }
}

// Decodes slice s of a row. The input is zero past the row's end, so any finite values serve there.
template <class F>
DEVICE void decode_halves(WeightRow row, int cols, unsigned s, uint32_t (&out)[SLICE / 2]) {
  if constexpr (F::QUANTISED) {
    // A row of whole steps needs no clamping, and then much of the unpacking is the same each step.
    if (F::VALUES % STEP) s = min(s, (unsigned)cols / SLICE - 1);
    const Slice<F> slice(row, s);
    round_run<F>(slice.run(s, 0), out);
    round_run<F>(slice.run(s, 1), out + RUN / 2);
  } else if constexpr (F::BYTES == 2) {
#pragma unroll
    for (int h = 0; h < 2; h++) {
      const unsigned r = min(2 * s + h, (unsigned)(cols - 1) / RUN);
      const ExactRun<F> run(row, cols, r);
#pragma unroll
      for (int i = 0; i < RUN / 2; i++) {
        const uint32_t word = run.words[i];
        out[h * RUN / 2 + i] = F::HALF ? word : bits_of(__floats2half2_rn(F::widen(word, 0), F::widen(word, 1)));
      }
    }
  }
}
