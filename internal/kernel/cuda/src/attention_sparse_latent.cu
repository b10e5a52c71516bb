// Latent attention over chosen positions, for values of up to 512 and keys of up to 64.
constexpr int STRIPS = 4;
constexpr bool LATENT = true, SPARSE = true;

#include "attend_wide.cuh"
