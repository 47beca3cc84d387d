// The one thread of the tiled attention kernel that chooses tiles and loads them.
#pragma once

#include "cutlass_gen_attention_pipeline.cuh"

#ifdef __CUDACC__

namespace cutlass_gen::attention {

template <class Config>
struct Loader {
  const TmaProblem<Config>& problem;
  Shared<Config> shared;
  int dealt = 0;

  // Without a counter, tiles are dealt back and forth, which pairs long ones with short ones.
  __device__ unsigned next_index() {
    const unsigned round = dealt++;
    if (round && problem.schedule.counter) return gridDim.x + atomicAdd(problem.counter, 1);
    return round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
  }

  __device__ void choose(Tile<Config>& tile) {
    tile.steps = 0;
    for (unsigned index; !tile.steps && (index = next_index()) < problem.tiling.count;) {
      tile = problem.tiling.at(problem.arguments, problem.shape, index);
    }
  }

  __device__ int key_head_of(const Tile<Config>& tile) const { return unsigned(tile.head) / problem.tiling.group; }
  __device__ bool reads_keys_once() const { return problem.tiling.rows == 1 && problem.tiling.pack == problem.tiling.group; }

  // What is read once should not push anything else out of L2.
  template <int Panels, int PanelBytes>
  __device__ static void copy(const CUtensorMap& map, bool read_once, uint64_t* barrier, char* to, int column, int head, int token, int batch) {
    using Hint = cute::TMA::CacheHintSm90;
    const auto hint = uint64_t(read_once ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL);
#pragma unroll
    for (int panel = 0; panel < Panels; ++panel) {
      cute::SM90_TMA_LOAD_4D::copy(&map, barrier, hint, to + panel * PanelBytes, column + panel * kPanel, head, token, batch);
    }
  }

  // A tile with no keys is loaded from outside the tensor, which gives zeros.
  template <int Panels>
  __device__ void copy_keys_or_values(const CUtensorMap& map, uint64_t* barrier, char* to, const Tile<Config>& tile, int key) const {
    const int token = tile.sequence.keys ? tile.sequence.key_start + key : -Config::kTileKeys;
    copy<Panels, Config::kKeyPanelBytes>(map, reads_keys_once(), barrier, to, 0, key_head_of(tile), token, tile.tma_batch());
  }

  __device__ void load_keys(const Tile<Config>& tile, int key) {
    shared.keys.wait_until_empty();
    const int bias_bytes = Config::kBiasRows ? Config::kBiasPanels * problem.bias_box.heads * problem.bias_box.queries * kLineBytes : 0;
    uint64_t* barrier = shared.keys.expect(Config::kDepthPanels * Config::kKeyPanelBytes + bias_bytes);
    if constexpr (Config::kBiasRows > 0) {
      const typename Config::Shape& shape = problem.shape;
      constexpr bool kReadOnce = Config::kBiasAlongB && Config::kBiasAlongH && Config::kBiasAlongQ;
      copy<Config::kBiasPanels, Config::kBiasPanelBytes>(problem.bias, kReadOnce, barrier, shared.bias_tile(), key, shape.bias_head_stride ? tile.head : 0,
          shape.bias_query_stride ? tile.query : 0, shape.bias_batch_stride ? tile.sequence.batch : 0);
    }
    copy_keys_or_values<Config::kDepthPanels>(problem.k, barrier, shared.key_tile(), tile, key);
    shared.keys.advance();
  }

  __device__ void load_values(const Tile<Config>& tile, int key) {
    shared.values.wait_until_empty();
    copy_keys_or_values<Config::kWidthPanels>(problem.v, shared.values.expect(Config::kWidthPanels * Config::kKeyPanelBytes), shared.value_tile(), tile, key);
    shared.values.advance();
  }

  __device__ int first_token(const Tile<Config>& tile, int warpgroup) const {
    return tile.sequence.query_start + tile.query + warpgroup * problem.tiling.box_queries;
  }

  // After the last tile, this signals the slots without filling them.
  __device__ void load_queries(const Tile<Config>& tile) {
    const int bytes = Config::kDepthPanels * problem.tiling.box_queries * problem.tiling.pack * kLineBytes;
#pragma unroll 1
    for (int warpgroup = 0; warpgroup < Config::kWarpgroups; ++warpgroup, shared.queries.advance()) {
      shared.queries.wait_until_empty();
      uint64_t* barrier = shared.queries.expect(tile.steps ? bytes : 0);
      if (tile.steps) {
        copy<Config::kDepthPanels, kQueryPanelBytes>(problem.q, problem.tiling.splits == 1, barrier, shared.query_tile(), 0, tile.head, first_token(tile, warpgroup), tile.tma_batch());
      }
    }
  }

  __device__ void prefetch_queries(const Tile<Config>& tile) const {
#pragma unroll 1
    for (int box = 0; box < Config::kWarpgroups * Config::kDepthPanels; ++box) {
      cute::SM90_TMA_LOAD_4D::PREFETCH::copy(&problem.q, box % Config::kDepthPanels * kPanel, tile.head, first_token(tile, box / Config::kDepthPanels), tile.tma_batch());
    }
  }

  // Fills the time until the previous kernel ends. Keys that other blocks read too are left: many prefetches of one
  // line are very slow.
  __device__ void start_early() {
    constexpr int kStepsAhead = ceil_div(65536, (Config::kDepthPanels + Config::kWidthPanels) * Config::kKeyPanelBytes);
    Tile<Config>& tile = shared.notice(0);
    tile = problem.tiling.at(problem.arguments, problem.shape, next_index());
    prefetch_queries(tile);
#pragma unroll 1
    for (int step = 0; reads_keys_once() && step < min(tile.steps, kStepsAhead); ++step) {
      const auto prefetch = [&](const CUtensorMap& map, int panel) {
        cute::SM90_TMA_LOAD_4D::PREFETCH::copy(&map, panel * kPanel, key_head_of(tile), tile.key - step * Config::kTileKeys, tile.tma_batch());
      };
      for (int panel = 0; panel < Config::kDepthPanels; ++panel) prefetch(problem.k, panel);
      for (int panel = 0; panel < Config::kWidthPanels; ++panel) prefetch(problem.v, panel);
    }
    wait_for_previous_kernel();
  }

  __device__ void load_tiles() {
    if constexpr (Config::kRagged) {
      // Lengths come from memory, so nothing is known before the previous kernel has ended.
      wait_for_previous_kernel();
      choose(shared.notice(0));
    } else {
      start_early();
    }
    for (int n = 0;; ++n) {
      const Tile<Config>& tile = shared.notice(n);
      if (tile.steps) load_keys(tile, tile.key);
      load_queries(tile);
      if (!tile.steps) break;
#pragma unroll 1
      for (int left = tile.steps, key = tile.key; left; --left, key -= Config::kTileKeys) {
        if (left > 1) load_keys(tile, key - Config::kTileKeys);
        load_values(tile, key);
        // Late, so that a counter gives the tile to a block that is nearly free, yet in time to hide the latency.
        if (left == min(tile.steps, 3)) {
          Tile<Config>& next = shared.notice(n + 1);
          choose(next);
          if (next.steps) prefetch_queries(next);
        }
      }
    }
    let_next_kernel_start();
  }
};

}  // namespace cutlass_gen::attention
#endif
