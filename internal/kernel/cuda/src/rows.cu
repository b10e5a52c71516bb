#include "common.cuh"
struct P { float* x; };
KERNEL probe(const P p) { __shared__ uint4 s[32]; begin_kernel(); copy_async(s+threadIdx.x,p.x); commit_copies(); await_copies<0>(); uint32_t a[4]; load_matrices(a,s); float c[4]={}; mma(c,a,a[0],a[1]); if (last_block((unsigned*)p.x,3)) p.x[0]=activate({(int)p.x[2],1,1},c[0],c[1]); }
