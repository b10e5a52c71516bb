// The gradients of attention for heads of up to 256 values.
constexpr int D = 256;

#include "attention_back_halves.cuh"
