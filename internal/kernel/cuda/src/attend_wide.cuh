// Attention that is wide, latent, sparse or capped: append_wide, attend_wide and, when decoding, merge_wide.
// The including file says which, with LATENT and SPARSE, and how many STRIPS make up a value.
//
// A block takes 16 rows through the tiles of 16 positions. Each of its warps has a strip of D columns:
// it streams only that strip of the cache, and keeps only that strip of the sums. The warps add up their
// shares of the logits, always in the same order, and so all keep the same softmax.
//
// If SPARSE, the rows of a block are all of one token, and positions count only those that it sees.
#pragma once

constexpr int D = 128;

#include "attention.cuh"

constexpr int WIDE_ROWS = 16, WIDE_TILE = 16;
constexpr int SPLIT_TILES = 4;  // fewer are not worth a block

struct WideParams {
  Attention attention;
  const float *q, *qv, *k, *v;
  Partial* partials;  // (splits, spans, heads, STRIPS); null for prompts, which are not split
  const int* selected;
  int value_dim;
  int spans, most_splits;
  int group_size, best;
  float cap;
};

using WideSoftmax = Softmax<1, WIDE_TILE>;

struct WideShared {
  struct Strip {
    Row queries[WIDE_ROWS];
    Row tiles[2][WIDE_TILE];  // keys and values or, if LATENT, values for this turn and the next
  } strips[STRIPS];
  float4 logits[2][STRIPS][WIDE_TILE / 8][WARP];  // for this turn and the next, so that one barrier serves
};

DEVICE __half* cached_key(const WideParams& t, const Span& span, int kv_head, unsigned position) {
  return cached(t.attention, span, KEYS_OF_PAGE, kv_head, position);
}

DEVICE __half* cached_value(const WideParams& t, const Span& span, int kv_head, unsigned position) {
  const Attention& p = t.attention;
  __half* values = cached(p, span, VALUES_OF_PAGE, 0, position - position % PAGE_TOKENS);
  return values + ((size_t)(position % PAGE_TOKENS) * p.kv_heads + kv_head) * t.value_dim;
}

// The grid is the rows of the longest span × spans.
KERNEL append_wide(const WideParams t) {
  begin_kernel();
  const Attention& p = t.attention;
  const Span span = p.spans[blockIdx.y];
  if (blockIdx.x >= span.rows) return;
  auto append = [&](__half* to, const float* from, int width) {
    from += (size_t)(span.first + blockIdx.x) * width;
    for (int i = threadIdx.x; i < width; i += blockDim.x) to[i] = __float2half_rn(from[i]);
  };
  append(cached_key(t, span, 0, span.past + blockIdx.x), t.k, p.kv_heads * p.dim);
  append(cached_value(t, span, 0, span.past + blockIdx.x), t.v, p.kv_heads * t.value_dim);
}

// Returns the place of a token's own position among those that it may see.
DEVICE int own_place(const WideParams& t, int position) {
  return SPARSE ? position - max(0, (position + 1) / t.group_size - t.best) * t.group_size : position;
}

// How the positions that a decoded token sees are split. That depends on its own position alone.
struct Splits {
  int oldest, each, count;  // the first two in tiles

  DEVICE Splits(const WideParams& t, const Span& span) {
    oldest = max(0, span.past + 1 - t.attention.window) / WIDE_TILE;
    const int tiles = own_place(t, span.past) / WIDE_TILE + 1 - oldest;
    const int parts = min((tiles + SPLIT_TILES - 1) / SPLIT_TILES, t.most_splits);
    each = (tiles + parts - 1) / parts, count = (tiles + each - 1) / each;
  }
};

DEVICE Partial* wide_partial(const WideParams& t, int split, int head) {
  return t.partials + (((size_t)split * t.spans + blockIdx.y) * t.attention.heads + head) * STRIPS + threadIdx.x / WARP;
}

// What a block of attend_wide works on.
struct WideShare {
  Span span;
  int group, kv_head;
  int first, rows;  // among those of its key head in its span
  int begin, end;   // positions

  DEVICE WideShare(const WideParams& t) : span(t.attention.spans[blockIdx.y]) {
    const Attention& p = t.attention;
    const int block = gridDim.x - 1 - blockIdx.x;  // the last rows have the most keys, so they go first
    group = p.heads / p.kv_heads, kv_head = block % p.kv_heads;
    first = block / p.kv_heads * WIDE_ROWS, rows = min(WIDE_ROWS, span.rows * group - first);
    if (SPARSE) {
      const int padded = (group + WIDE_ROWS - 1) / WIDE_ROWS * WIDE_ROWS, token = first / padded, skipped = first % padded;
      first = token * group + skipped, rows = token < span.rows ? min(WIDE_ROWS, group - skipped) : 0;
    }
    begin = max(0, position(0) + 1 - p.window) / WIDE_TILE * WIDE_TILE, end = own_place(t, position(WIDE_ROWS)) + 1;
    if (!t.partials) return;
    const int each = Splits(t, span).each * WIDE_TILE;
    begin += blockIdx.z * each, end = min(end, begin + each);
  }

  // Rows past the last repeat it.
  DEVICE int own(int row) const { return first + min(row, rows - 1); }
  DEVICE int position(int row) const { return span.past + own(row) / group; }
  DEVICE int head(int row) const { return kv_head * group + own(row) % group; }
  DEVICE size_t index(const Attention& p, int row) const { return (size_t)(span.first + own(row) / group) * p.heads + head(row); }
};

// A warp rounds its strip of the queries, which are as wide as the values.
DEVICE void load_strip(const WideParams& t, const WideShare& share, const float* all, Row* queries) {
  const int lane = threadIdx.x % WARP, left = threadIdx.x / WARP * D;
#pragma unroll 4
  for (int row = 0; row < WIDE_ROWS; row++) {
    const float* q = all + share.index(t.attention, row) * t.value_dim + left;
#pragma unroll
    for (int i = lane; i < D; i += WARP) {
      queries[row].at[i] = __float2half_rn(left + i < t.value_dim ? q[i] * (t.attention.scale * LOG2_E) : 0);
    }
  }
}

// A warp starts copying its strip of a tile. As in fetch_tile, positions from `count` on arrive as zeros.
DEVICE void fetch_strip(Row* tile, const WideParams& t, const __half* first, int count) {
  constexpr int STEP = WARP / CHUNKS;
  const int lane = threadIdx.x % WARP, row = lane / CHUNKS, d = lane % CHUNKS * 8, column = threadIdx.x / WARP * D + d;
  const int stride = t.attention.kv_heads * t.value_dim, present = column < t.value_dim ? count - row : 0;
  const __half* from = first + row * stride + column;
#pragma unroll
  for (int i = 0; i < WIDE_TILE; i += STEP) copy_async(&tile[row + i].at[d], from + i * stride, i < present);
}

// Returns the position at a place among those that the token of a sparse block sees.
DEVICE int selected_position(const WideParams& t, const WideShare& share, int place) {
  const int complete = (share.position(0) + 1) / t.group_size, seen = min(complete, t.best), i = place / t.group_size;
  const size_t token = share.span.first + share.first / share.group;
  const int group = i < seen ? t.selected[token * t.best + i] : complete;
  return group * t.group_size + place % t.group_size;
}

// fetch_strip for a tile whose row i is at lane i's address.
DEVICE void gather_strip(Row* tile, const WideParams& t, const __half* address, int count) {
  constexpr int STEP = WARP / CHUNKS;
  const int lane = threadIdx.x % WARP, row = lane / CHUNKS, d = lane % CHUNKS * 8, column = threadIdx.x / WARP * D + d;
#pragma unroll
  for (int step = 0; step < WIDE_TILE; step += STEP) {
    const int i = row + step;
    const __half* from = reinterpret_cast<const __half*>(__shfl_sync(ALL_LANES, reinterpret_cast<uint64_t>(address), i));
    copy_async(&tile[i].at[d], from + column, i < count && column < t.value_dim);
  }
}

// The keys that go with latent values have at most 16 columns for each warp, and stay in registers. A sum
// does not care about the order of its terms, so a lane takes four neighbours as its share of a fragment.
struct NarrowKeys {
  uint32_t queries[4];
  uint2 keys[WIDE_TILE / 8];

  DEVICE static int column() { return threadIdx.x / WARP * 16 + threadIdx.x % 4 * 4; }

  DEVICE void load_queries(const WideParams& t, const WideShare& share) {
    const Attention& p = t.attention;
    const float f = p.scale * LOG2_E;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const float* q = t.q + share.index(p, WideSoftmax::row(i % 2)) * p.dim + column() + i / 2 * 2;
      queries[i] = column() < p.dim ? pack_halves(q[0] * f, q[1] * f) : 0;
    }
  }

  DEVICE void fetch(const Attention& p, const __half* first, int count) {
#pragma unroll
    for (int n = 0; n < WIDE_TILE / 8; n++) {
      const int key = WideSoftmax::row(n);
      keys[n] = key < count && column() < p.dim ? *reinterpret_cast<const uint2*>(first + key * p.dim + column()) : uint2{0, 0};
    }
  }

  // fetch for a tile whose row i is at lane i's address.
  DEVICE void gather(const Attention& p, const __half* address, int count) {
#pragma unroll
    for (int n = 0; n < WIDE_TILE / 8; n++) {
      const int key = WideSoftmax::row(n);
      const __half* from = reinterpret_cast<const __half*>(__shfl_sync(ALL_LANES, reinterpret_cast<uint64_t>(address), key));
      keys[n] = key < count && column() < p.dim ? *reinterpret_cast<const uint2*>(from + column()) : uint2{0, 0};
    }
  }

  DEVICE void score(WideSoftmax& softmax) const {
#pragma unroll
    for (int n = 0; n < WIDE_TILE / 8; n++) mma(softmax.scores[0][n], queries, keys[n].x, keys[n].y);
  }
};

DEVICE void cap_scores(WideSoftmax& softmax, float cap) {
#pragma unroll
  for (int i = 0; i < WIDE_TILE / 2; i++) {
    float& s = softmax.scores[0][i / 4][i % 4];
    s = cap * tanhf(s / cap);
  }
}

DEVICE void store_strip(const WideParams& t, const WideShare& share, const WideSoftmax& softmax) {
  const Attention& p = t.attention;
  const int left = threadIdx.x / WARP * D;
#pragma unroll
  for (int r = 0; r < 2; r++) {
    const int row = softmax.row(r);
    if (row >= share.rows) break;
    if (t.partials) {
      softmax.save(r, wide_partial(t, blockIdx.z, share.head(row)));
      continue;
    }
    const float f = normaliser(p, share.head(row), softmax.peak[r], softmax.total[r]);
    float* out = p.out + share.index(p, row) * t.value_dim + left + softmax.column(0);
#pragma unroll
    for (int n = 0; n < D / 8; n++) {
      if (left + 8 * n < t.value_dim) out[8 * n] = softmax.pair(r, n).x * f, out[8 * n + 1] = softmax.pair(r, n).y * f;
    }
  }
}

// The grid is (blocks of rows × key heads) × spans × the most splits of any.
KERNEL __launch_bounds__(STRIPS* WARP, 3) attend_wide(const __grid_constant__ WideParams t) {
  begin_kernel();
  const Attention& p = t.attention;
  const WideShare share(t);
  if (share.rows <= 0 || share.begin >= share.end) return;  // another span is longer
  WideShared& s = *dynamic_shared<WideShared>();
  WideShared::Strip& own = s.strips[threadIdx.x / WARP];

  // Each of these commits one batch of copies, which is empty past the end.
  NarrowKeys narrow;
  const __half* gathered = nullptr;  // this lane's key in the tile that was fetched last
  auto selected = [&](int first) { return selected_position(t, share, min(first + (int)threadIdx.x % WIDE_TILE, share.end - 1)); };
  auto fetch_keys = [&](int first) {
    if (first < share.end && SPARSE) {
      gathered = cached_key(t, share.span, share.kv_head, selected(first));
      LATENT ? narrow.gather(p, gathered, share.end - first) : gather_strip(own.tiles[0], t, gathered, share.end - first);
    } else if (first < share.end) {
      const __half* keys = cached_key(t, share.span, share.kv_head, first);
      LATENT ? narrow.fetch(p, keys, share.end - first) : fetch_strip(own.tiles[0], t, keys, share.end - first);
    }
    commit_copies();
  };
  auto fetch_values = [&](Row* tile, int first) {
    if (first < share.end && SPARSE) {
      // Latent values are fetched a tile ahead of their keys.
      const __half* value = LATENT ? cached_value(t, share.span, share.kv_head, selected(first)) : gathered + PAGE_TOKENS * p.kv_heads * p.dim;
      gather_strip(tile, t, value, share.end - first);
    } else if (first < share.end) {
      fetch_strip(tile, t, cached_value(t, share.span, share.kv_head, first), share.end - first);
    }
    commit_copies();
  };
  auto await_older = [] {
    await_copies<1>();
    __syncwarp();
  };

  if (LATENT) fetch_values(own.tiles[0], share.begin);
  fetch_keys(share.begin);
  fetch_values(own.tiles[1], share.begin + (LATENT ? WIDE_TILE : 0));
  load_strip(t, share, LATENT ? t.qv : t.q, own.queries);
  if (LATENT) narrow.load_queries(t, share);

  WideSoftmax softmax;
  const int positions[2] = {own_place(t, share.position(softmax.row(0))), own_place(t, share.position(softmax.row(1)))};
#pragma unroll 1
  for (int first = share.begin, turn = 0; first < share.end; first += WIDE_TILE, turn ^= 1) {
    Row* values = own.tiles[LATENT ? turn : 1];
    await_older();
    softmax.score(own.queries, LATENT ? values : own.tiles[0]);
    if (LATENT) narrow.score(softmax);
    __syncwarp();
    fetch_keys(first + WIDE_TILE);
    add_strips(softmax, s.logits[turn]);
    if (t.cap > 0) cap_scores(softmax, t.cap * LOG2_E);
    softmax.mask(0, positions[0] - first, p.window);
    softmax.mask(1, positions[1] - first, p.window);
    softmax.weigh();
    if (!LATENT) await_older();
    softmax.accumulate(values);
    __syncwarp();
    fetch_values(values, first + (LATENT ? 2 : 1) * WIDE_TILE);
  }
  softmax.finish();
  store_strip(t, share, softmax);
}

// The grid is heads × spans, with a thread for each Slice.
KERNEL __launch_bounds__(STRIPS* WARP) merge_wide(const __grid_constant__ WideParams t) {
  static_assert(SLICES == WARP);
  begin_kernel();
  const Attention& p = t.attention;
  const Span span = p.spans[blockIdx.y];
  const int head = blockIdx.x, column = 4 * threadIdx.x;
  if (column >= t.value_dim) return;
  Slice slice{column % D};
  slice.merge<14>(Splits(t, span).count, [&](int split) -> const Partial& { return *wide_partial(t, split, head); });
  const float f = normaliser(p, head, slice.peak, slice.total);
  float* out = p.out + ((size_t)span.first * p.heads + head) * t.value_dim + column;
  out[0] = slice.sum.x * f, out[1] = slice.sum.y * f, out[2] = slice.sum.z * f, out[3] = slice.sum.w * f;
}
