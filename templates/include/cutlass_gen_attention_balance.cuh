// Divides attention by the lengths on the device. Each warp that needs the plan works it out for itself, a sequence to
// a lane, which is quicker than a launch that would do so once.
#pragma once

#include "cutlass_gen_attention_tiles.cuh"

#ifdef __CUDACC__
namespace cutlass_gen::attention {

// One sequence's work: for each pack of heads, `rows` tiles, each in `splits` parts.
struct Share {
  unsigned queries, rows, splits;
};

// For a warp of each block, while the previous kernel drains. Lengths and then pages are what the first loads wait for.
template <class Config>
__device__ inline void prefetch_indices(const Problem<Config>& problem) {
  constexpr int kBlocks = 128, kALine = 32;
  const auto& [arguments, shape, tiling, partials] = problem;
  const int index = (threadIdx.x % 32 * kBlocks + blockIdx.x) * kALine;
  if (blockIdx.x >= kBlocks) return;
  if constexpr (Config::kKeyLengths) if (index < shape.batch) prefetch_line(arguments.lengths_kv_data + index);
  if constexpr (Config::kVarlen) if (index <= shape.batch) prefetch_line(arguments.offsets_q_data + index);
  if constexpr (Config::kPaged) if (index < shape.batch * shape.table_stride) prefetch_line(arguments.page_table_data + index);
}

template <class Config>
struct Balance {
  // No part is shorter than the first. Blocks get more than one each only if that leaves parts as long as the second.
  static constexpr int kShortSteps = ceil_div(Config::kShortPartKeys, Config::kTileKeys), kLongSteps = ceil_div(Config::kLongPartKeys, Config::kTileKeys);

  float splits_a_step = 0;
  // The 32 sequences that find() has reached, and what lies before them.
  int first_batch = 0;
  unsigned first_index = 0, first_partial = 0;

  // Also gives the steps of its middle tile, which under a causal mask is the mean.
  __device__ Share share_of(const Problem<Config>& problem, int batch, unsigned& steps) const {
    const auto sequence = Sequence<Config>::at(problem.arguments, problem.shape, min(batch, problem.shape.batch - 1));
    const int queries = batch < problem.shape.batch ? sequence.queries : 0, middle = queries / 2;
    steps = ceil_div(max(1, sequence.end_key(middle) - max(0, sequence.begin_key(problem.shape, middle))), Config::kTileKeys);
    return {unsigned(queries), (queries + problem.tiling.tile_queries - 1) / problem.tiling.by_tile_queries, max(1u, unsigned(__fmul_rn(steps, splits_a_step)))};
  }

  // Splits are in proportion to steps and rounded down, so all parts together never exceed `tiling.splits`. Every
  // kernel that asks must get the same bits, hence the intrinsics.
  __device__ void weigh(const Problem<Config>& problem) {
    const Tiling<Config>& tiling = problem.tiling;
    if (tiling.splits == 1) return;
    uint64_t own = 0;
#pragma unroll 2
    for (int first = 0; first < problem.shape.batch; first += 32) {
      unsigned steps;
      const Share share = share_of(problem, first + threadIdx.x % 32, steps);
      own += uint64_t(share.rows) * steps;
    }
    float total = own;
#pragma unroll
    for (int distance = 16; distance; distance /= 2) total = __fadd_rn(total, __shfl_xor_sync(~0u, total, distance));
    total = __fmul_rn(total, tiling.streams);
    const int waves = fminf(__fdividef(total, tiling.workers * kLongSteps), __fdividef(tiling.splits + 0.25f, tiling.workers));
    splits_a_step = fminf(__fdividef(max(1, waves) * tiling.workers + 0.5f, total), 1.f / kShortSteps);
  }

  struct Found {
    int batch;  // -1 past the last index.
    Share share;
    unsigned index, partial;  // Within the sequence, and its first row of Partials.
  };

  // Each sequence has count_of(share) indices. Those asked for must never go down.
  template <class CountOf>
  __device__ Found find(const Problem<Config>& problem, unsigned index, CountOf count_of) {
    const int lane = threadIdx.x % 32;
    for (; first_batch < problem.shape.batch; first_batch += 32) {
      unsigned steps;
      const Share own = share_of(problem, first_batch + lane, steps);
      const unsigned count = count_of(own), all = __reduce_add_sync(~0u, count);
      const unsigned partials = own.splits > 1 ? own.splits * own.queries * problem.shape.heads : 0;
      if (index - first_index < all) {
        unsigned end = count;
#pragma unroll
        for (int distance = 1; distance < 32; distance *= 2) {
          const unsigned earlier = __shfl_up_sync(~0u, end, distance);
          end += lane >= distance ? earlier : 0;
        }
        const bool is_before = end <= index - first_index;
        const int owner = __popc(__ballot_sync(~0u, is_before));
        const Share share{__shfl_sync(~0u, own.queries, owner), __shfl_sync(~0u, own.rows, owner), __shfl_sync(~0u, own.splits, owner)};
        return {first_batch + owner, share, index - first_index - __shfl_sync(~0u, end - count, owner), first_partial + __reduce_add_sync(~0u, is_before ? partials : 0)};
      }
      first_index += all;
      first_partial += __reduce_add_sync(~0u, partials);
    }
    return {-1};
  }

  // Tiles that read the same keys are neighbours. Past the last, it has no steps.
  __device__ Tile<Config> tile_at(const Problem<Config>& problem, unsigned index) {
    const auto& [arguments, shape, tiling, partials] = problem;
    const Found found = find(problem, index, [&](const Share& share) { return share.rows * share.splits * problem.tiling.streams; });
    if (found.batch < 0) return {};
    const unsigned tiles = found.share.rows * tiling.streams, split = found.index / tiles;
    return tiling.tile_at(shape, Sequence<Config>::at(arguments, shape, found.batch), tiling.place_of(found.index - split * tiles, found.share.rows),
                          split, found.share.splits, found.partial + split * found.share.queries * shape.heads);
  }
};

}  // namespace cutlass_gen::attention
#endif
