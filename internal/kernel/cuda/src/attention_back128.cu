// The gradients of attention for heads of up to 128 values.
constexpr int D = 128;

#include "attention_back_halves.cuh"
