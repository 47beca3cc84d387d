// Decoding of a few sequences in one launch. Each warp of a cluster takes the same tile of 16 rows through its own share of
// the keys, as a block of the mma kernel would. They then combine their sums, which never leave shared memory.
#pragma once

#include "cutlass_gen_attention_mma.cuh"
#include "cutlass_gen_hopper.cuh"

namespace cutlass_gen {

template <class Config>
struct ClusteredAttention {
  using Problem = attention::Problem<Config>;
  using Tiling = attention::Tiling<Config>;
  using Combine = CombineSplits<Config>;
  static constexpr int kWarps = Config::kWarps, kThreads = 32 * kWarps, kBlocksAtOnce = Config::kBlocksAtOnce;
  static constexpr int kWarpBytes = Config::kSharedBytes, kPrefetchedKeys = 128;

  struct Schedule {
    int pack, cluster, pdl;
  };

  static int launch(const typename Config::Arguments& arguments, const typename Config::Shape& shape, const Schedule& schedule, void*, cudaStream_t stream) {
    if (const int status = prepare<ClusteredAttention>(kWarps * kWarpBytes)) return status;
    const typename MmaAttention<Config>::Schedule of_warps{schedule.pack, /*splits*/ kWarps * schedule.cluster, /*section*/ 1};
    if (!Tiling::can_count(shape, of_warps)) return kSizeOutOfRange;
    const Problem problem{arguments, shape, {shape, of_warps, /*workers*/ 0}};
    return enqueue<ClusteredAttention>(problem, {problem.tiling.count / kWarps, kWarps * kWarpBytes, schedule.cluster, pdl_if(schedule.pdl)}, stream);
  }

#ifdef __CUDACC__
  // They take the place of that warp's stages.
  __device__ static attention::Partials partials_at(char* own) {
    return {reinterpret_cast<float*>(own + Config::kSumsOffset), reinterpret_cast<float2*>(own + Config::kTopsOffset)};
  }

  __device__ static void leave_partials(attention::MmaWarp<Config>& warp, int rows) {
    if constexpr (Config::kFloat8) attention::CacheReader<Config, true>::restore_columns(warp.accumulators[0], warp.lane);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float2 top_and_total{warp.softmax[0].top[half], warp.softmax[0].whole_total(half)};
      if (const int row = half * 8 + warp.lane / 4; row < rows) {
        attention::store_partial<Config>(warp.problem.shape, partials_at(warp.shared), row, top_and_total, warp.accumulators[0], half, warp.lane);
      }
    }
  }

  __device__ static void combine(const Problem& problem, const attention::Tile<Config>& tile, char* shared, int rows, unsigned own_split) {
    constexpr unsigned kQuads = Config::kHeadDimV / 4;
    const int splits = problem.tiling.splits;
    for (unsigned warp = own_split; warp < Combine::warps_for(problem.shape, rows, splits); warp += splits) {
      const unsigned index = Combine::own_quad(warp, splits), row = index / kQuads;
      const auto place = problem.tiling.row(0, row);
      Combine::finish(problem, tile.sequence, tile.head + place.head, tile.query + place.query, index % kQuads, row < rows && place.head < tile.heads, splits, [&](unsigned split) {
        const auto theirs = partials_at(static_cast<char*>(__cluster_map_shared_rank(shared + split % kWarps * kWarpBytes, split / kWarps)));
        const float2 scalars = theirs.tops_and_totals[row];
        return attention::Partial{scalars.x, scalars.y, reinterpret_cast<const float4*>(theirs.accumulators)[index]};
      });
    }
  }

  // Brings a warp's first keys and values into L2 while the previous kernel drains. That kernel may yet change the lengths and
  // the pages, so they are only a guess, and must not stay in L1.
  __device__ static void prefetch(const Problem& problem, int batch, const typename Tiling::Place& place, unsigned split) {
    const auto& [arguments, shape, tiling, partials] = problem;
    attention::Sequence<Config> guess{batch, shape.seq_q, shape.seq_kv};
    if constexpr (Config::kKeyLengths) guess.keys = guess.within(__ldcg(arguments.lengths_kv_data + batch), 0, guess.keys);
    const auto tile = tiling.tile_at(shape, guess, place, split, tiling.splits, 0);
    const int end = min(tile.sequence.keys, tile.key + Config::kTileKeys), head = tiling.key_head_of(tile);
    for (int key = max(tile.last_key(), end - kPrefetchedKeys) + threadIdx.x % 32; key < end; key += 32) {
      int page = batch;
      if constexpr (Config::kPaged) page = __ldcg(arguments.page_table_data + batch * shape.table_stride + key / Config::kPageSize);
      if constexpr (Config::kPaged) if (unsigned(page) >= shape.pages) continue;
      const auto* k = Config::k(arguments, shape) + page * shape.k_batch_stride + head * shape.k_head_stride + guess.token_of(key) * shape.k_token_stride;
      const auto* v = Config::v(arguments, shape) + page * shape.v_batch_stride + head * shape.v_head_stride + guess.token_of(key) * shape.v_token_stride;
      for (int i = 0; i < Config::kHeadDim; i += 128 / sizeof *k) prefetch_line(k + i);
      for (int i = 0; i < Config::kHeadDimV; i += 128 / sizeof *v) prefetch_line(v + i);
    }
  }

  __device__ static void run(const Problem& problem) {
    extern __shared__ __align__(1024) char shared[];
    const auto& [arguments, shape, tiling, partials] = problem;
    const unsigned own = warp_index(), index = blockIdx.x * kWarps + own, split = index % tiling.splits;
    auto place = tiling.place_of(index / tiling.splits, tiling.rows);
    const int batch = place.key_head / shape.kv_heads;
    place.key_head %= shape.kv_heads;
    if constexpr (!Config::kVarlen) prefetch(problem, batch, place, split);
    wait_for_previous_kernel();
    const auto tile = tiling.tile_at(shape, attention::Sequence<Config>::at(arguments, shape, batch), place, split, tiling.splits, 0);
    if (!tile.steps) return;
    const int rows = tiling.pack * min(tiling.tile_queries, tile.sequence.queries - tile.query);
    attention::MmaWarp<Config> warp{problem, tile, shared + own * kWarpBytes, /*first_strip*/ 0, int(threadIdx.x % 32)};
    warp.take_steps();
    let_next_kernel_start();
    leave_partials(warp, rows);
    share_with_cluster();
    combine(problem, tile, shared, rows, split);
    meet_cluster();  // A block's shared memory must outlive the others' reads.
  }
#endif
};

}  // namespace cutlass_gen
