// Attention as plain loops.
#pragma once

#include "cutlass_gen_attention.cuh"
#include "cutlass_gen_cpu_floats.cuh"

namespace cutlass_gen {

// One pass over the keys: the sums so far fade whenever a higher score turns up.
template <class Op>
void attend(const typename Op::Arguments& arguments, const typename Op::Shape& shape, const attention::Sequence<Op>& sequence, int head, int query) {
  using Element = typename Op::Element;
  constexpr int kDepth = Op::kHeadDim, kWidth = Op::kHeadDimV;
  const int kv_head = head / (shape.heads / shape.kv_heads);
  const Element* q = sequence.q_at(arguments, shape, head, query);
  const auto scores = attention::RowScores<Op>::of(arguments, shape, sequence, head, query);
  float highest = -INFINITY, total = 0, sums[kWidth] = {};
  for (int key = max(0, sequence.begin_key(shape, query)); key < sequence.end_key(query); ++key) {
    const typename Op::Cached *k = sequence.k_at(arguments, shape, kv_head, key), *v = sequence.v_at(arguments, shape, kv_head, key);
    float score = 0;
    for (int i = 0; i < kDepth; ++i) score += float(q[i]) * float(k[i]);
    score = scores(score, key);
    if constexpr (Op::kBias) score += float(sequence.bias_row(arguments, shape, head, query)[key * shape.bias_key_stride]);
    if (score == -INFINITY) continue;
    const float next = max(highest, score), fade = expf(highest - next), weight = expf(score - next);
    for (int i = 0; i < kWidth; ++i) sums[i] = sums[i] * fade + weight * float(v[i]);
    total = total * fade + weight;
    highest = next;
  }
  const float factor = attention::finish_row(arguments, shape, sequence, head, query, highest, total, /*writes_lse*/ true);
  Element* out = sequence.out_at(arguments, shape, head, query);
  for (int i = 0; i < kWidth; ++i) out[i] = Element(sums[i] * factor);
}

template <class Op>
void attention_on_cpu(const typename Op::Arguments& arguments, const typename Op::Shape& shape) {
  for (int batch = 0; batch < shape.batch; ++batch) {
    const auto sequence = attention::Sequence<Op>::at(arguments, shape, batch);
    for (int head = 0; head < shape.heads; ++head) {
      for (int query = 0; query < sequence.queries; ++query) attend(arguments, shape, sequence, head, query);
    }
  }
}

}  // namespace cutlass_gen
