// Lengths, masks and addresses, as every attention kernel sees them. `Op` is the generated struct of an operation: its
// Element, Arguments, Shape and kinds of mask. A `Config` adds a kernel's constants to it.
#pragma once

#include "cutlass_gen_types.cuh"

namespace cutlass_gen::attention {

inline constexpr float kLog2e = 1.44269504f;

// One member of the batch. Positions count from its own first query and first key.
template <class Op>
struct Sequence {
  using Arguments = typename Op::Arguments;
  using Shape = typename Op::Shape;

  int batch, queries, keys;
  int query_start, key_start;  // Among packed tokens.

  // Lengths from the device are forced into range, so that bad ones never reach outside a tensor.
  __device__ static int within(int value, int lowest, int highest) { return max(lowest, min(value, highest)); }

  __device__ static Sequence at(const Arguments& arguments, const Shape& shape, int batch) {
    Sequence sequence{batch, shape.seq_q, shape.seq_kv, 0, 0};
    if constexpr (Op::kVarlen) {
      const auto locate = [&](const int32_t* offsets, int total, int& start, int& count) {
        start = within(offsets[batch], 0, total);
        count = min(count, within(offsets[batch + 1], start, total) - start);
      };
      locate(arguments.offsets_q_data, shape.total_q, sequence.query_start, sequence.queries);
      locate(arguments.offsets_kv_data, Op::kStacked ? min(shape.total_kv, shape.total_q) : shape.total_kv, sequence.key_start, sequence.keys);
    }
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
  __host__ __device__ auto* k_at(const Arguments& arguments, const Shape& shape, int head, int token) const {
    return Op::k(arguments, shape) + batch * shape.k_batch_stride + head * shape.k_head_stride + (key_start + token) * shape.k_token_stride;
  }
  __host__ __device__ auto* v_at(const Arguments& arguments, const Shape& shape, int head, int token) const {
    return Op::v(arguments, shape) + batch * shape.v_batch_stride + head * shape.v_head_stride + (key_start + token) * shape.v_token_stride;
  }
  __host__ __device__ auto* out_at(const Arguments& arguments, const Shape& shape, int head, int token) const {
    return arguments.out + batch * shape.out_batch_stride + head * shape.out_head_stride + (query_start + token) * shape.out_token_stride;
  }
  __device__ auto* bias_row(const Arguments& arguments, const Shape& shape, int head, int query) const {
    return arguments.bias_data + batch * shape.bias_batch_stride + head * shape.bias_head_stride + query * shape.bias_query_stride;
  }
};

}  // namespace cutlass_gen::attention
