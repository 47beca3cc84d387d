// How the tiled attention kernel's results leave: through TMA, from registers, or by way of the workspace.
#pragma once

#include "cutlass_gen_attention_pipeline.cuh"
#include "cutlass_gen_attention_splits.cuh"

#ifdef __CUDACC__

namespace cutlass_gen::attention {

template <class Config>
struct Writer {
  static constexpr int kBuffers = Config::kStoreBuffers, kBufferBytes = 16 * kLineBytes;
  int buffer = 0;  // Alternates across tiles too: a tile may have an odd number of panels.

  // The warp stores its 16 rows a panel at a time through its own buffers, so it never waits for another warp.
  __device__ void store_panels(const TmaProblem<Config>& problem, const Tile<Config>& tile, int query, const Accumulators<Config>& accumulators, const float (&factor)[2], char* buffers, int lane) {
#pragma unroll
    for (int panel = 0; panel < Config::kWidthPanels; ++panel, buffer = (buffer + 1) % kBuffers) {
      char* staging = buffers + buffer * kBufferBytes;
      if (lane == 0) cute::tma_store_wait<kBuffers - 1>();
      __syncwarp();
#pragma unroll
      for (int i = 0; i < min(kPanel, Config::kWidth - panel * kPanel) / 16; ++i) {
        const auto pair = [&](int j) {
          const int index = panel * 32 + i * 8 + j * 2;
          return pack<typename Config::Element>(accumulators[index] * factor[j % 2], accumulators[index + 1] * factor[j % 2]);
        };
        auto& line = *reinterpret_cast<cute::uint128_t*>(staging + swizzled<kLineBytes>(lane % 16, i * 32 + lane / 16 * 16));
        cute::SM90_U32x4_STSM_N::copy(pair(0), pair(1), pair(2), pair(3), line);
      }
      cute::tma_store_fence();
      __syncwarp();
      if (lane == 0) {
        cute::SM90_TMA_STORE_4D::copy(&problem.out, staging, panel * kPanel, tile.head, tile.sequence.query_start + query, tile.tma_batch());
        cute::tma_store_arrive();
      }
    }
  }

  __device__ void store(const TmaProblem<Config>& problem, const Shared<Config>& shared, const Tile<Config>& tile, const Softmax<Config>& softmax, const Accumulators<Config>& accumulators, int warp, int lane) {
    const typename Config::Shape& shape = problem.shape;
    const float total[2] = {softmax.whole_total(0), softmax.whole_total(1)};
    if (tile.partial >= 0) return store_partials(problem, tile, softmax.top, total, accumulators, warp, lane);

    float factor[2];
    finish_rows(problem, tile, softmax.top, total, factor, warp, lane);
    if constexpr (kBuffers > 0) {
      // TMA takes whole queries, and stops only at the end of the tensor, not of a packed sequence.
      const int heads = problem.tiling.pack, first_query = tile.query + problem.tiling.row(warp, 0).query;
      if (heads <= 16 && (heads & (heads - 1)) == 0 && tile.heads == heads &&
          (!Config::kVarlen || first_query + (16 * problem.tiling.pack_reciprocal >> 16) <= tile.sequence.queries)) {
        return store_panels(problem, tile, first_query, accumulators, factor, shared.staging() + warp * kBuffers * kBufferBytes, lane);
      }
    }
    for_own_rows(problem, tile, warp, lane, [&](int half, int head, int query) {
      auto* pairs = reinterpret_cast<uint32_t*>(tile.sequence.out_at(problem.arguments, shape, head, query)) + lane % 4;
#pragma unroll
      for (int i = 0; i < Config::kWidth / 8; ++i) {
        if (exists<Config>(shape, i)) pairs[4 * i] = pack<typename Config::Element>(accumulators[4 * i + 2 * half] * factor[half], accumulators[4 * i + 2 * half + 1] * factor[half]);
      }
    });
  }
};

}  // namespace cutlass_gen::attention
#endif
