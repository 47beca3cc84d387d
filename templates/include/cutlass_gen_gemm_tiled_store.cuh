// The tiled kernel's epilogue. Of every 64 rows a warp holds 16, and its strips leave through TMA.
#pragma once

#include "cutlass_gen_hopper.cuh"
#include "cutlass_gen_tile_epilogue.cuh"

#ifdef __CUDACC__
namespace cutlass_gen {

template <class Config, class Epilogue = TileEpilogue<Config, Config::Inputs::template B<Config::kTileN, 1>::kRun>>
struct TileWriter : Epilogue {
  using Output = typename Config::Output;
  using Accumulators = typename Epilogue::Accumulators;
  using Epilogue::at;

  const CUtensorMap* map;
  char* staging;
  int warp;
  int buffer = 0;  // Alternates across tiles too: a tile may have an odd number of strips.

  template <class Problem>
  __device__ TileWriter(const Problem& problem, char* staging, int warp, int lane) : Epilogue(problem, lane), map(&problem.out), staging(staging), warp(warp) {}

  __device__ void begin_tile(Place tile, int end_row, int first_block) { Epilogue::begin_at({tile.batch, tile.row + first_block * 64 + warp % 4 * 16, tile.column}, end_row); }

  __device__ void stage_matrices(const Accumulators& accumulators, int strip, char* lines) const {
#pragma unroll
    for (int i = 0; i < Epilogue::kWidth / 8; i += 2) {
      const auto p = Epilogue::results(accumulators, strip, i), q = Epilogue::results(accumulators, strip, i + 1);
      auto& line = *reinterpret_cast<cute::uint128_t*>(lines + Epilogue::offset_of(at.lane % 16, (i + at.lane / 16) * 8));
      cute::SM90_U32x4_STSM_N::copy(pack<Output>(p.x, p.y), pack<Output>(p.z, p.w), pack<Output>(q.x, q.y), pack<Output>(q.z, q.w), line);
    }
  }

  __device__ void store_tile(const Accumulators& accumulators) {
    if (Config::kGrouped && at.corner.row >= at.end_row()) return;
#pragma unroll
    for (int strip = 0; strip < Epilogue::kStrips; ++strip, buffer ^= 1) {
      if (strip + 1 < Epilogue::kStrips) Epilogue::fetch_strip(strip + 1);
      char* lines = staging + (warp * 2 + buffer) * 16 * Config::kStoreBytes;
      const Place first = at.corner_of(strip);
      if (!Config::kPlainStores && at.lane == 0) cute::tma_store_wait<1>();
      __syncwarp();
      if constexpr (sizeof(Output) == 2) stage_matrices(accumulators, strip, lines);
      else Epilogue::stage_strip(accumulators, strip, lines);
      if constexpr (!Config::kPlainStores) cute::tma_store_fence();
      __syncwarp();
      if constexpr (Config::kPlainStores) {
        Epilogue::template copy_strip<1>(lines, first);
      } else if (Config::kGrouped && first.row + 16 > at.end_row()) {  // TMA would overwrite the next group's rows.
        if constexpr (Config::kGrouped) Epilogue::template copy_strip<16 / sizeof(Output)>(lines, first);
        if (at.lane == 0) cute::tma_store_arrive();
      } else if (at.lane == 0) {
        cute::SM90_TMA_STORE_3D::copy(map, lines, first.column, first.row, Config::kGrouped ? 0 : first.batch);
        cute::tma_store_arrive();
      }
    }
  }
};

}  // namespace cutlass_gen
#endif
