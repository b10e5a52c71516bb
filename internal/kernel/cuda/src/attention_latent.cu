// Latent attention, for values of up to 512 and keys of up to 64.
constexpr bool LATENT = true;

#include "attend_wide.cuh"
