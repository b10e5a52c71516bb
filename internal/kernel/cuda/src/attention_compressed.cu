// CompressedAttention: append_compressed, attend_compressed and, when decoding, merge_compressed.
//
// What a token sees is numbered by places: its groups, and then its window. A block takes 16 heads of one
// token through tiles of 16 places. As in attend_wide.cuh, each warp has a strip of D columns.
constexpr int D = 128;

#include "attention.cuh"

constexpr int STRIPS = 4, HEADS = 16, TILE = 16;
constexpr int SPLIT_TILES = 2;  // fewer are not worth a block

struct Compressed {
  Attention attention;
  const Span* grouped;
  const float *q, *kv, *pooled;
  const int* selected;
  Partial* partials;  // (splits, spans, heads, STRIPS); null for prompts, which are not split
  size_t group_offset;
  int group_size, best, most_splits;
};

using HeadsSoftmax = Softmax<1, TILE>;

struct CompressedShared {
  struct Strip {
    Row queries[HEADS];
    Row tiles[2][TILE];  // for this turn and the next
  } strips[STRIPS];
  float4 logits[2][STRIPS][TILE / 8][WARP];  // likewise, so that one barrier serves
};

// A row of the span that the grid's second dimension stands for.
struct Token {
  const Compressed& t;
  Span span;
  size_t index;
  int position, groups, places;

  DEVICE Token(const Compressed& t, int row) : t(t), span(t.attention.spans[blockIdx.y]) {
    index = span.first + row, position = span.past + row;
    groups = t.group_size ? (position + 1) / t.group_size : 0;
    if (t.best) groups = min(groups, t.best);
    places = groups + min(position + 1, t.attention.window);
  }

  DEVICE bool exists() const { return position < span.past + span.rows; }

  DEVICE __half* position_row(int at) const { return cached(t.attention, span, KEYS_OF_PAGE, 0, at); }

  DEVICE __half* group_row(int group) const {
    const unsigned last = (group + 1) * t.group_size - 1;
    char* page = t.grouped[blockIdx.y].pages[last / PAGE_TOKENS];
    return reinterpret_cast<__half*>(page + t.group_offset) + last % PAGE_TOKENS / t.group_size * t.attention.dim;
  }

  DEVICE const __half* row_at(int place) const {
    if (place >= groups) return position_row(position + 1 - places + place);
    return group_row(t.best ? t.selected[index * t.best + place] : place);
  }

  // How many places each split has.
  DEVICE int split_places() const { return max(SPLIT_TILES, ((places + TILE - 1) / TILE + t.most_splits - 1) / t.most_splits) * TILE; }

  DEVICE Partial* partial(int split, int head) const {
    return t.partials + (((size_t)split * gridDim.y + blockIdx.y) * t.attention.heads + head) * STRIPS + threadIdx.x / WARP;
  }
};

// The grid is the rows of the longest span × spans.
KERNEL append_compressed(const __grid_constant__ Compressed t) {
  begin_kernel();
  const Token token(t, blockIdx.x);
  if (!token.exists()) return;
  auto append = [&](__half* to, const float* from) {
    for (int i = threadIdx.x; i < t.attention.dim; i += blockDim.x) to[i] = __float2half_rn(from[token.index * t.attention.dim + i]);
  };
  append(token.position_row(token.position), t.kv);
  if (t.group_size && (token.position + 1) % t.group_size == 0) append(token.group_row(token.position / t.group_size), t.pooled);
}

// A warp starts copying its strip of a tile, as one batch. Places from `end` on arrive as zeros.
DEVICE void gather_tile(Row* tile, const Token& token, int first, int end) {
  constexpr int STEP = WARP / CHUNKS;
  const int lane = threadIdx.x % WARP, d = lane % CHUNKS * 8, column = threadIdx.x / WARP * D + d;
  if (first < end) {
    const uint64_t address = reinterpret_cast<uint64_t>(token.row_at(min(first + lane % TILE, end - 1)));
#pragma unroll
    for (int step = 0; step < TILE; step += STEP) {
      const int i = step + lane / CHUNKS;
      const __half* from = reinterpret_cast<const __half*>(__shfl_sync(ALL_LANES, address, i));
      copy_async(&tile[i].at[d], from + column, first + i < end && column < token.t.attention.dim);
    }
  }
  commit_copies();
}

// The grid is (the rows of the longest span × blocks of heads) × spans × the most splits of any.
KERNEL __launch_bounds__(STRIPS* WARP, 3) attend_compressed(const __grid_constant__ Compressed t) {
  begin_kernel();
  const Attention& p = t.attention;
  const int parts = (p.heads + HEADS - 1) / HEADS, first_head = blockIdx.x % parts * HEADS;
  const int lane = threadIdx.x % WARP, strip = threadIdx.x / WARP, left = strip * D;
  const Token token(t, blockIdx.x / parts);
  const int begin = blockIdx.z * token.split_places(), end = min(begin + token.split_places(), token.places);
  if (!token.exists() || begin >= end) return;
  CompressedShared& s = *dynamic_shared<CompressedShared>();
  CompressedShared::Strip& own = s.strips[strip];

  gather_tile(own.tiles[0], token, begin, end);
  gather_tile(own.tiles[1], token, begin + TILE, end);
#pragma unroll 4
  for (int row = 0; row < HEADS; row++) {
    const float* q = t.q + (token.index * p.heads + min(first_head + row, p.heads - 1)) * p.dim + left;
#pragma unroll
    for (int i = lane; i < D; i += WARP) own.queries[row].at[i] = __float2half_rn(left + i < p.dim ? q[i] * (p.scale * LOG2_E) : 0);
  }

  HeadsSoftmax softmax;
#pragma unroll 1
  for (int first = begin, turn = 0; first < end; first += TILE, turn ^= 1) {
    await_copies<1>();
    __syncwarp();
    softmax.score(own.queries, own.tiles[turn]);
    add_strips(softmax, s.logits[turn]);
    softmax.mask(0, end - 1 - first, token.places);
    softmax.mask(1, end - 1 - first, token.places);
    softmax.weigh();
    softmax.accumulate(own.tiles[turn]);
    __syncwarp();
    gather_tile(own.tiles[turn], token, first + 2 * TILE, end);
  }
  softmax.finish();

#pragma unroll
  for (int r = 0; r < 2; r++) {
    const int head = first_head + softmax.row(r);
    if (head >= p.heads) break;
    if (t.partials) {
      softmax.save(r, token.partial(blockIdx.z, head));
      continue;
    }
    const float f = normaliser(p, head, softmax.peak[r], softmax.total[r]);
    float* out = p.out + (token.index * p.heads + head) * p.dim + left + softmax.column(0);
#pragma unroll
    for (int n = 0; n < D / 8; n++) {
      if (left + 8 * n < p.dim) out[8 * n] = softmax.pair(r, n).x * f, out[8 * n + 1] = softmax.pair(r, n).y * f;
    }
  }
}

// The grid is heads × spans, with a thread for each Slice.
KERNEL __launch_bounds__(STRIPS* WARP) merge_compressed(const __grid_constant__ Compressed t) {
  static_assert(SLICES == WARP);
  begin_kernel();
  const Token token(t, 0);
  const int head = blockIdx.x, column = 4 * threadIdx.x, each = token.split_places();
  Slice slice{column % D};
  slice.merge<10>((token.places + each - 1) / each, [&](int split) -> const Partial& { return *token.partial(split, head); });
  slice.d = column;
  slice.output(t.attention, token.index, head);
}
