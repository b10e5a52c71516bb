// The gradients of attention for heads of up to 64 values.
constexpr int D = 64;

#include "attention_back_halves.cuh"
