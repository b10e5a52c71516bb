// AttentionBack and ExactAttention in float32, for heads of any size. A block's sums lie in its part of the result.
#include "attention_back.cuh"
#include "square.cuh"

// One head's arrays, with a row for each token of a span.
struct Head {
  const AttentionBack& p;
  const Span& span;
  int head;

  DEVICE View of_query(float* array, int width) const { return head_view(array, span.first, span.rows, p.heads, head, width); }
  DEVICE View of_key(float* array, int width) const { return head_view(array, span.first, span.rows, p.kv_heads, p.kv_head(head), width); }
  DEVICE View q(int first) const { return of_query(p.q, p.dim).from(first, 0); }
  DEVICE View qv(int first) const { return of_query(p.qv, p.value_dim).from(first, 0); }
  DEVICE View grad(int first) const { return of_query(p.grad, p.value_dim).from(first, 0); }
  DEVICE View k(int first) const { return of_key(p.k, p.dim).from(first, 0); }
  DEVICE View v(int first) const { return of_key(p.v, p.value_dim).from(first, 0); }
  DEVICE Statistics& statistics(int query) const { return p.statistics[(size_t)head * p.tokens + span.first + query]; }

  // The logits of a square of queries and keys, which are −∞ for the keys that are hidden.
  DEVICE Square logits(int query, int key) const {
    Square s = product(q(query), k(key).transposed());
    if (p.qv) s.add_product(qv(query), v(key).transposed());
    s.each([&](int i, int j) {
      const float x = s.at[i][j] * p.scale;
      s.at[i][j] = !p.sees(query + s.row(i), key + s.col(j)) ? -INFINITY : p.cap > 0 ? p.cap * tanhf(x / p.cap) : x;
    });
    return s;
  }

  // The slope of the soft cap, where it has made this logit.
  DEVICE float cap_slope(float logit) const { return p.cap > 0 ? fmaxf(1 - logit / p.cap * (logit / p.cap), 0) : 1; }

  // A forward pass has no gradient.
  DEVICE Square weight_grads(int query, int key) const { return p.grad ? product(grad(query), v(key).transposed()) : Square{}; }

  // Makes the same square's weights, and the gradients of its dot products.
  DEVICE void through_softmax(int query, int key, SharedSquare& weights, SharedSquare& slopes) const {
    const Square s = logits(query, key), grads = weight_grads(query, key);
    s.each([&](int i, int j) {
      const Statistics of_row = statistics(min(query + s.row(i), span.rows - 1));
      const float weight = expf(s.at[i][j] - of_row.log_total);
      weights.at[s.row(i)][s.col(j)] = weight;
      slopes.at[s.row(i)][s.col(j)] = p.scale * weight * (grads.at[i][j] - of_row.mean) * cap_slope(s.at[i][j]);
    });
    __syncthreads();
  }
};

// Sets the first SIDE rows of out to a·b, or adds that to them.
DEVICE void multiply_into(View out, View a, View b, bool add) {
#pragma unroll 1
  for (int col = 0; col < out.cols; col += SIDE) product(a, b.from(0, col)).store(out.from(0, col), add);
}

KERNEL __launch_bounds__(THREADS, 2) softmax_statistics(const __grid_constant__ AttentionBack p) {
  begin_kernel();
  const Share s = share_of_queries(p, SIDE);
  if (s.empty()) return;
  const Head h{p, s.span, s.head};
  // A thread has a running softmax for its keys of each row. Its first peak is finite, so that it can be subtracted.
  const float sink = p.sinks ? p.sinks[s.head] : -INFINITY, lowest = fmaxf(sink, -1e30f);
  float peak[4] = {lowest, lowest, lowest, lowest}, total[4] = {}, along[4] = {};
#pragma unroll 1
  for (int key = s.from; key < s.to; key += SIDE) {
    const Square logits = h.logits(s.first, key), grads = h.weight_grads(s.first, key);
    Square::each([&](int i, int j) {
      const float top = fmaxf(peak[i], logits.at[i][j]), fade = expf(peak[i] - top), weight = expf(logits.at[i][j] - top);
      peak[i] = top, total[i] = fmaf(total[i], fade, weight), along[i] = fmaf(along[i], fade, weight * grads.at[i][j]);
    });
  }
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const float top = warp_max<SPREAD>(peak[i]), fade = expf(peak[i] - top);
    const float sum = warp_sum<SPREAD>(total[i] * fade) + expf(sink - top), mean = warp_sum<SPREAD>(along[i] * fade) / sum;
    if (const int query = s.first + Square::row(i); query < s.end && Square::col(0) == 0) h.statistics(query) = {top + logf(sum), mean};
  }
}

// The forward pass, whose result goes to qv_grad.
KERNEL __launch_bounds__(THREADS, 2) weighted_values(const __grid_constant__ AttentionBack p) {
  __shared__ SharedSquare weights, slopes;
  begin_kernel();
  const Share s = share_of_queries(p, SIDE);
  if (s.empty()) return;
  const Head h{p, s.span, s.head};
#pragma unroll 1
  for (int key = s.from; key < s.to; key += SIDE) {
    h.through_softmax(s.first, key, weights, slopes);
    multiply_into(h.of_query(p.qv_grad, p.value_dim).from(s.first, 0), weights.view(), h.v(key), key > s.from);
  }
}

KERNEL __launch_bounds__(THREADS, 2) query_gradients(const __grid_constant__ AttentionBack p) {
  __shared__ SharedSquare weights, slopes;
  begin_kernel();
  const Share s = share_of_queries(p, SIDE);
  if (s.empty()) return;
  const Head h{p, s.span, s.head};
#pragma unroll 1
  for (int key = s.from; key < s.to; key += SIDE) {
    h.through_softmax(s.first, key, weights, slopes);
    multiply_into(h.of_query(p.q_grad, p.dim).from(s.first, 0), slopes.view(), h.k(key), key > s.from);
    if (p.qv) multiply_into(h.of_query(p.qv_grad, p.value_dim).from(s.first, 0), slopes.view(), h.v(key), key > s.from);
  }
}

KERNEL __launch_bounds__(THREADS, 2) key_value_gradients(const __grid_constant__ AttentionBack p) {
  __shared__ SharedSquare weights, slopes;
  begin_kernel();
  const Share s = share_of_keys(p, SIDE);
  if (s.empty()) return;
  auto part = [&](float* array, int width) { return head_view(array, s.span.first + s.first, s.end - s.first, p.kv_heads * p.parts, s.head, width); };
#pragma unroll 1
  for (int i = 0; i < p.part_heads(); i++) {
    const Head h{p, s.span, s.head * p.part_heads() + i};
#pragma unroll 1
    for (int query = s.from; query < s.to; query += SIDE) {
      const bool add = i > 0 || query > s.from;
      h.through_softmax(query, s.first, weights, slopes);
      multiply_into(part(p.k_parts, p.dim), slopes.view().transposed(), h.q(query), add);
      multiply_into(part(p.v_parts, p.value_dim), weights.view().transposed(), h.grad(query), add);
      if (p.qv) multiply_into(part(p.v_parts, p.value_dim), slopes.view().transposed(), h.qv(query), true);
    }
  }
}
