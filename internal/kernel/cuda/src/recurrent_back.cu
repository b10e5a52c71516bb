// DeltaRuleBack, in four launches.
//
// With k and q normalised, a head's state S and its gradient G follow two recurrences that do not need each other:
//
//   forward    S ← fade·S,    miss = v − Sᵀk,        S ← S + β·k·missᵀ
//   backward   G ← G + q·gᵀ,  v_grad = β·Gᵀk,        G ← fade·(G − k·v_gradᵀ)
//
// Only they are serial. They leave each token's miss and v_grad, and S and G wherever two chunks of SIDE tokens
// meet. From those, the other gradients of each chunk are products of matrices.
#include "square.cuh"

struct Gates {
  float fade, beta;
};

struct DeltaBack {
  const Span* spans;
  float *qkv, *decay, *beta, *rate, *decay_bias, *grad;
  float *qkv_grad, *decay_grad, *beta_grad;
  float* units;                 // (tokens, 2 · key_heads, key_dim): q and k, normalised
  Gates* gates;                 // (tokens, value_heads)
  float* misses;                // (tokens, value_heads, value_dim)
  float *states, *state_grads;  // (tokens / SIDE + 1, value_heads, value_dim, key_dim)
  int tokens, key_heads, value_heads, key_dim, value_dim, tiled;

  DEVICE int group() const { return value_heads / key_heads; }
  DEVICE int key_head(int head) const { return tiled ? head % key_heads : head / group(); }
  DEVICE int value_head(int key_head, int i) const { return tiled ? key_head + i * key_heads : key_head * group() + i; }

  // Some columns of an array shaped as qkv.
  DEVICE View columns(float* array, int first, int rows, int column, int width) const {
    const int channels = 2 * key_heads * key_dim + value_heads * value_dim;
    return {array + (size_t)first * channels + column, rows, width, channels, 1};
  }

  // The states of a head before a token, of which each column is a row here. Those tokens lie SIDE or more apart.
  DEVICE View state(float* array, int token, int head) const {
    return head_view(array, (token / SIDE * value_heads + head) * value_dim, value_dim, 1, 0, key_dim);
  }
};

// One value head's arrays, for some tokens.
struct Head {
  const DeltaBack& p;
  int head, first, rows;

  DEVICE View unit(int index) const { return head_view(p.units, first, rows, 2 * p.key_heads, index, p.key_dim); }
  DEVICE View q() const { return unit(p.key_head(head)); }
  DEVICE View k() const { return unit(p.key_heads + p.key_head(head)); }
  DEVICE View q_grad() const { return p.columns(p.qkv_grad, first, rows, p.key_head(head) * p.key_dim, p.key_dim); }
  DEVICE View k_grad() const { return p.columns(p.qkv_grad, first, rows, (p.key_heads + p.key_head(head)) * p.key_dim, p.key_dim); }
  DEVICE View values(float* array) const { return p.columns(array, first, rows, 2 * p.key_heads * p.key_dim + head * p.value_dim, p.value_dim); }
  DEVICE View v_grad() const { return values(p.qkv_grad); }
  DEVICE View grad() const { return head_view(p.grad, first, rows, p.value_heads, head, p.value_dim); }
  DEVICE View misses() const { return head_view(p.misses, first, rows, p.value_heads, head, p.value_dim); }
  DEVICE size_t gate(int t) const { return (size_t)(first + t) * p.value_heads + head; }
  DEVICE Gates gates(int t) const { return t < rows ? p.gates[gate(t)] : Gates{1, 0}; }  // past the end, nothing changes
};

// The query or key that a warp has, in the kernels with a warp for each.
struct Vector {
  size_t number;
  int token, index;
  float *x, *grad, squares = 0, scale;

  DEVICE Vector(const DeltaBack& p) : number(((size_t)blockIdx.x * blockDim.x + threadIdx.x) / WARP) {
    token = number / (2 * p.key_heads), index = number % (2 * p.key_heads);
    x = p.columns(p.qkv, token, 1, index * p.key_dim, p.key_dim).at, grad = p.qkv_grad + (x - p.qkv);
    for (int i = threadIdx.x % WARP; i < p.key_dim && token < p.tokens; i += WARP) squares = fmaf(x[i], x[i], squares);
    squares = warp_sum(squares) + 1e-6f;
    scale = 1 / sqrtf(index < p.key_heads ? squares * p.key_dim : squares);
  }
};

KERNEL normalise(const DeltaBack p) {
  begin_kernel();
  const Vector v(p);
  if (v.token >= p.tokens) return;
  const int lane = threadIdx.x % WARP;
  for (int i = lane; i < p.key_dim; i += WARP) p.units[v.number * p.key_dim + i] = v.x[i] * v.scale;
  for (int head = lane; head < p.value_heads && v.index == 0; head += WARP) {
    const size_t gate = (size_t)v.token * p.value_heads + head;
    const float x = p.decay[gate] + p.decay_bias[head];
    p.gates[gate] = {expf(p.rate[head] * (fmaxf(x, 0) + log1pf(expf(-fabsf(x))))), sigmoid(p.beta[gate])};
  }
}

// The columns of a state evolve apart, so a block takes COLUMNS of them through a span, in registers. A team of
// TEAM lanes holds two columns, and its lane l rows 4·l to 4·l + 3 of every 4·TEAM. Keys are padded to K values.
constexpr int TEAM = 8, COLUMNS = 32, SCAN_THREADS = COLUMNS / 2 * TEAM;

// As many tokens as a block reads at a time.
template <int K>
struct Stage {
  static constexpr int TOKENS = 4096 / K;
  float4 q[TOKENS][K / 4], k[TOKENS][K / 4];
  float x[TOKENS][COLUMNS];  // v, or backward g
  Gates gates[TOKENS];

  DEVICE void read(const Head& h, bool backward) {
    const View queries = h.q(), keys = h.k(), values = (backward ? h.grad() : h.values(h.p.qkv)).from(0, blockIdx.y / 2 * COLUMNS);
    for (int i = threadIdx.x; i < TOKENS * K / 4; i += SCAN_THREADS) {
      const int t = i / (K / 4), d = i % (K / 4);
      const bool present = keys.has(t, 4 * d);
      copy_async(&k[t][d], present ? &keys(t, 4 * d) : keys.at, present);
      if (backward) copy_async(&q[t][d], present ? &queries(t, 4 * d) : queries.at, present);
    }
    commit_copies();
    const Gates own = h.gates(threadIdx.x % TOKENS);
#pragma unroll
    for (int i = 0; i < TOKENS; i += SCAN_THREADS / COLUMNS) {
      const int t = i + threadIdx.x / COLUMNS;
      x[t][threadIdx.x % COLUMNS] = values.or_zero(t, threadIdx.x % COLUMNS);
    }
    if (threadIdx.x < TOKENS) gates[threadIdx.x] = own;
    await_copies<0>();
  }
};

template <int K>
struct Columns {
  static constexpr int N = K / TEAM;
  float at[2][N] = {};

  DEVICE static void unpack(float (&to)[N], const float4* from) {
#pragma unroll
    for (int i = 0; i < N; i += 4) {
      const float4 x = from[i / 4 * TEAM + threadIdx.x % TEAM];
      to[i] = x.x, to[i + 1] = x.y, to[i + 2] = x.z, to[i + 3] = x.w;
    }
  }

  DEVICE float dot(int c, const float (&k)[N]) const {
    float sums[2] = {};
#pragma unroll
    for (int i = 0; i < N; i++) sums[i % 2] = fmaf(at[c][i], k[i], sums[i % 2]);
    return warp_sum<TEAM>(sums[0] + sums[1]);
  }

  DEVICE void add(int c, const float (&x)[N], float factor) {
#pragma unroll
    for (int i = 0; i < N; i++) at[c][i] = fmaf(x[i], factor, at[c][i]);
  }

  DEVICE void scale(float factor) {
#pragma unroll
    for (int i = 0; i < 2 * N; i++) at[i / N][i % N] *= factor;
  }

  // Takes a step of either recurrence, and returns the miss or the v_grad of each column.
  template <bool BACKWARD>
  DEVICE float2 advance(const Stage<K>& stage, int t) {
    const Gates gates = stage.gates[t];
    const float* x = &stage.x[t][threadIdx.x / TEAM * 2];
    float k[N], q[N];
    unpack(k, stage.k[t]);
    if (BACKWARD) {
      unpack(q, stage.q[t]);
      add(0, q, x[0]), add(1, q, x[1]);
      const float2 v_grad{gates.beta * dot(0, k), gates.beta * dot(1, k)};
      add(0, k, -v_grad.x), add(1, k, -v_grad.y);
      scale(gates.fade);
      return v_grad;
    }
    const float2 miss{fmaf(-gates.fade, dot(0, k), x[0]), fmaf(-gates.fade, dot(1, k), x[1])};
    scale(gates.fade);
    add(0, k, gates.beta * miss.x), add(1, k, gates.beta * miss.y);
    return miss;
  }

  DEVICE void save(View to) const {
#pragma unroll
    for (int n = 0; n < 2 * N; n += 4) {
      const int c = n / N, i = n % N, row = i * TEAM + threadIdx.x % TEAM * 4;
      if (to.has(c, row)) *reinterpret_cast<float4*>(&to(c, row)) = {at[c][i], at[c][i + 1], at[c][i + 2], at[c][i + 3]};
    }
  }
};

template <int K, bool BACKWARD>
DEVICE void scan(const DeltaBack& p, Stage<K>& stage) {
  constexpr int TOKENS = Stage<K>::TOKENS;
  const Span span = p.spans[blockIdx.z];
  const int head = blockIdx.x, lane = threadIdx.x % TEAM, column = blockIdx.y / 2 * COLUMNS + threadIdx.x / TEAM * 2;
  const int stages = (span.rows + TOKENS - 1) / TOKENS;
  Columns<K> state;
#pragma unroll 1
  for (int i = 0; i < stages; i++) {
    const int first = (BACKWARD ? stages - 1 - i : i) * TOKENS, reached = BACKWARD ? first + TOKENS : first;
    if (i > 0 && reached % SIDE == 0) state.save(p.state(BACKWARD ? p.state_grads : p.states, span.first + reached, head).from(column, 0));
    const Head h{p, head, span.first + first, min(TOKENS, span.rows - first)};
    const View out = BACKWARD ? h.v_grad() : h.misses();
    stage.read(h, BACKWARD);
    __syncthreads();
#pragma unroll 2
    for (int n = 0; n < h.rows; n++) {
      const int t = BACKWARD ? h.rows - 1 - n : n;
      const float2 result = state.template advance<BACKWARD>(stage, t);
      if (lane < 2 && column < p.value_dim) out(t, column + lane) = lane == 0 ? result.x : result.y;
    }
    __syncthreads();
  }
}

// The grid is value heads × (blocks of columns × the two directions) × spans.
template <int K>
DEVICE void scan_either_way(const DeltaBack& p) {
  __shared__ Stage<K> stage;
  begin_kernel();
  blockIdx.y % 2 ? scan<K, true>(p, stage) : scan<K, false>(p, stage);
}

KERNEL __launch_bounds__(SCAN_THREADS) scan_128(const __grid_constant__ DeltaBack p) { scan_either_way<128>(p); }
KERNEL __launch_bounds__(SCAN_THREADS) scan_256(const __grid_constant__ DeltaBack p) { scan_either_way<256>(p); }

// In a chunk, what token s writes to the state is read by the query of each token t from s on, and by the key of
// each later one. The state before the chunk is one more writer, and the state after it one more reader.
struct Chunk {
  // At [t][s], the gradient of q(t)·k(s), and of k(t)·k(s).
  SharedSquare by_query, by_key;
  Gates gates[SIDE];
  // How much of the state before the chunk reaches a token, and of the token's miss the state after it.
  float entering[SIDE], leaving[SIDE];
  // For each token, its reading of the state before and its writing to the state after, times their gradients.
  float read[SIDE], written[SIDE];
  float passed[THREADS / WARP];  // and in shares, the same for all that goes from the one state to the other

  DEVICE void weigh_pairs(const Head& h) {
    const int s = threadIdx.x;
    if (s < SIDE) gates[s] = h.gates(s), read[s] = written[s] = 0;
    __syncthreads();
    if (s < SIDE) {
      float kept = 1, left = 0;
      for (int t = 0; t < SIDE; t++) {
        kept *= t <= s ? gates[t].fade : 1;
        by_query.at[t][s] = left = t == s ? gates[s].beta : left * gates[t].fade;
      }
      entering[s] = kept, leaving[s] = left;
    }
    __syncthreads();
    const Square queries = product(h.grad(), h.misses().transposed()), keys = product(h.v_grad(), h.misses().transposed());
    Square::each([&](int i, int j) {
      const int t = Square::row(i), s = Square::col(j);
      by_key.at[t][s] = s < t ? -by_query.at[t][s] * keys.at[i][j] : 0;
      by_query.at[t][s] *= queries.at[i][j];
    });
    __syncthreads();
  }

  // Returns a·state with each row times sign · factors[row], and adds the dot products of its rows and x's to dots.
  DEVICE static Square through_state(View a, View state, const float* factors, float sign, View x, float* dots) {
    Square s = product(a, state);
    float sums[4] = {};
    s.each([&](int i, int j) {
      s.at[i][j] *= sign * factors[s.row(i)];
      sums[i] = fmaf(s.at[i][j], x.or_zero(s.row(i), s.col(j)), sums[i]);
    });
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const float sum = warp_sum<SPREAD>(sums[i]);
      if (s.col(0) == 0) dots[s.row(i)] += sum;
    }
    return s;
  }

  // Sets the gradients of the normalised queries and keys, or adds to them.
  DEVICE void vector_gradients(const Head& h, View before, View after, bool add) {
#pragma unroll 1
    for (int col = 0; col < h.p.key_dim; col += SIDE) {
      const View q = h.q().from(0, col), k = h.k().from(0, col);
      Square sums = through_state(h.grad(), before.from(0, col), entering, 1, q, read);
      sums.add_product(by_query.view(), k);
      sums.store(h.q_grad().from(0, col), add);

      sums = through_state(h.v_grad(), before.from(0, col), entering, -1, k, read);
      const Square onward = through_state(h.misses(), after.from(0, col), leaving, 1, k, written);
      sums.each([&](int i, int j) { sums.at[i][j] += onward.at[i][j]; });
      sums.add_product(by_key.view(), k);
      sums.add_product(by_key.view().transposed(), k);
      sums.add_product(by_query.view().transposed(), q);
      sums.store(h.k_grad().from(0, col), add);
    }
  }

  // A token's fade scales all that is written before it and read from it on. Adding up just those terms, and not
  // taking a difference of running sums, keeps the small gradient of a head that forgets quickly.
  DEVICE void decay_gradients(const Head& h, View before, View after) {
    const DeltaBack& p = h.p;
    const Square queries = product(h.q(), h.k().transposed()), keys = product(h.k(), h.k().transposed());
    auto& terms = by_query.at;
    Square::each([&](int i, int j) {
      const int t = Square::row(i), s = Square::col(j);
      terms[t][s] = fmaf(terms[t][s], queries.at[i][j], by_key.at[t][s] * keys.at[i][j]);
    });
    float sum = 0;
#pragma unroll 8
    for (int i = threadIdx.x; i < min(before.rows, after.rows) * p.key_dim; i += THREADS) sum = fmaf(before.at[i], after.at[i], sum);
    sum = warp_sum(sum);
    if (threadIdx.x % WARP == 0) passed[threadIdx.x / WARP] = sum * entering[SIDE - 1];
    __syncthreads();

    const int t = threadIdx.x;
    if (t < SIDE) {
      float earlier = read[t];
      for (int s = 0; s <= t; s++) {
        const float term = terms[t][s];
        terms[t][s] = earlier, earlier += term;
      }
    }
    __syncthreads();
    if (t < h.rows) {
      sum = 0;
      for (const float share : passed) sum += share;
      for (int other = 0; other < h.rows; other++) sum += other < t ? written[other] : terms[other][t];
      p.decay_grad[h.gate(t)] = sum * p.rate[h.head] * sigmoid(p.decay[h.gate(t)] + p.decay_bias[h.head]);
    }
    __syncthreads();
  }
};

DEVICE void beta_gradients(const Head& h) {
  for (int t = threadIdx.x / WARP; t < h.rows; t += THREADS / WARP) {
    float sum = 0;
    for (int i = threadIdx.x % WARP; i < h.p.value_dim; i += WARP) sum = fmaf(h.v_grad()(t, i), h.misses()(t, i), sum);
    sum = warp_sum(sum);
    if (threadIdx.x % WARP == 0) h.p.beta_grad[h.gate(t)] = sum * sigmoid(-h.p.beta[h.gate(t)]);
  }
}

// The grid is chunks × key heads × spans. A block takes all the value heads that add to its gradients.
KERNEL __launch_bounds__(THREADS, 2) chunk_gradients(const __grid_constant__ DeltaBack p) {
  __shared__ Chunk chunk;
  begin_kernel();
  const Span span = p.spans[blockIdx.z];
  const int first = blockIdx.x * SIDE;
#pragma unroll 1
  for (int i = 0; i < p.group() && first < span.rows; i++) {
    const Head h{p, p.value_head(blockIdx.y, i), span.first + first, min(SIDE, span.rows - first)};
    View before = p.state(p.states, h.first, h.head), after = p.state(p.state_grads, h.first + SIDE, h.head);
    if (first == 0) before.rows = 0;
    if (first + SIDE >= span.rows) after.rows = 0;
    chunk.weigh_pairs(h);
    chunk.vector_gradients(h, before, after, i > 0);
    chunk.decay_gradients(h, before, after);
    beta_gradients(h);
  }
}

// Turns the gradient of each normalised query and key into that of its input.
KERNEL normalise_back(const DeltaBack p) {
  begin_kernel();
  const Vector v(p);
  if (v.token >= p.tokens) return;
  float along = 0;
  for (int i = threadIdx.x % WARP; i < p.key_dim; i += WARP) along = fmaf(v.x[i], v.grad[i], along);
  along = warp_sum(along) / v.squares;
  for (int i = threadIdx.x % WARP; i < p.key_dim; i += WARP) v.grad[i] = v.scale * fmaf(-along, v.x[i], v.grad[i]);
}
