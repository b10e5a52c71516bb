// Attention for heads of up to 512 values.
constexpr int STRIPS = 4;
constexpr bool LATENT = false, SPARSE = false;

#include "attend_wide.cuh"
