// Attention for a single token, in one launch: the norm and rotation of its queries and key, the
// append to the cache, the softmax and the merging of its splits.
//
// A block takes up to 16 heads of one key head, and one split of the positions. Each of its warps
// streams tiles of its own, with no barrier between them, and the block then merges its warps.
#pragma once

#include "attention.cuh"
#include "rope.cuh"

struct TokenParams {
  Attention attention;
  Rotation inputs[3];  // of the queries, the key and the value
  unsigned* counters;
  int span;  // positions in a split: a multiple of TOKEN_TILE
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

// What a block of attend_token works on.
struct TokenShare {
  int kv_head, first_head, rows;
  int begin, end;  // positions

  DEVICE TokenShare(const TokenParams& t) {
    const Attention& p = t.attention;
    int group = p.heads / p.kv_heads;
    kv_head = blockIdx.x;
    first_head = kv_head * group + blockIdx.z * TOKEN_ROWS;
    rows = min(TOKEN_ROWS, group - (int)blockIdx.z * TOKEN_ROWS);
    begin = max(0, p.past + 1 - p.window) + blockIdx.y * t.span;
    end = min(begin + t.span, p.past + 1);
  }
};

// While the kernels ahead still run, a block starts what it will read first on its way to L2.
DEVICE void prefetch_constants(const TokenParams& t) {
  const Rotation& r = t.inputs[threadIdx.x / WARP % 2];
  const int i = threadIdx.x % WARP * 8;
  if (r.norm_weight && i < t.attention.dim) prefetch(r.norm_weight + i);
  if (i < r.dims / 2) prefetch(r.frequencies + i);
}

DEVICE void prefetch_tile(const Attention& p, int kv_head, int first) {
  const int lane = threadIdx.x % WARP, position = first + lane % TOKEN_TILE;
  const __half* row = (lane < TOKEN_TILE ? p.keys : p.values) + ((size_t)position * p.kv_heads + kv_head) * p.dim;
#pragma unroll
  for (int d = 0; d < D; d += 64) {
    if (position < p.past && d < p.dim) prefetch(row + d);
  }
}

// Every block makes its own queries, a warp each, and the last split also the key and the value.
// One block writes each to global memory.
DEVICE void prepare_token(const TokenParams& t, const TokenShare& share, TokenShared& s) {
  const Attention& p = t.attention;
  const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
  const int jobs = share.rows + (share.end > p.past ? 2 : 0);
#pragma unroll 1
  for (int job = warp; job < jobs; job += blockDim.x / WARP) {
    const int input = max(0, job - share.rows + 1);
    const bool query = input == 0, publish = (query ? blockIdx.y : blockIdx.z) == 0;
    const int at = (query ? share.first_head + job : share.kv_head) * p.dim;
    float* head = s.warps[warp].head;
    rotate_head<D>(t.inputs[input], at, p.dim, 0, publish, head);

    Row& row = query ? s.queries[job] : s.fresh[input - 1];
    __half* cache = (input == 1 ? p.keys : p.values) + (size_t)p.past * p.kv_heads * p.dim + at;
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
    if (p.splits == 1) {
      slice.output(p, 0, share.first_head + row);
    } else {
      slice.save(partial_of(p, blockIdx.y, 0, share.first_head + row));
    }
  }
  if (p.splits == 1 || !last_block(&t.counters[blockIdx.z * gridDim.x + blockIdx.x], p.splits)) return;
#pragma unroll 1
  for (int i = threadIdx.x; i < share.rows * SLICES; i += blockDim.x) {
    merge_splits(p, 0, share.first_head + i / SLICES, i % SLICES * 4);
  }
}

// The grid is key heads × splits × sixteens of the heads in a group.
KERNEL __launch_bounds__(TOKEN_WARPS* WARP) attend_token(const __grid_constant__ TokenParams t) {
  TokenShared& s = *dynamic_shared<TokenShared>();
  const Attention& p = t.attention;
  const TokenShare share(t);
  const int warp = threadIdx.x / WARP, step = blockDim.x / WARP * TOKEN_TILE;
  const int start = share.begin + warp * TOKEN_TILE, cached = min(share.end, p.past);
  TokenShared::Warp& own = s.warps[warp];

  start_next_kernel();
  if (warp < 2) prefetch_constants(t);
#pragma unroll 1
  for (int first = start; first < min(cached, start + PREFETCHED_TILES * step); first += step) prefetch_tile(p, share.kv_head, first);
  await_inputs();
  if (start < share.end) {
    fetch_tile<TOKEN_TILE, WARP>(own.keys, p, p.keys, share.kv_head, start, cached);
    fetch_tile<TOKEN_TILE, WARP>(own.values, p, p.values, share.kv_head, start, cached);
  }
  prepare_token(t, share, s);
  __syncthreads();

  Softmax<1, TOKEN_TILE> softmax;
#pragma unroll 1
  for (int first = start; first < share.end; first += step) {
    const bool more = first + step < share.end;
    await_tile(own.keys, s.fresh[0], p.past - first);
    softmax.score(s.queries, own.keys);
    __syncwarp();
    more ? fetch_tile<TOKEN_TILE, WARP>(own.keys, p, p.keys, share.kv_head, first + step, cached) : commit_copies();
    softmax.mask(0, p.past - first, p.window);
    softmax.mask(1, p.past - first, p.window);
    softmax.weigh();
    await_tile(own.values, s.fresh[1], p.past - first);
    softmax.accumulate(own.values);
    __syncwarp();
    if (more) fetch_tile<TOKEN_TILE, WARP>(own.values, p, p.values, share.kv_head, first + step, cached);
  }
  softmax.finish();
#pragma unroll
  for (int r = 0; r < 2; r++) {
    if (start < share.end && softmax.row(r) < share.rows) softmax.save(r, &own.partials[softmax.row(r)]);
  }
  __syncthreads();
  merge_token(t, share, s, (min(share.end - share.begin, step) + TOKEN_TILE - 1) / TOKEN_TILE);
}
