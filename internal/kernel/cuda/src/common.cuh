// What every kernel shares.
//
// Kernels are compiled with -fmad=false, so that an expression rounds the same way wherever it is
// inlined, and fusion changes no bits. Write fmaf where speed matters.
#pragma once

#include <cuda_fp16.h>
#include <stdint.h>

#define KERNEL extern "C" __global__ void
#define DEVICE __device__ __forceinline__

// One line of inline PTX that exists only from, or only below, compute capability 80 or 90. The
// loader in module.go switches these lines.
#define SINCE(capability, line) "\n//since" #capability " " line "\n"
#define BEFORE(capability, line) "\n/*before" #capability "*/ " line "\n"

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffffu;

// On 9.0 a kernel starts while those ahead of it still run. Every thread calls await_inputs before
// it writes global memory, or reads any that a kernel may have written. Such memory must not be
// read through __ldg or __restrict__ either, which let the compiler move a load above the wait.
// No kernel writes dense quantised weights, and a read past L1 whose result is dropped does no harm.
DEVICE void await_inputs() { asm volatile(SINCE(90, "griddepcontrol.wait;")::: "memory"); }

// Once every block has called this or ended, the next kernel may start, up to its await_inputs.
DEVICE void start_next_kernel() { asm volatile(SINCE(90, "griddepcontrol.launch_dependents;")::: "memory"); }

// How a kernel opens if it has nothing to do before its inputs are ready.
DEVICE void begin_kernel() {
  start_next_kernel();
  await_inputs();
}

// Asks for the line at p in L2. This is safe before await_inputs, whoever writes p.
DEVICE void prefetch(const void* p) { asm volatile("prefetch.global.L2 [%0];" ::"l"(p)); }
DEVICE void prefetch(uint64_t address) { prefetch((const void*)address); }

// The set of weight types that the module is loaded for: see with_format in formats.cuh.
DEVICE uint64_t served_types() {
  uint64_t types;
  asm("mov.u64 %0, SERVED_TYPES;" : "=l"(types));
  return types;
}

template <class T>
DEVICE T* dynamic_shared() {
  extern __shared__ uint4 dynamic_shared_memory[];
  return reinterpret_cast<T*>(dynamic_shared_memory);
}

// Sums over each aligned run of LANES lanes, and gives all of them the same bits.
template <int LANES = WARP>
DEVICE float warp_sum(float x) {
#pragma unroll
  for (int step = LANES / 2; step > 0; step /= 2) x += __shfl_xor_sync(ALL_LANES, x, step);
  return x;
}

template <int LANES = WARP>
DEVICE float warp_max(float x) {
#pragma unroll
  for (int step = LANES / 2; step > 0; step /= 2) x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, step));
  return x;
}

DEVICE uint32_t warp_max_bits(uint32_t x) {
#define EXCHANGE(step) BEFORE(80, "{ .reg .b32 y; shfl.sync.bfly.b32 y, %0, " #step ", 31, -1; max.u32 %0, %0, y; }")
  asm volatile(SINCE(80, "redux.sync.max.u32 %0, %0, -1;") EXCHANGE(16) EXCHANGE(8) EXCHANGE(4) EXCHANGE(2) EXCHANGE(1)
               : "+r"(x));
#undef EXCHANGE
  return x;
}

// Reports, to the whole block, whether it is the last of `blocks` to get here. That block sees what
// the others wrote if it reads with __ldcg, and the counter is zero again.
DEVICE bool last_block(unsigned* counter, unsigned blocks) {
  __syncthreads();
  bool last = false;
  if (threadIdx.x + threadIdx.y + threadIdx.z == 0) {
    unsigned earlier;
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(earlier) : "l"(counter), "r"(blocks - 1) : "memory");
    last = earlier == blocks - 1;
  }
  return __syncthreads_or(last);
}

// RMSNorm is (x * rms_scale(...)) * weight. A row of at most NARROW_ROW values is summed by one
// warp: lane l does sum = fmaf(x, x, sum) over values l, l + 32, ..., and warp_sum follows.
constexpr int NARROW_ROW = 256;

DEVICE float rms_scale(float sum_of_squares, int width, float eps) {
  return 1.0f / sqrtf(sum_of_squares / width + eps);
}

DEVICE float sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }

DEVICE float sqrt_softplus(float x) { return sqrtf(fmaxf(x, 0) + log1pf(expf(-fabsf(x)))); }

// In the order of kernel.Scoring.
enum Scoring { SOFTMAX_SCORES, SIGMOID_SCORES, SQRT_SOFTPLUS_SCORES };

// In the order of kernel.Function.
enum Function { SILU, GELU, GELU_TANH, RELU, CLAMPED_SWIGLU, SIGMOID, CLAMPED_SILU };

struct Activation {
  int function;
  float alpha, limit;
};

// The exponential of package arithmetic. The comparisons here and below keep a NaN, which fminf and
// fmaxf would drop.
DEVICE float exponential(float x) {
  constexpr float LN2_HIGH = 0x1.62ep-1f, LN2_LOW = 0.693147180559945309417 - 0x1.62ep-1;
  float r = x > 89 ? 89 : x < -88 ? -88 : x;
  const float n = rintf(r * 1.44269504088896340736f);
  r = fmaf(-n, LN2_LOW, fmaf(-n, LN2_HIGH, r));
  float series = fmaf(fmaf(fmaf(1.0f / 5040, r, 1.0f / 720), r, 1.0f / 120), r, 1.0f / 24);
  series = fmaf(fmaf(fmaf(fmaf(series, r, 1.0f / 6), r, 0.5f), r, 1), r, 1);
  return __int_as_float(((int)n + 127) << 23) * series;
}

DEVICE float times_sigmoid(float a, float x) { return a / (1.0f + exponential(-x)); }

// But for GELU, these are the bits of package arithmetic.
DEVICE float activate(Activation a, float g, float u) {
  switch (a.function) {
    case SILU:
      return times_sigmoid(g, g) * u;
    case GELU:
      return 0.5f * g * (1.0f + erff(g * 0.70710678f)) * u;
    case GELU_TANH:
      return times_sigmoid(g, 1.59576912160573071176f * (g + 0.044715f * g * g * g)) * u;
    case RELU:
      return (g < 0 ? 0 : g) * u;
    case CLAMPED_SWIGLU:
    case CLAMPED_SILU:  // whose alpha is one
      g = g > a.limit ? a.limit : g;
      u = u > a.limit ? a.limit : u < -a.limit ? -a.limit : u;
      return times_sigmoid(g, a.alpha * g) * (a.function == CLAMPED_SILU ? u : u + 1.0f);
    default:
      return times_sigmoid(1, g) * u;
  }
}

// Ranks are compared as keys, which order as integers, with two more below those of all numbers.
constexpr uint32_t TAKEN = 0, NAN_KEY = 1;

DEVICE uint32_t key_of(float rank) {
  uint32_t bits = __float_as_uint(rank + 0.0f);  // makes the two zeros one
  return rank != rank ? NAN_KEY : bits >> 31 ? ~bits : bits | 0x80000000u;
}

DEVICE float rank_of(uint32_t key) { return __uint_as_float(key >> 31 ? key & 0x7fffffffu : ~key); }

// The twin of kernel.Span.
struct Span {
  int first, rows, past, unused;
  char* const* pages;
  const char* before;
  char* after;
};

// Tensor cores. With g = lane / 4 and t = lane % 4, the fragments of c += a·b are those of PTX's
// m16n8k16: a holds rows g, g + 8, g, g + 8 at k = 2t, 2t, 2t + 8, 2t + 8; b0 and b1 hold column g
// at k = 2t and 2t + 8; c holds columns 2t and 2t + 1 of row g, and then of row g + 8.
DEVICE void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm(SINCE(80, "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};")
      BEFORE(80, "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%8}, {%0,%1,%2,%3};")
      BEFORE(80, "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%6,%7}, {%9}, {%0,%1,%2,%3};")
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

DEVICE uint32_t shared_address(const void* p) { return (uint32_t)__cvta_generic_to_shared(p); }

// Loads four 8×8 matrices of halves from shared memory. Lane l names row l % 8 of matrix l / 8.
DEVICE void load_matrices(uint32_t (&m)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(shared_address(row))
               : "memory");
}

DEVICE void load_matrices_transposed(uint32_t (&m)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(shared_address(row))
               : "memory");
}

// Copies 16 aligned bytes from global to shared memory, or zeros unless `present`. From 8.0 on they
// arrive later: commit_copies closes a batch, and await_copies<N> waits for all but N batches.
DEVICE void copy_async(void* shared, const void* global, bool present = true) {
  asm volatile(SINCE(80, "cp.async.cg.shared.global [%0], [%1], 16, %2;")
               BEFORE(80, "{ .reg .pred p; .reg .b32 a, b, c, d; setp.ne.u32 p, %2, 0;")
               BEFORE(80, "mov.b32 a, 0; mov.b32 b, 0; mov.b32 c, 0; mov.b32 d, 0;")
               BEFORE(80, "@p ld.global.v4.b32 {a,b,c,d}, [%1]; st.shared.v4.b32 [%0], {a,b,c,d}; }")
               ::"r"(shared_address(shared)), "l"(global), "r"(present ? 16 : 0)
               : "memory");
}

DEVICE void commit_copies() { asm volatile(SINCE(80, "cp.async.commit_group;")::: "memory"); }

template <int PENDING>
DEVICE void await_copies() {
  asm volatile(SINCE(80, "cp.async.wait_group %0;")::"n"(PENDING) : "memory");
}
