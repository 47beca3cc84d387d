// The tiled attention kernel's main loop.
#pragma once

#include "cutlass_gen_attention_store.cuh"

#ifdef __CUDACC__

namespace cutlass_gen::attention {

// Each step issues its own scores together with the previous step's weighted values, and runs its softmax while those
// are added. That holds from one tile to the next as well, so the tensor cores do not drain between tiles.
template <class Config>
struct Warp {
  const TmaProblem<Config>& problem;
  Shared<Config> shared;
  int warp, lane;

  int tiles = 0, key, steps_left;
  bool accumulates = false;
  Scorer<Config> scorer;
  Mask<Config> mask;
  Softmax<Config> softmax;
  Writer<Config> writer;

  __device__ const Tile<Config>& tile() const { return shared.notice(tiles); }

  // Each warp speaks for itself, because its wait does not cover the other warps of its warpgroup.
  template <class Ring>
  __device__ void release(Ring& ring, int stride = 1) const {
    if (lane == 0) ring.empty[ring.stage].arrive();
    stride == 1 ? ring.advance() : ring.skip(stride);
  }

  __device__ void await_turn() const {
    if constexpr (Config::kTurns) cutlass::arch::NamedBarrier::sync(256, kTurnBarriers + warp / 4);
  }
  __device__ void pass_turn() const {
    if constexpr (Config::kTurns) cutlass::arch::NamedBarrier::arrive(256, kTurnBarriers + (warp / 4 + 1) % Config::kWarpgroups);
  }

  __device__ bool begin_tile() {
    shared.queries.wait_until_full();
    // The shuffles tell the compiler that all lanes agree, so that it keeps descriptors in uniform registers.
    steps_left = __shfl_sync(~0u, tile().steps, 0);
    key = __shfl_sync(~0u, tile().key, 0);
    scorer.set(problem, tile(), warp, lane);
    mask.set(problem, tile(), warp, lane);
    softmax = {};
    return steps_left;
  }

  __device__ void issue_scores(Scores<Config>& scores) const {
    const uint64_t queries = tile_descriptor<kLineBytes>(shared.query_tile()), keys = tile_descriptor<kLineBytes>(shared.key_tile());
    shared.keys.wait_until_full();
    await_turn();
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < Config::kDepth / 16; ++i) {
      Config::ScoresWgmma::multiply(scores, queries + (i / 4 * kQueryPanelBytes + i % 4 * 32 >> 4), keys + (i / 4 * Config::kKeyPanelBytes + i % 4 * 32 >> 4), i);
    }
    wgmma_commit();
  }

  __device__ void issue_values(Accumulators<Config>& accumulators, const Weights<Config>& weights) {
    const uint64_t values = tile_descriptor<kLineBytes, Config::kKeyPanelBytes>(shared.value_tile());
    shared.values.wait_until_full();
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < Config::kTileKeys / 16; ++i) Config::ValuesWgmma::multiply(accumulators, weights + 4 * i, values + (i * 16 * kLineBytes >> 4), i || accumulates);
    wgmma_commit();
    accumulates = true;
  }

  __device__ void await_values(Accumulators<Config>& accumulators) {
    wgmma_wait<0>();
    pin(accumulators);
    release(shared.values);
  }

  // Its tile came with the keys.
  __device__ void add_copied_bias(Scores<Config>& scores) const {
    const auto row = problem.tiling.row(warp, lane % 16);
    const int line = (problem.bias_box.queries > 1 ? row.query * problem.bias_box.heads : 0) + (problem.bias_box.heads > 1 ? row.head : 0);
    const int first = swizzled<kLineBytes>(Config::kBiasAlongH || Config::kBiasAlongQ ? line : 0, lane / 16 * 16);
#pragma unroll
    for (int i = 0; i < Config::kTileKeys / 16; ++i) {
      uint32_t pairs[4];
      const char* address = shared.bias_tile() + i / 4 * Config::kBiasPanelBytes + (first ^ i % 4 * 32);
      cute::SM75_U32x4_LDSM_N::copy(*reinterpret_cast<const cute::uint128_t*>(address), pairs[0], pairs[1], pairs[2], pairs[3]);
      scale_and_bias<Config>(scores, i, problem.shape, pairs);
    }
  }

  __device__ void weigh(Scores<Config>& scores, float (&fade)[2]) {
    pin(scores);
    if (--steps_left == 0) release(shared.queries, Config::kWarpgroups);
    if constexpr (Config::kBiasRows == 0) release(shared.keys);
    scorer.apply(scores, key, lane);
    if constexpr (Config::kBiasRows > 0) add_copied_bias(scores), release(shared.keys);
    else scale_without_tile<Config>(scores, problem, tile(), key, warp, lane);
    if constexpr (Config::kWindow) mask.hide_before_the_window(scores, key, lane);
    if (key + Config::kTileKeys > mask.nearest_end) {
      softmax.update_masked(scores, rate_of<Config>(problem.shape), fade, mask, key, lane);
    } else {
      softmax.update(scores, rate_of<Config>(problem.shape), fade);
    }
    key -= Config::kTileKeys;
  }

  __device__ static void narrow(const Scores<Config>& scores, Weights<Config>& weights) {
#pragma unroll
    for (int i = 0; i < Config::kTileKeys / 4; ++i) weights[i] = pack<Weight<Config>>(scores[2 * i], scores[2 * i + 1]);
  }

  __device__ void step(Scores<Config>& scores, Weights<Config>& weights, Accumulators<Config>& accumulators, float (&fade)[2]) {
    issue_scores(scores);
    issue_values(accumulators, weights);
    pass_turn();
    wgmma_wait<1>();
    weigh(scores, fade);
    // This wait passes at once, but its branch keeps ptxas from moving the wait for the accumulators above the softmax.
    pin(scores);
    shared.values.wait_until_full();
    await_values(accumulators);
    narrow(scores, weights);
  }

  // Values past the sequence's end may be NaN, which a weight of zero would not cancel. Every warpgroup clears them all.
  __device__ void clear_values_past_the_end() const {
    const int valid = tile().sequence.keys - tile().key;
    if (valid >= Config::kTileKeys) return;
    shared.values.wait_until_full();
    for (int panel = 0; panel < Config::kWidthPanels; ++panel) {
      auto* chunks = reinterpret_cast<uint4*>(shared.value_tile() + panel * Config::kKeyPanelBytes);
      for (int i = valid * 8 + threadIdx.x % 128; i < Config::kTileKeys * 8; i += 128) chunks[i] = {};
    }
    cutlass::arch::fence_view_async_shared();
    cutlass::arch::NamedBarrier::sync(128, kClearingBarriers + warp / 4);
  }

  // Among packed sequences, those that decode fill only the first warpgroup's rows.
  __device__ bool has_rows() const { return !Config::kVarlen || __shfl_sync(~0u, problem.tiling.has_box(tile(), warp / 4), 0); }

  // Keeps in step with the other warpgroups, and leaves them the tensor cores.
  __device__ void skip_tile() {
#pragma unroll 1
    for (; steps_left; --steps_left) {
      shared.keys.wait_until_full();
      await_turn();
      pass_turn();
      __syncwarp();  // No lane may still be waiting when the stage is filled again.
      release(shared.keys);
      shared.values.wait_until_full();
      __syncwarp();
      release(shared.values);
    }
    release(shared.queries, Config::kWarpgroups);
    ++tiles;
  }

  // From the tile that has begun, up to one in which this warpgroup has no rows, which has then begun.
  __device__ void compute_run() {
    Scores<Config> scores;
    Weights<Config> weights;
    Accumulators<Config> accumulators;
    float fade[2];

    issue_scores(scores);
    pass_turn();
    wgmma_wait<0>();
    weigh(scores, fade);
    narrow(scores, weights);

    for (bool goes_on = true; goes_on; accumulates = false) {
      if constexpr (Config::kRagged && !Config::kGathers) clear_values_past_the_end();
#pragma unroll 1
      while (steps_left) {
        step(scores, weights, accumulators, fade);
        if (__any_sync(~0u, fade[0] != 1 || fade[1] != 1)) {
#pragma unroll
          for (int i = 0; i < Config::kWidth / 2; ++i) accumulators[i] *= fade[row_of(i)];
        }
        pin(accumulators);
      }
      const Softmax<Config> finished = softmax;
      ++tiles;
      goes_on = begin_tile() && has_rows();
      if (goes_on) {
        step(scores, weights, accumulators, fade);
      } else {
        issue_values(accumulators, weights);
        await_values(accumulators);
      }
      writer.store(problem, shared, shared.notice(tiles - 1), finished, accumulators, warp, lane);
    }
  }

  __device__ void compute_tiles() {
    shared.queries.skip(warp / 4);
    if (!begin_tile()) return;
    if (warp / 4 == Config::kWarpgroups - 1) pass_turn();
    do {
      if (has_rows()) compute_run();
      else skip_tile(), begin_tile();
    } while (Config::kVarlen && steps_left);
    if (lane == 0) cute::tma_store_wait<0>();
  }
};

}  // namespace cutlass_gen::attention
#endif
