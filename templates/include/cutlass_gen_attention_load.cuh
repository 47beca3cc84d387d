// The part of the tiled attention kernel that chooses tiles and loads them. One thread does that where it can, and
// page tables and balancing take a warp. Whatever that warp issues delays the warps that multiply beside it, so more
// work than that is spread over two teams of two warps.
#pragma once

#include "cutlass_gen_attention_balance.cuh"
#include "cutlass_gen_attention_sources.cuh"

#ifdef __CUDACC__

namespace cutlass_gen::attention {

// One warp also chooses the tiles and loads the queries.
template <class Config, class Source>
struct Loader {
  const TmaProblem<Config>& problem;
  Shared<Config> shared;
  bool chooses;
  Source source;
  int dealt = 0;
  Balance<Config> balance;

  // Without a counter, tiles are dealt back and forth, which pairs long ones with short ones.
  __device__ unsigned next_index() {
    const unsigned round = dealt++;
    if (round && problem.schedule.counter) {
      if constexpr (Config::kLoaderThreads == 1) return gridDim.x + atomicAdd(problem.counter, 1);
      else return gridDim.x + __shfl_sync(~0u, threadIdx.x % 32 ? 0 : atomicAdd(problem.counter, 1), 0);
    }
    return round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
  }

  __device__ Tile<Config> next_tile() {
    if constexpr (Config::kBalanced) {
      return balance.tile_at(problem, next_index());
    } else {
      for (unsigned index; (index = next_index()) < problem.tiling.count;) {
        if (const Tile<Config> tile = problem.tiling.at(problem.arguments, problem.shape, index); tile.steps) return tile;
      }
      return {};
    }
  }

  __device__ void choose(Tile<Config>& notice) {
    if (!chooses) return;
    const Tile<Config> tile = next_tile();
    source.expect(problem, tile);
    if (leads<Config>()) {
      notice = tile;
      prefetch_queries(notice);
    }
    if constexpr (Config::kLoaderThreads > 1) __syncwarp();
  }

  __device__ int first_token(const Tile<Config>& tile, int warpgroup) const {
    return tile.sequence.query_start + tile.query + warpgroup * problem.tiling.box_queries;
  }

  __device__ bool needs_queries(const Tile<Config>& tile, int warpgroup) const { return tile.steps && (!Config::kVarlen || problem.tiling.has_box(tile, warpgroup)); }

  // It also signals the slots that it does not fill.
  __device__ void load_queries(const Tile<Config>& tile) {
    const int bytes = Config::kDepthPanels * problem.tiling.box_queries * problem.tiling.pack * kLineBytes;
#pragma unroll 1
    for (int warpgroup = 0; warpgroup < Config::kWarpgroups; ++warpgroup, shared.queries.advance()) {
      shared.queries.wait_until_empty();
      if (!leads<Config>()) continue;
      uint64_t* barrier = shared.queries.expect(needs_queries(tile, warpgroup) ? bytes : 0);
      if (needs_queries(tile, warpgroup)) {
        copy_panels<Config::kDepthPanels, kQueryPanelBytes>(problem.q, tile.partial < 0, barrier, shared.query_tile(), 0, tile.head, first_token(tile, warpgroup), tile.tma_batch());
      }
    }
  }

  __device__ void prefetch_queries(const Tile<Config>& tile) const {
#pragma unroll 1
    for (int box = 0; box < Config::kWarpgroups * Config::kDepthPanels && needs_queries(tile, box / Config::kDepthPanels); ++box) {
      cute::SM90_TMA_LOAD_4D::PREFETCH::copy(&problem.q, box % Config::kDepthPanels * kPanel, tile.head, first_token(tile, box / Config::kDepthPanels), tile.tma_batch());
    }
  }

  // Fills the time until the previous kernel ends. Keys that other blocks read too are left: many prefetches of one
  // line are very slow.
  __device__ void prefetch_keys(const Tile<Config>& tile) const {
    constexpr int kStepsAhead = ceil_div(65536, (Config::kDepthPanels + Config::kWidthPanels) * Config::kKeyPanelBytes);
#pragma unroll 1
    for (int step = 0; problem.tiling.reads_keys_once(tile) && step < min(tile.steps, kStepsAhead); ++step) {
      const auto prefetch = [&](const CUtensorMap& map, int panel) {
        cute::SM90_TMA_LOAD_4D::PREFETCH::copy(&map, panel * kPanel, problem.tiling.key_head_of(tile), tile.key - step * Config::kTileKeys, tile.tma_batch());
      };
      for (int panel = 0; panel < Config::kDepthPanels; ++panel) prefetch(problem.k, panel);
      for (int panel = 0; panel < Config::kWidthPanels; ++panel) prefetch(problem.v, panel);
    }
  }

  __device__ void load_tiles() {
    if (Config::kBalanced && chooses) prefetch_indices(problem);
    // Where lengths come from memory, nothing is known before the previous kernel has ended.
    if constexpr (Config::kRagged) wait_for_previous_kernel();
    if (Config::kBalanced && chooses) balance.weigh(problem);
    choose(shared.notice(0));
    if constexpr (!Config::kRagged && !Config::kGathers) prefetch_keys(shared.notice(0));
    if constexpr (!Config::kRagged) wait_for_previous_kernel();

    for (int n = 0;; ++n) {
      if constexpr (Config::kTeams) cutlass::arch::NamedBarrier::sync(2 * kTeamThreads, kTeamsBarrier);
      const Tile<Config>& tile = shared.notice(n);
      if (tile.steps) source.begin(problem, tile, chooses), source.load_keys(problem, shared, tile, tile.key);
      if (chooses) load_queries(tile);
      if (!tile.steps) break;
#pragma unroll 1
      for (int left = tile.steps, key = tile.key; left; --left, key -= Config::kTileKeys) {
        if (left > 1) source.load_keys(problem, shared, tile, key - Config::kTileKeys);
        source.load_values(problem, shared, tile, key);
        // Late, so that a counter gives the tile to a block that is nearly free, yet in time to hide the latency.
        if (left == min(tile.steps, 3)) choose(shared.notice(n + 1));
      }
    }
    let_next_kernel_start();
    if constexpr (Config::kGathers) await_own_copies();
  }
};

// For the warps of the loading warpgroup.
template <class Config>
__device__ inline void load_tiles(const TmaProblem<Config>& problem, const Shared<Config>& shared, int warp) {
  if constexpr (Config::kTeams) {
    using Keys = std::conditional_t<Config::kGathers, GatheringSource<Config, false>, TmaSource<Config, true, false>>;
    using Values = std::conditional_t<Config::kGathers, GatheringSource<Config, true>, TmaSource<Config, false, true>>;
    // The last warp has the least else to do: the fewest boxes, and of float8 what is quicker to widen.
    if (warp < 2) Loader<Config, Keys>{problem, shared, false, {warp}}.load_tiles();
    else if (warp == 2) Loader<Config, Values>{problem, shared, false, {0}}.load_tiles();
    else Loader<Config, Values>{problem, shared, true, {1}}.load_tiles();
  } else if (warp == 0 && (Config::kLoaderThreads > 1 || cute::elect_one_sync())) {
    Loader<Config, TmaSource<Config, true, true>>{problem, shared, true, {0}}.load_tiles();
  }
}

}  // namespace cutlass_gen::attention
#endif
