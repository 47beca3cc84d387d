// Where the keys are split, blocks leave their sums in the workspace, and a second launch combines them.
#pragma once

#include "cutlass_gen_attention_balance.cuh"
#include "cutlass_gen_attention_softmax.cuh"

#ifdef __CUDACC__
namespace cutlass_gen::attention {

// Calls visit(which of this thread's two rows, head, query) for those that exist.
template <class Config, class Visit>
__device__ inline void for_own_rows(const Problem<Config>& problem, const Tile<Config>& tile, int strip, int lane, Visit visit) {
#pragma unroll
  for (int half = 0; half < 2; ++half) problem.tiling.if_exists(tile, strip, half * 8 + lane / 4, [&](int head, int query) { visit(half, head, query); });
}

// A softmax's top as a score.
template <class Config>
__device__ inline float scaled(const typename Config::Shape& shape, float top) { return Config::kScalesFirst ? top : top * shape.scale; }

// For a tile whose keys are not split: the factors of this thread's two rows of accumulators.
template <class Config>
__device__ inline void finish_rows(const Problem<Config>& problem, const Tile<Config>& tile, const float (&top)[2], const float (&total)[2], float (&factor)[2], int strip, int lane) {
  factor[0] = reciprocal(total[0]), factor[1] = reciprocal(total[1]);
  if constexpr (Config::kSinks || Config::kLse || Config::kFloat8) {
    for_own_rows(problem, tile, strip, lane, [&](int half, int head, int query) {
      factor[half] = finish_row(problem.arguments, problem.shape, tile.sequence, head, query, scaled<Config>(problem.shape, top[half]), total[half], lane % 4 == 0);
    });
  }
}

// Only the last 8 columns can be padding.
template <class Config>
__device__ inline bool exists(const typename Config::Shape& shape, int eighth) { return eighth < Config::kWidth / 8 - 1 || shape.head_dim_v == Config::kWidth; }

// One of this thread's two rows.
template <class Config>
__device__ inline void store_partial(const typename Config::Shape& shape, const Partials& to, int row, float2 top_and_total, const Accumulators<Config>& accumulators, int half, int lane) {
  if (lane % 4 == 0) to.tops_and_totals[row] = top_and_total;
  auto* pairs = reinterpret_cast<float2*>(to.accumulators + row * shape.head_dim_v) + lane % 4;
#pragma unroll
  for (int i = 0; i < Config::kWidth / 8; ++i) {
    if (exists<Config>(shape, i)) pairs[4 * i] = {accumulators[4 * i + 2 * half], accumulators[4 * i + 2 * half + 1]};
  }
}

template <class Config>
__device__ inline void store_partials(const Problem<Config>& problem, const Tile<Config>& tile, const float (&top)[2], const float (&total)[2], const Accumulators<Config>& accumulators, int strip, int lane) {
  for_own_rows(problem, tile, strip, lane, [&](int half, int head, int query) {
    store_partial<Config>(problem.shape, problem.partials, tile.partial + query * problem.shape.heads + head, {top[half], total[half]}, accumulators, half, lane);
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

// A few lanes share the splits of four columns, and add them in a fixed order, so that every run gives the same bits.
template <class Config>
struct CombineSplits {
  static constexpr int kThreads = 256, kBlocksAtOnce = 4, kWarps = kThreads / 32, kLoadsAtOnce = 4;
  using Problem = attention::Problem<Config>;

  // As a power of two: 32 over the lanes that share a quad of columns.
  __host__ __device__ static int quads_a_warp(unsigned splits) { return 5 - (splits > kLoadsAtOnce) - (splits > 2 * kLoadsAtOnce) - (splits > 4 * kLoadsAtOnce) - (splits > 8 * kLoadsAtOnce); }

  __host__ __device__ static unsigned warps_for(const typename Config::Shape& shape, unsigned rows, unsigned splits) {
    return (rows * (shape.head_dim_v / 4) + (1 << quads_a_warp(splits)) - 1) >> quads_a_warp(splits);
  }

  static int launch(const Problem& problem, int multiprocessors, Start start, cudaStream_t stream) {
    const auto& [arguments, shape, tiling, partials] = problem;
    if (tiling.splits == 1) return kSuccess;
    const int blocks = Config::kBalanced ? min(ceil_div(warps_for(shape, tiling.partial_rows(shape) / 2, 2), kWarps), kBlocksAtOnce * multiprocessors)
                                         : ceil_div(shape.batch * warps_for(shape, shape.seq_q * shape.heads, tiling.splits), kWarps);
    return enqueue<CombineSplits>(problem, {blocks, 0, 1, start}, stream);
  }

#ifdef __CUDACC__
  // For a whole warp, in which each lane has a quad of one row, or is not `used`. read(split) gives the quad's Partial.
  template <class Read>
  __device__ static void finish(const Problem& problem, const attention::Sequence<Config>& sequence, unsigned head, unsigned query, unsigned quad, bool used, int splits, Read read) {
    using namespace attention;
    const auto& [arguments, shape, tiling, partials] = problem;
    const unsigned lane = threadIdx.x % 32, shift = quads_a_warp(splits), lanes = 32 >> shift;
    Partial whole{-INFINITY};
    for (int first = lane >> shift; used && first < splits; first += kLoadsAtOnce * lanes) {
      Partial parts[kLoadsAtOnce];
#pragma unroll
      for (int i = 0; i < kLoadsAtOnce; ++i) {
        parts[i] = {-INFINITY};
        if (const unsigned split = first + i * lanes; split < splits) parts[i] = read(split);
      }
#pragma unroll
      for (const Partial& part : parts) whole.add(part, rate_of<Config>(shape));
    }
    for (int distance = 16; distance >> shift; distance /= 2) whole.add(whole.from_lane(distance), rate_of<Config>(shape));
    if (!used || lane >> shift) return;
    const float factor = finish_row(arguments, shape, sequence, head, query, scaled<Config>(shape, whole.top), whole.total, quad == 0);
    reinterpret_cast<uint2*>(sequence.out_at(arguments, shape, head, query))[quad] = {
        pack<typename Config::Element>(whole.values.x * factor, whole.values.y * factor), pack<typename Config::Element>(whole.values.z * factor, whole.values.w * factor)};
  }

  // Counted through the rows.
  __device__ static unsigned own_quad(unsigned warp, int splits) { return (warp << quads_a_warp(splits)) + threadIdx.x % (1 << quads_a_warp(splits)); }

  // The `warp`-th of those for one sequence, whose splits have `rows` each.
  __device__ static void combine(const Problem& problem, const attention::Sequence<Config>& sequence, unsigned warp, unsigned first_row, unsigned rows, int splits) {
    const unsigned quads = problem.shape.head_dim_v / 4, index = own_quad(warp, splits), row = index / quads, quad = index % quads, query = row / problem.shape.heads;
    finish(problem, sequence, row % problem.shape.heads, query, quad, query < sequence.queries, splits, [&](unsigned split) {
      const unsigned own = first_row + split * rows + row;
      const float2 scalars = problem.partials.tops_and_totals[own];
      return attention::Partial{scalars.x, scalars.y, reinterpret_cast<const float4*>(problem.partials.accumulators)[own * quads + quad]};
    });
  }

  __device__ static void run(const Problem& problem) {
    using Sequence = attention::Sequence<Config>;
    const typename Config::Shape& shape = problem.shape;
    unsigned warp = blockIdx.x * kWarps + threadIdx.x / 32;
    if constexpr (Config::kBalanced) {
      // The lengths may be read early: the kernel before this one lets it start only after its own wait.
      __threadfence();
      const auto count_of = [&](const attention::Share& share) { return share.splits > 1 ? warps_for(shape, share.queries * shape.heads, share.splits) : 0; };
      attention::Balance<Config> balance;
      balance.weigh(problem);
      auto found = balance.find(problem, warp, count_of);
      wait_for_previous_kernel();
      let_next_kernel_start();
      for (; found.batch >= 0; found = balance.find(problem, warp += gridDim.x * kWarps, count_of)) {
        combine(problem, Sequence::at(problem.arguments, shape, found.batch), found.index, found.partial, found.share.queries * shape.heads, found.share.splits);
      }
    } else {
      const unsigned rows = shape.seq_q * shape.heads, splits = problem.tiling.splits, warps = warps_for(shape, rows, splits), batch = warp / warps;
      wait_for_previous_kernel();
      let_next_kernel_start();
      if (batch < shape.batch) combine(problem, Sequence::at(problem.arguments, shape, batch), warp - batch * warps, batch * splits * rows, rows, splits);
    }
  }
#endif
};

}  // namespace cutlass_gen
