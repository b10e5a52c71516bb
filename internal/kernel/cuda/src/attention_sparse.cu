// Sparse attention, for heads of up to 256 values.
constexpr int STRIPS = 2;
constexpr bool LATENT = false, SPARSE = true;

#include "attend_wide.cuh"
