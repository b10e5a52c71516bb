// Attention for tokens that are being decoded, in one launch: the norm and rotation of their queries
// and keys, the append to the cache, the softmax and the merging of its splits.
//
// A block takes up to 16 heads of one key head of one token, and one split of the positions. Each of
// its warps streams tiles of its own, with no barrier between them, and the block then merges them.
#pragma once

#include "attention.cuh"
#include "rope.cuh"

struct TokenParams {
  Attention attention;
  Rotation inputs[3];  // of the queries, the key and the value
  unsigned* counters;
  Partial* partials;  // (splits, spans, heads)
  int spans;
  int most_splits;  // however long a token's past is
};

// Ten warps prepare a group of eight queries, the key and the value all at once.
constexpr int TOKEN_ROWS = 16, TOKEN_TILE = 16, TOKEN_WARPS = D > 128 ? 8 : 10;
constexpr int PREFETCHED_TILES = 2;  // of each warp

struct TokenShared {
  Row queries[TOKEN_ROWS];
  Row fresh[2];  // the token's own key and value, which no block waits to see in the cache
  union Warp {
    struct {
      Row keys[TOKEN_TILE], values[TOKEN_TILE];
      float head[D];
    };
    Partial partials[TOKEN_ROWS];
  } warps[TOKEN_WARPS];  // only those that the block has are allocated
};

// Merging splits costs about as much as this many more tiles for each warp.
constexpr int UNSPLIT_PASSES = 2;

// What a block of attend_token works on. The splits depend on the token's own position alone.
struct TokenShare {
  Span span;
  int index;  // of the span
  int kv_head, first_head, rows;
  int splits, begin, end;  // and this one's positions

  DEVICE TokenShare(const TokenParams& t) {
    const Attention& p = t.attention;
    const int group = p.heads / p.kv_heads, skipped = blockIdx.x / p.kv_heads * TOKEN_ROWS;
    index = blockIdx.y, span = p.spans[index];
    kv_head = blockIdx.x % p.kv_heads, first_head = kv_head * group + skipped, rows = min(TOKEN_ROWS, group - skipped);

    const int oldest = max(0, span.past + 1 - p.window) / TOKEN_TILE, tiles = span.past / TOKEN_TILE + 1 - oldest;
    const int warps = blockDim.x / WARP, passes = (tiles + warps - 1) / warps;
    const int parts = passes > UNSPLIT_PASSES ? min(passes, t.most_splits) : 1, each = (tiles + parts - 1) / parts;
    splits = (tiles + each - 1) / each;
    begin = (oldest + blockIdx.z * each) * TOKEN_TILE, end = min(begin + each * TOKEN_TILE, span.past + 1);
  }

  DEVICE Partial* partial(const TokenParams& t, int split, int row) const {
    return t.partials + ((size_t)split * t.spans + index) * t.attention.heads + first_head + row;
  }
};

// While the kernels ahead still run, a block starts what it will read first on its way to L2.
DEVICE void prefetch_constants(const TokenParams& t) {
  const Rotation& r = t.inputs[threadIdx.x / WARP % 2];
  const int i = threadIdx.x % WARP * 8;
  if (r.norm_weight && i < t.attention.dim) prefetch(r.norm_weight + i);
  if (i < r.dims / 2) prefetch(r.frequencies + i);
}

DEVICE void prefetch_tile(const Attention& p, const TokenShare& share, int first) {
  const int lane = threadIdx.x % WARP, position = first + lane % TOKEN_TILE;
  const __half* row = cached(p, share.span, lane < TOKEN_TILE ? KEYS_OF_PAGE : VALUES_OF_PAGE, share.kv_head, position);
#pragma unroll
  for (int d = 0; d < D; d += 64) {
    if (position < share.span.past && d < p.dim) prefetch(row + d);
  }
}

// Every block makes its own queries, a warp each, and the last split also the key and the value.
// One block writes each to global memory.
DEVICE void prepare_token(const TokenParams& t, const TokenShare& share, TokenShared& s) {
  const Attention& p = t.attention;
  const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
  const int past = share.span.past, jobs = share.rows + (share.end > past ? 2 : 0);
#pragma unroll 1
  for (int job = warp; job < jobs; job += blockDim.x / WARP) {
    const int input = max(0, job - share.rows + 1);
    const bool query = input == 0, publish = query ? blockIdx.z == 0 : blockIdx.x < p.kv_heads;
    const size_t token = share.span.first;
    const size_t at = (query ? token * p.heads + share.first_head + job : token * p.kv_heads + share.kv_head) * p.dim;
    const Rotation& rotation = t.inputs[input];
    __half* cache = cached(p, share.span, input == 1 ? KEYS_OF_PAGE : VALUES_OF_PAGE, share.kv_head, past);
    float* head = s.warps[warp].head;
    rotate_head<D>(rotation, at, p.dim, rotation.frequencies ? rotation.positions[token] : 0, publish, head);

    Row& row = query ? s.queries[job] : s.fresh[input - 1];
    const float factor = query ? p.scale * LOG2_E : 1.0f;
#pragma unroll
    for (int i = 0; i < D; i += WARP) {
      __half h = __float2half_rn(head[i + lane] * factor);
      row.at[i + lane] = h;
      if (!query && publish && i + lane < p.dim) cache[i + lane] = h;
    }
    __syncwarp();
  }
  for (int i = share.rows * CHUNKS + threadIdx.x; i < TOKEN_ROWS * CHUNKS; i += blockDim.x) {
    *reinterpret_cast<uint4*>(&s.queries[i / CHUNKS].at[i % CHUNKS * 8]) = {0, 0, 0, 0};
  }
}

// Waits for the older of a warp's two tiles, and puts the token's own row in it if it belongs there.
DEVICE void await_tile(Row* tile, const Row& fresh, int own) {
  const int lane = threadIdx.x % WARP;
  await_copies<1>();
  __syncwarp();
  if (own >= TOKEN_TILE) return;
  if (lane < CHUNKS) *reinterpret_cast<uint4*>(&tile[own].at[8 * lane]) = *reinterpret_cast<const uint4*>(&fresh.at[8 * lane]);
  __syncwarp();
}

// Merges the block's warps, and if it is the last of its splits to finish, those too.
DEVICE void merge_token(const TokenParams& t, const TokenShare& share, const TokenShared& s, int busy_warps) {
  const Attention& p = t.attention;
#pragma unroll 1
  for (int i = threadIdx.x; i < share.rows * SLICES; i += blockDim.x) {
    const int row = i / SLICES;
    Slice slice{i % SLICES * 4};
    slice.merge<5>(busy_warps, [&](int warp) -> const Partial& { return s.warps[warp].partials[row]; });
    if (share.splits == 1) {
      slice.output(p, share.span.first, share.first_head + row);
    } else {
      slice.save(share.partial(t, blockIdx.z, row));
    }
  }
  if (share.splits == 1 || !last_block(&t.counters[blockIdx.y * gridDim.x + blockIdx.x], share.splits)) return;
#pragma unroll 1
  for (int i = threadIdx.x; i < share.rows * SLICES; i += blockDim.x) {
    Slice slice{i % SLICES * 4};
    slice.merge<14>(share.splits, [&](int split) -> const Partial& { return *share.partial(t, split, i / SLICES); });
    slice.output(p, share.span.first, share.first_head + i / SLICES);
  }
}

// The grid is (sixteens of the heads in a group × key heads) × spans × the most splits of any.
KERNEL __launch_bounds__(TOKEN_WARPS* WARP) attend_token(const __grid_constant__ TokenParams t) {
  start_next_kernel();
  TokenShared& s = *dynamic_shared<TokenShared>();
  const Attention& p = t.attention;
  const TokenShare share(t);
  if (blockIdx.z >= share.splits) return;
  const int warp = threadIdx.x / WARP, step = blockDim.x / WARP * TOKEN_TILE;
  const int past = share.span.past, start = share.begin + warp * TOKEN_TILE, stored = min(share.end, past);
  TokenShared::Warp& own = s.warps[warp];
  auto fetch = [&](Row* tile, Half half, int first) {
    fetch_tile<TOKEN_TILE, WARP>(tile, p, cached(p, share.span, half, share.kv_head, first), stored - first);
  };

  if (warp < 2) prefetch_constants(t);
#pragma unroll 1
  for (int first = start; first < min(stored, start + PREFETCHED_TILES * step); first += step) prefetch_tile(p, share, first);
  await_inputs();
  if (start < share.end) {
    fetch(own.keys, KEYS_OF_PAGE, start);
    fetch(own.values, VALUES_OF_PAGE, start);
  }
  prepare_token(t, share, s);
  __syncthreads();

  Softmax<1, TOKEN_TILE> softmax;
#pragma unroll 1
  for (int first = start; first < share.end; first += step) {
    const bool more = first + step < share.end;
    await_tile(own.keys, s.fresh[0], past - first);
    softmax.score(s.queries, own.keys);
    __syncwarp();
    more ? fetch(own.keys, KEYS_OF_PAGE, first + step) : commit_copies();
    softmax.mask(0, past - first, p.window);
    softmax.mask(1, past - first, p.window);
    softmax.weigh();
    await_tile(own.values, s.fresh[1], past - first);
    softmax.accumulate(own.values);
    __syncwarp();
    if (more) fetch(own.values, VALUES_OF_PAGE, first + step);
  }
  softmax.finish();
#pragma unroll
  for (int r = 0; r < 2; r++) {
    if (start < share.end && softmax.row(r) < share.rows) softmax.save(r, &own.partials[softmax.row(r)]);
  }
  __syncthreads();
  merge_token(t, share, s, (min(share.end - share.begin, step) + TOKEN_TILE - 1) / TOKEN_TILE);
}
