// What the quantised formats have in common.
//
// Kernels see a row as runs of 16 consecutive values. The bytes that hold a quantised run usually
// hold a second one too, and the two make a slice, which is what one thread unpacks at a time.
#pragma once

#include "bytes.cuh"

constexpr int RUN = 16, SLICE = 2 * RUN;

// Value i of a run is scale * (level i - ZERO) + offset.
struct Run {
  Bytes levels;  // signed
  float scale, offset;
};

// A quantised format F has blocks of VALUES values in BYTES bytes. F(block, s) loads the block's
// slice s and does nothing else, so that the loads can travel while other work goes on. Its method
// run(s, h) unpacks run h of the slice. The second lies SPAN runs after the first.
//
// One that keeps its scales APART takes a WeightRow for the block, and the next block's scale lies SCALE_STEP bytes on.
template <int VALUES_, int BYTES_, int SPAN_, int ZERO_, bool OFFSET_ = false>
struct Blocks {
  static constexpr bool QUANTISED = true, OFFSET = OFFSET_;
  static constexpr int VALUES = VALUES_, BYTES = BYTES_, SPAN = SPAN_, ZERO = ZERO_;
  static constexpr bool NEGATIVE = !ZERO && !OFFSET;  // levels may be below zero
  static constexpr bool SPLIT = false;                // the two runs of 32 values differ in scale
  static constexpr bool WIDE = false;                 // runs hold E4M3 codes, whose levels wide_halves gives
  static constexpr bool APART = false;
  static constexpr int SCALE_STEP = 0;
  using Codebook = void;
};

// The E2M1 floats, doubled to make them integers.
DEVICE Bytes fp4_levels() { return {{0x03020100, 0x0c080604, 0xfdfeff00, 0xf4f8fafc}}; }

// The levels are doubled, so an exponent's scale is 2^(exponent - 128).
DEVICE float fp4_scale(uint32_t exponent) { return __uint_as_float(exponent < 2 ? 0x200000u << exponent : (exponent - 1) << 23); }

// A wide level is so many times the half that has its code's sign, exponent and fraction.
constexpr float WIDE_UNIT = 0x1p17f;

// Returns those halves for pair i of a run's codes.
DEVICE __half2 wide_halves(const Bytes& codes, int i) {
  return halves_of(permute(codes.words[i / 2], 0, i % 2 ? 0xb3a2 : 0x9180) << 7 & 0xbf80bf80u);
}
