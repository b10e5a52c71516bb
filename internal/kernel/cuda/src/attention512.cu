// Attention for heads of up to 512 values.
constexpr bool LATENT = false;

#include "attend_wide.cuh"
