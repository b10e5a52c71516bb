// The vector product of quantised weights, with the bits that package arithmetic defines.
//
// Eight lanes share a row. They go along it a block of 256 values at a time, each with one slice of
// the weights, and each keeps the sum of one of the block's eight groups of 32. No warp waits for
// another, and a job of several tokens unpacks each slice once.
#define SHARED_CODEBOOK  // for more_formats.cuh
#define SHARED_WEIGHTS   // for bytes.cuh
#include "vector.cuh"

constexpr int LANES = 8, BLOCK = LANES * SLICE;

// What a product needs of 32 rounded values besides their levels.
struct alignas(16) Group {
  float scale, sum, half_sums[2];
};

// A job's input in shared memory.
struct Rounded {
  uint4* levels;
  Group* groups;
  unsigned runs;  // in a row, padded

  // The runs that a row's lanes read at once lie in different banks, whatever the format's SPAN.
  static DEVICE unsigned place(unsigned run) { return run & 8 ? run ^ 7 : run; }

  DEVICE void store(int token, int c, Quad q) const {
    uint32_t most = magnitude_bits(q);
#pragma unroll
    for (int step = 1; step < SLICE / 4; step *= 2) most = max(most, __shfl_xor_sync(ALL_LANES, most, step));
    const float largest = __uint_as_float(most), inverse = 127 / fmaxf(largest, 0x1p-120f);
    uint32_t b[4];  // adding 1.5 * 2^23 rounds, and leaves the integer in the low bits
#pragma unroll
    for (int i = 0; i < 4; i++) b[i] = __float_as_uint(q.v[i] * inverse + 0x1.8p23f);
    const uint32_t word = permute(permute(b[0], b[1], 0x40), permute(b[2], b[3], 0x40), 0x5410);
    reinterpret_cast<uint32_t*>(levels + token * runs + place(c / RUN))[c / 4 % 4] = word;

    int half = __dp4a((int)word, 0x01010101, 0);
    half += __shfl_xor_sync(ALL_LANES, half, 1);
    half += __shfl_xor_sync(ALL_LANES, half, 2);
    const int other = __shfl_xor_sync(ALL_LANES, half, 4);
    const float scale = largest * (1.0f / 127) + (largest - largest);
    if (c % SLICE == 0) groups[token * (runs / 2) + c / SLICE] = {scale, (float)(half + other), {(float)half, (float)other}};
  }

  // Moves on by so many blocks and tokens.
  DEVICE Rounded from(unsigned block, unsigned token) const {
    return {levels + token * runs + block * (BLOCK / RUN), groups + token * (runs / 2) + block * LANES, runs};
  }
};

DEVICE int dot(const Bytes& w, uint4 x, int sum) {
  sum = __dp4a((int)w.words[0], (int)x.x, sum);
  sum = __dp4a((int)w.words[1], (int)x.y, sum);
  sum = __dp4a((int)w.words[2], (int)x.z, sum);
  return __dp4a((int)w.words[3], (int)x.w, sum);
}

// An integer that is added to these bits makes the float 1.5 * 2^23 more than itself.
constexpr int BIASED_ZERO = 0x4b400000;

// Returns the sum of some weights times levels, given the biased dot product of their own levels.
template <class F>
DEVICE float weigh(const Run& w, int biased_dot, float level_sum) {
  float dot = __int_as_float(biased_dot) - 0x1.8p23f;
  if (F::ZERO) dot = fmaf(-F::ZERO, level_sum, dot);  // exact
  return F::OFFSET ? fmaf(w.offset, level_sum, w.scale * dot) : w.scale * dot;
}

// Where a slice holds halves of two groups, neighbouring lanes trade, so that each has a whole one.
template <class T>
DEVICE T add_halves(T first, T second) {
  const bool odd = threadIdx.x % 2;
  return (odd ? second : first) + __shfl_xor_sync(ALL_LANES, odd ? first : second, 1);
}

template <class F, int TOKENS>
DEVICE void add_slice(const Slice<F>& slice, const Rounded& input, int count, float (&sums)[TOKENS]) {
  const unsigned lane = threadIdx.x % LANES, runs[2] = {run_of_slice(F::SPAN, lane, 0), run_of_slice(F::SPAN, lane, 1)};
  const unsigned own = F::SPAN == 4 ? run_of_slice(F::SPAN, lane, lane % 2) / 2 : lane;
  const Run w[2] = {slice.run(lane, 0), slice.run(lane, 1)}, scaling = slice.run(lane, lane % 2);
#pragma unroll
  for (int t = 0; t < TOKENS; t++) {
    if (t > 0 && t >= count) continue;
    const Rounded x = input.from(0, t);
    const uint4 levels[2] = {x.levels[x.place(runs[0])], x.levels[x.place(runs[1])]};
    const Group group = x.groups[own];
    float term;
    if constexpr (F::SPLIT && F::SPAN == 1) {
      auto half = [&](int h) { return weigh<F>(w[h], dot(w[h].levels, levels[h], BIASED_ZERO), group.half_sums[h]); };
      term = half(0) + half(1);
    } else if constexpr (F::SPLIT) {
      auto half = [&](int h) { return weigh<F>(w[h], dot(w[h].levels, levels[h], BIASED_ZERO), x.groups[runs[h] / 2].half_sums[lane % 2]); };
      term = add_halves(half(0), half(1));
    } else if constexpr (F::SPAN == 1) {
      term = weigh<F>(w[0], dot(w[1].levels, levels[1], dot(w[0].levels, levels[0], BIASED_ZERO)), group.sum);
    } else {
      term = weigh<F>(scaling, add_halves(dot(w[0].levels, levels[0], BIASED_ZERO / 2), dot(w[1].levels, levels[1], BIASED_ZERO / 2)), group.sum);
    }
    sums[t] = fmaf(term, group.scale, sums[t]);
  }
}

// add_slice for levels of 18 bits. Each is cut into 512 * high + low by adding halves that round it,
// and that leave a part in their low bits, so that the sums are still of integers.
template <class F, int TOKENS>
DEVICE void add_wide_slice(const Slice<F>& slice, const Rounded& input, float (&sums)[TOKENS]) {
  constexpr uint32_t HIGH_ZERO = 0x4600, LOW_ZERO = 0x2200;  // 1.5 * 2^2 and 1.5 * 2^-7, which is 3 in the last place of the first
  const __half2 high_zero = halves_of(HIGH_ZERO * 0x10001), both_zeros = halves_of((HIGH_ZERO + 3) * 0x10001);
  const unsigned lane = threadIdx.x % LANES;
  int highs[TOKENS] = {}, lows[TOKENS] = {};
#pragma unroll
  for (int h = 0; h < 2; h++) {
    const Bytes codes = slice.run(lane, h).levels;
    uint4 levels[TOKENS];
#pragma unroll
    for (int t = 0; t < TOKENS; t++) levels[t] = input.from(0, t).levels[input.place(2 * lane + h)];
#pragma unroll
    for (int i = 0; i < RUN / 2; i++) {
      const __half2 w = wide_halves(codes, i), high = __hadd2(w, high_zero);
      const __half2 low = __hadd2(w, __hsub2(both_zeros, high));
#pragma unroll
      for (int t = 0; t < TOKENS; t++) {
        const int four = i < 2 ? levels[t].x : i < 4 ? levels[t].y : i < 6 ? levels[t].z : levels[t].w;
        auto add = [&](__half2 part, int sum) { return i % 2 ? __dp2a_hi((int)bits_of(part), four, sum) : __dp2a_lo((int)bits_of(part), four, sum); };
        highs[t] = add(high, highs[t]), lows[t] = add(low, lows[t]);
      }
    }
  }
#pragma unroll
  for (int t = 0; t < TOKENS; t++) {  // the sums of tokens that the job lacks are never stored
    const Group group = input.from(0, t).groups[lane];
    const int dot = 512u * highs[t] + lows[t] - (512 * HIGH_ZERO + LOW_ZERO) * (int)group.sum;
    sums[t] = fmaf(slice.run(lane, 0).scale * (float)dot, group.scale, sums[t]);
  }
}

// Loads the lane's slices of the blocks first + I, all at once, and then adds them in order.
template <class F, int TOKENS, int... I>
DEVICE void add_blocks(WeightRow row, unsigned first, const Rounded& x, int count, float (&sums)[TOKENS]) {
  const Slice<F> slices[] = {Slice<F>(after_blocks<F>(row, (first + I) * (BLOCK / F::VALUES)), threadIdx.x % LANES)...};
  if constexpr (F::WIDE) {
    (add_wide_slice(slices[I], x.from(first + I, 0), sums), ...);
  } else {
    (add_slice(slices[I], x.from(first + I, 0), count, sums), ...);
  }
}

template <class F, int TOKENS>
DEVICE void multiply_row(WeightRow row, unsigned cols, const Rounded& x, int count, float (&sums)[TOKENS]) {
  unsigned block = 0;
  if constexpr (TOKENS == 1 && sizeof(Slice<F>) <= 32) {  // as registers allow
#pragma unroll 1
    for (; block + 4 <= cols / BLOCK; block += 4) add_blocks<F, TOKENS, 0, 1, 2, 3>(row, block, x, count, sums);
  }
#pragma unroll 1
  for (; block + 2 <= cols / BLOCK; block += 2) add_blocks<F, TOKENS, 0, 1>(row, block, x, count, sums);
#pragma unroll 1
  for (; block * BLOCK + threadIdx.x % LANES * SLICE < cols; block++) add_blocks<F, TOKENS, 0>(row, block, x, count, sums);

  // Groups g and g + 4 meet first, then g + 2, then g + 1. With a SPAN of 4, lanes 1 and 2 have traded theirs.
#pragma unroll
  for (float& sum : sums) {
    sum += __shfl_xor_sync(ALL_LANES, sum, 4);
    sum += __shfl_xor_sync(ALL_LANES, sum, F::SPAN == 4 ? 1 : 2);
    sum += __shfl_xor_sync(ALL_LANES, sum, F::SPAN == 4 ? 2 : 1);
  }
}

// A block's rows of its matrix, with addresses from a slot. They are known before its job is, so working them
// out delays nothing.
struct Rows {
  Address data, bias;  // of the first
  Table scales;        // of the whole matrix
  float* out;          // the first one's, for token 0
  int type, first, count, row_bytes, biased, stride;
};

DEVICE Rows rows_of(const VectorProduct& p) {
  const Share share = share_of(p.matrices, blockIdx.x);
  const Matrix& m = p.matrices[share.matrix];
  return {m.row({}, share.first), m.bias_at({}, share.first), m.scales, m.out + share.first,
          m.type, share.first, min(m.share, m.rows - share.first), m.row_bytes, m.biased, m.rows};
}

// What a block needs once its input is ready. It waits in shared memory, to leave the registers free.
template <int TOKENS>
struct Task {
  Rows rows;
  Address slot, weights, bias;  // the last two of its first row; the bias is optional
  float* out[TOKENS];
  int from[TOKENS];
  int count;

  DEVICE WeightRow row(int r) const { return {weights + (size_t)r * rows.row_bytes, slot + rows.scales.line(rows.first + r)}; }
};

// Starts a block's first weights on their way, and returns where to read them all. Dense ones never change, so
// if there is room they come all the way to shared memory while the kernels ahead still run.
DEVICE Address fetch_weights(const VectorProduct& p, const Rows& rows, Address slot) {
  const Address first = slot + rows.data;
  if (!p.staged) {
#pragma unroll 1
    for (int at = 64 * threadIdx.x; at < min(rows.count, p.ahead) * rows.row_bytes; at += 64 * ROW_THREADS) prefetch(first + at);
    return first;
  }
  char* room = dynamic_shared<char>() + p.staged;
  const int skew = first % 16;
#pragma unroll 1
  for (int at = 16 * threadIdx.x; at < skew + rows.count * rows.row_bytes; at += 16 * ROW_THREADS) copy_async(room + at, (const void*)(first - skew + at));
  commit_copies();
  return (Address)room + skew;
}

template <int TOKENS>
DEVICE void set_task(const VectorProduct& p, const Job& job, Task<TOKENS>& task) {
  const Rows& rows = task.rows;
  const int t = threadIdx.x;
  const Address weights = fetch_weights(p, rows, job.slot), bias = rows.biased ? job.slot + rows.bias : 0;
  prefetch_vectors(p.input, bias, rows.count);
  if (t < job.count) {
    task.from[t] = p.work.from.row(job, t);
    task.out[t] = rows.out + (size_t)p.work.to.row(job, t) * rows.stride;
  }
  if (t == 0) task.slot = job.slot, task.weights = weights, task.bias = bias, task.count = job.count;
#ifdef ALL_FORMATS
  const Address end = rows.scales.line(rows.first + rows.count - 1) + rows.scales.line_bytes;
#pragma unroll 1
  for (Address at = rows.scales.line(rows.first) + 64 * t; at < end; at += 64 * ROW_THREADS) prefetch(job.slot + at);
  with_format(rows.type, [](auto named) {
    using F = typename decltype(named)::Format;
    if constexpr (F::QUANTISED) stage_codebook<typename F::Codebook>();
  });
#endif
}

template <int TOKENS>
DEVICE void vector_product(const VectorProduct& p) {
  __shared__ Task<TOKENS> task;
  if (threadIdx.x == WARP) task.rows = rows_of(p);  // while the first warp finds the job
  const Job job = begin_product(p);
  if (job.count == 0) return;
  set_task(p, job, task);
  const unsigned runs = (p.input.width + 127) / 128 * 8;
  const Rounded x{dynamic_shared<uint4>(), dynamic_shared<Group>() + TOKENS * runs, runs};
  if constexpr (TOKENS == 1) {
    compute_row(p.input, p.work.from.row(job, 0), blockIdx.x == gridDim.x - 1, [&](int c, Quad q) { x.store(0, c, q); });
  } else {
    __syncthreads();
    compute_rows(p.input, task.from, task.count, [&](int t, int c, Quad q) { x.store(t, c, q); });
  }
  await_copies<0>();
  __syncthreads();

  with_format(task.rows.type, [&](auto named) {
    using F = typename decltype(named)::Format;
    if constexpr (F::QUANTISED) {
#pragma unroll 1
      for (int r = threadIdx.x / LANES; (r & -(WARP / LANES)) < task.rows.count; r += ROW_THREADS / LANES) {
        float sums[TOKENS] = {};
        multiply_row<F>(task.row(min(r, task.rows.count - 1)), p.input.width, x, task.count, sums);
        if (threadIdx.x % LANES || r >= task.rows.count) continue;
#pragma unroll
        for (int t = 0; t < TOKENS; t++)
          if (t < task.count) task.out[t][r] = task.bias ? sums[t] + read<float>(task.bias + 4 * r) : sums[t];
      }
    }
  });
}

KERNEL __launch_bounds__(ROW_THREADS, 2) vector_bytes(const __grid_constant__ VectorProduct p) { vector_product<1>(p); }
KERNEL __launch_bounds__(ROW_THREADS, 2) vector_bytes_4(const __grid_constant__ VectorProduct p) { vector_product<4>(p); }
