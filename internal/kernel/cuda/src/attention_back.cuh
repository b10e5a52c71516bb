// What the kernels of AttentionBack share, whether in float32 or on tensor cores.
//
// No sum spans two blocks. A first pass gives each query two statistics of its softmax, with which any of
// its weights and their gradients can be made again. Then a block takes either some queries past all the keys
// that they see, or some keys past all the queries that see them.
//
// A grid is (blocks of tokens × heads) × spans, with the blocks that have the most to do first. There may be
// too few key heads to fill it, so each one's group of heads is cut into `parts`, which sum_parts adds up.
#pragma once

#include "common.cuh"

struct Statistics {
  float log_total;  // of the softmax's denominator
  float mean;       // of the gradients of the weights, as the softmax weighs them
};

struct AttentionBack {
  const Span* spans;
  float *q, *k, *v, *qv, *grad, *sinks;
  float *q_grad, *qv_grad;
  float *k_parts, *v_parts;  // (tokens, kv_heads · parts, ·)
  Statistics* statistics;    // (heads, tokens)
  int tokens, heads, kv_heads, parts, dim, value_dim;
  int window;  // no window is one that holds every position
  float scale, cap;  // only the kernels in float32 take a cap

  DEVICE int kv_head(int head) const { return head / (heads / kv_heads); }
  DEVICE int part_heads() const { return heads / (kv_heads * parts); }
  DEVICE bool sees(int query, int key) const { return (unsigned)(query - key) < (unsigned)window; }
};

// A block's share of a span: tokens [first, end) of a head or of a part, which meet tokens [from, to).
struct Share {
  Span span;
  int head, first, end, from, to;

  DEVICE bool empty() const { return first >= end; }  // another span is longer
};

DEVICE Share share_of_queries(const AttentionBack& p, int rows) {
  const Span span = p.spans[blockIdx.y];
  const int block = gridDim.x - 1 - blockIdx.x, first = block / p.heads * rows, end = min(first + rows, span.rows);
  return {span, block % p.heads, first, end, max(0, first + 1 - p.window), end};
}

DEVICE Share share_of_keys(const AttentionBack& p, int rows) {
  const Span span = p.spans[blockIdx.y];
  const int block = blockIdx.x, parts = p.kv_heads * p.parts, first = block / parts * rows, end = min(first + rows, span.rows);
  return {span, block % parts, first, end, first, min(end - 1 + p.window, span.rows)};
}
