// Lengths, masks and addresses, as every attention kernel sees them. `Op` is the generated struct of an operation: its
// Element, Arguments, Shape and kinds of mask. A `Config` adds a kernel's constants to it.
#pragma once

#include "cutlass_gen_float8.cuh"
#include "cutlass_gen_scalar.cuh"

namespace cutlass_gen::attention {

inline constexpr float kLog2e = 1.44269504f;

__device__ inline float quick_tanh(float x) {
#ifdef __CUDA_ARCH__
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return tanhf(x);
#endif
}

// One member of the batch. Positions count from its own first query and first key.
template <class Op>
struct Sequence {
  using Arguments = typename Op::Arguments;
  using Shape = typename Op::Shape;

  int batch, queries, keys;
  int query_start, key_start;  // Among packed tokens.

  // Lengths from the device are forced into range, so that bad ones never reach outside a tensor.
  __device__ static int within(int value, int lowest, int highest) { return max(lowest, min(value, highest)); }

  __host__ __device__ static int packed_keys(const Shape& shape) { return Op::kStacked && shape.total_q < shape.total_kv ? shape.total_q : shape.total_kv; }

  __device__ static Sequence at(const Arguments& arguments, const Shape& shape, int batch) {
    Sequence sequence{batch, shape.seq_q, shape.seq_kv, 0, 0};
    if constexpr (Op::kVarlen) {
      const auto locate = [&](const int32_t* offsets, int total, int& start, int& count) {
        start = within(offsets[batch], 0, total);
        count = min(count, within(offsets[batch + 1], start, total) - start);
      };
      locate(arguments.offsets_q_data, shape.total_q, sequence.query_start, sequence.queries);
      if constexpr (Op::kPackedKeys) locate(arguments.offsets_kv_data, packed_keys(shape), sequence.key_start, sequence.keys);
    }
    if constexpr (Op::kPaged) sequence.keys = shape.pages ? sequence.keys : 0;
    if constexpr (Op::kKeyLengths) sequence.keys = within(arguments.lengths_kv_data[batch], 0, sequence.keys);
    return sequence;
  }

  // A query sees the keys from begin_key(), which may be negative, up to end_key().
  __device__ int past_own_key(int query) const { return Op::kBottomRight ? query + 1 + keys - queries : query + 1; }
  __device__ int end_key(int query) const { return Op::kCausal ? min(keys, past_own_key(query)) : keys; }
  __device__ int begin_key(const Shape& shape, int query) const {
    if constexpr (Op::kWindow) return past_own_key(query) - shape.window;
    else return 0;
  }

  __host__ __device__ auto* q_at(const Arguments& arguments, const Shape& shape, int head, int token) const {
    return Op::q(arguments, shape) + batch * shape.q_batch_stride + head * shape.q_head_stride + (query_start + token) * shape.q_token_stride;
  }

  // From the table, so it may be any number.
  __device__ int page_of(const Arguments& arguments, const Shape& shape, unsigned key) const { return arguments.page_table_data[batch * shape.table_stride + key / Op::kPageSize]; }
  __device__ int token_of(unsigned key) const { return Op::kPaged ? key % Op::kPageSize : key_start + key; }
  // Where a key lies along the first axis of K and V.
  __device__ int safe_page_of(const Arguments& arguments, const Shape& shape, int key) const {
    if constexpr (Op::kPaged) return within(page_of(arguments, shape, key), 0, shape.pages - 1);
    else return batch;
  }

  __device__ auto* k_at(const Arguments& arguments, const Shape& shape, int head, int key) const {
    return Op::k(arguments, shape) + safe_page_of(arguments, shape, key) * shape.k_batch_stride + head * shape.k_head_stride + token_of(key) * shape.k_token_stride;
  }
  __device__ auto* v_at(const Arguments& arguments, const Shape& shape, int head, int key) const {
    return Op::v(arguments, shape) + safe_page_of(arguments, shape, key) * shape.v_batch_stride + head * shape.v_head_stride + token_of(key) * shape.v_token_stride;
  }
  __host__ __device__ auto* out_at(const Arguments& arguments, const Shape& shape, int head, int token) const {
    return arguments.out + batch * shape.out_batch_stride + head * shape.out_head_stride + (query_start + token) * shape.out_token_stride;
  }
  __device__ auto* bias_row(const Arguments& arguments, const Shape& shape, int head, int query) const {
    return arguments.bias_data + batch * shape.bias_batch_stride + head * shape.bias_head_stride + query * shape.bias_query_stride;
  }
  __device__ float* lse_at(const Arguments& arguments, const Shape& shape, int head, int query) const {
    if constexpr (Op::kVarlen) return arguments.lse + int64_t(head) * shape.total_q + query_start + query;
    else return arguments.lse + (int64_t(batch) * shape.heads + head) * shape.seq_q + query;
  }
};

// From the products of one query with the keys to its scores, before the bias.
template <class Op>
struct RowScores {
  float scale, q_index;
  typename Op::Formula formula;

  __device__ static RowScores of(const typename Op::Arguments& arguments, const typename Op::Shape& shape, const Sequence<Op>& sequence, int head, int query) {
    RowScores row{shape.scale, float(sequence.past_own_key(query) - 1)};
    if constexpr (Op::kFloat8) row.scale *= *arguments.k_scale_data;
    if constexpr (Op::kScore) row.formula = Op::Formula::of(arguments, shape, sequence.batch, head);
    return row;
  }

  __device__ float operator()(float product, float k_index) const {
    if constexpr (Op::kScore) return formula(product * scale, q_index, k_index);
    else return product * scale;
  }
};

// A query that sees no key gives zeros.
__device__ inline float reciprocal(float total) {
#ifdef __CUDA_ARCH__
  return total == 0 ? 0 : __fdividef(1, total);
#else
  return total == 0 ? 0 : 1 / total;
#endif
}

// Ends a row's softmax, whose weights are exp(score - top) and add up to `total`. Returns the factor for its sums.
template <class Op>
__device__ inline float finish_row(const typename Op::Arguments& arguments, const typename Op::Shape& shape, const Sequence<Op>& sequence, int head, int query, float top, float total, bool writes_lse) {
  float factor = 1;
  if constexpr (Op::kSinks) {
    const float sink = arguments.sinks_data[head], best = total == 0 ? sink : larger(top, sink);
    factor = total == 0 ? 0 : top == best ? 1 : power_of_two((top - best) * kLog2e);
    total = total * factor + (sink == best ? 1 : power_of_two((sink - best) * kLog2e));
    top = best;
  }
  if constexpr (Op::kLse) {
    if (writes_lse) *sequence.lse_at(arguments, shape, head, query) = top + logf(total);
  }
  if constexpr (Op::kFloat8) factor *= *arguments.v_scale_data;
  return factor * reciprocal(total);
}

}  // namespace cutlass_gen::attention
