// Attention for heads of up to 128 values. A model has the driver compile only the size it uses.
constexpr int D = 128;

#include "attend_prompt.cuh"
#include "attend_token.cuh"
