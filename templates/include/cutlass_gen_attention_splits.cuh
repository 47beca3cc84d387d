// Where the keys are split, blocks leave their sums in the workspace, and a second launch combines them.
#pragma once

#include "cutlass_gen_attention_softmax.cuh"

#ifdef __CUDACC__
namespace cutlass_gen::attention {

// A query that sees no key gives zeros.
__device__ inline float reciprocal(float total) { return total == 0 ? 0 : __fdividef(1, total); }

// Calls visit(which of this thread's two rows, head, query) for those that exist.
template <class Config, class Visit>
__device__ inline void for_own_rows(const Problem<Config>& problem, const Tile<Config>& tile, int strip, int lane, Visit visit) {
#pragma unroll
  for (int half = 0; half < 2; ++half) problem.tiling.if_exists(tile, strip, half * 8 + lane / 4, [&](int head, int query) { visit(half, head, query); });
}

// Only the last 8 columns can be padding.
template <class Config>
__device__ inline bool exists(const typename Config::Shape& shape, int eighth) { return eighth < Config::kWidth / 8 - 1 || shape.head_dim_v == Config::kWidth; }

template <class Config>
__device__ inline void store_partials(const Problem<Config>& problem, const Tile<Config>& tile, const float (&top)[2], const float (&total)[2], const Accumulators<Config>& accumulators, int strip, int lane) {
  const typename Config::Shape& shape = problem.shape;
  for_own_rows(problem, tile, strip, lane, [&](int half, int head, int query) {
    const int row = tile.split * problem.partials.rows + (tile.sequence.batch * shape.seq_q + query) * shape.heads + head;
    if (lane % 4 == 0) problem.partials.tops_and_totals[row] = {top[half], total[half]};
    auto* pairs = reinterpret_cast<float2*>(problem.partials.accumulators + row * shape.head_dim_v) + lane % 4;
#pragma unroll
    for (int i = 0; i < Config::kWidth / 8; ++i) {
      if (exists<Config>(shape, i)) pairs[4 * i] = {accumulators[4 * i + 2 * half], accumulators[4 * i + 2 * half + 1]};
    }
  });
}

// Four columns of one row, over some of the splits.
struct Partial {
  float top, total;
  float4 values;

  __device__ void add(const Partial& other, float rate) {
    const float best = fmaxf(top, other.top), shift = best == -INFINITY ? 0 : best;
    const float own = power_of_two((top - shift) * rate), theirs = power_of_two((other.top - shift) * rate);
    const auto mix = [&](float x, float y) { return x * own + y * theirs; };
    *this = {best, mix(total, other.total), {mix(values.x, other.values.x), mix(values.y, other.values.y), mix(values.z, other.values.z), mix(values.w, other.values.w)} };
  }

  __device__ Partial from_lane(int distance) const {
    const auto fetch = [&](float x) { return __shfl_down_sync(~0u, x, distance); };
    return {fetch(top), fetch(total), {fetch(values.x), fetch(values.y), fetch(values.z), fetch(values.w)} };
  }
};

}  // namespace cutlass_gen::attention
#endif

namespace cutlass_gen {

// Eight lanes share the splits of four columns, and add them in a fixed order, so that every run gives the same bits.
template <class Config>
struct CombineSplits {
  static constexpr int kThreads = 256, kBlocksAtOnce = 0, kLanes = 8;

  struct Problem {
    typename Config::Arguments arguments;
    typename Config::Shape shape;
    attention::Partials partials;
  };

  static int launch(const Problem& problem, Start start, cudaStream_t stream) {
    if (problem.partials.splits == 1) return kSuccess;
    return enqueue<CombineSplits>(problem, {ceil_div(problem.partials.rows * (problem.shape.head_dim_v / 4), kThreads / kLanes), 0, 1, start}, stream);
  }

#ifdef __CUDACC__
  __device__ static void run(const Problem& problem) {
    using namespace attention;
    const auto& [arguments, shape, partials] = problem;
    const int quads = shape.head_dim_v / 4, lane = threadIdx.x % 32;
    const int index = blockIdx.x * (kThreads / kLanes) + threadIdx.x / 32 * 4 + lane % 4, row = index / quads;
    const int head = row % shape.heads, query = row / shape.heads % shape.seq_q, batch = row / shape.heads / shape.seq_q;
    wait_for_previous_kernel();
    let_next_kernel_start();
    const auto sequence = Sequence<Config>::at(arguments, shape, min(batch, shape.batch - 1));
    const bool used = batch < shape.batch && query < sequence.queries;

    Partial whole{-INFINITY};
#pragma unroll 4
    for (int split = lane / 4; used && split < partials.splits; split += kLanes) {
      const float2 scalars = partials.tops_and_totals[split * partials.rows + row];
      whole.add({scalars.x, scalars.y, reinterpret_cast<const float4*>(partials.accumulators)[split * partials.rows * quads + index]}, rate_of<Config>(shape));
    }
#pragma unroll
    for (int distance = 16; distance >= 4; distance /= 2) whole.add(whole.from_lane(distance), rate_of<Config>(shape));
    if (!used || lane >= 4) return;
    const float factor = reciprocal(whole.total);
    reinterpret_cast<uint2*>(sequence.out_at(arguments, shape, head, query))[index % quads] = {
        pack<typename Config::Element>(whole.values.x * factor, whole.values.y * factor), pack<typename Config::Element>(whole.values.z * factor, whole.values.w * factor)};
  }
#endif
};

}  // namespace cutlass_gen
