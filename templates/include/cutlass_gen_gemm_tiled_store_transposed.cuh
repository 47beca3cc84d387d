// The tiled kernel's epilogue, where the instruction's rows are the output's columns.
// Of every 64 columns a warp holds 16. Of every 8 rows, a thread holds a pair in column lane / 4 and a pair 8 columns on.
// In a gated product those are the gate's and the up projection's sums for one column.
// A warpgroup turns strips of 64 columns round in its two buffers, and each warp then stores 16 rows.
#pragma once

#include "cutlass_gen_epilogue.cuh"
#include "cutlass_gen_hopper.cuh"

#ifdef __CUDACC__

namespace cutlass_gen {

// Only an operand that is the same down a column is kept. The others are read as they are needed.
template <class Operand, int Blocks>
struct HeldColumns {
  typename Operand::Element columns[Blocks][2];
};

template <class Config, class = typename Config::Operands>
struct TransposedTileWriter;

template <class Config, class... Operands>
struct TransposedTileWriter<Config, List<Operands...>> : HeldColumns<Operands, Config::kRowBlocks>... {
  using Output = typename Config::Output;
  static constexpr int kTileM = Config::kTileM, kRowBlocks = Config::kRowBlocks, kStoreRows = kTileM % 16 ? 8 : 16;
  static constexpr int kWidth = Config::kGated ? 32 : 64, kLineBytes = kWidth * sizeof(Output);
  static constexpr int kStripRows = Config::kStoreBytes / 2, kStripsDown = ceil_div(kTileM, kStripRows);
  using Accumulators = typename Config::Accumulator[kRowBlocks][kTileM / 2];

  const typename Config::Arguments& arguments;
  const typename Config::Shape& shape;
  const CUtensorMap* map;
  char* staging;
  int warp, lane;
  int buffer = 0;  // Alternates across tiles too: a tile may have an odd number of strips.
  Place corner;    // Of this warpgroup's first strip.
  int height;      // Of a grouped product's tile.

  template <class Problem>
  __device__ TransposedTileWriter(const Problem& problem, char* staging, int warp, int lane)
      : arguments(problem.arguments), shape(problem.shape), map(&problem.out), staging(staging), warp(warp), lane(lane) {}

  // Places outside the output are moved inside it; TMA drops their results.
  __device__ Place place_of(int block, int index) const {
    const int row = corner.row + index / 4 * 8 + lane % 4 * 2 + index % 2;
    const int column = corner.column + block * kWidth + warp % 4 * (kWidth / 4) + index / 2 % 2 * 8 + lane / 4;
    return {corner.batch, min(row, shape.m - 1), min(column, shape.n - 1)};
  }

  template <class Operand>
  __device__ void request(int block) {
    if constexpr (Operand::kHasRows) {
      for (int row = corner.row + warp % 4 * 32 + lane; row < min(corner.row + kTileM, shape.m); row += 128) {
        prefetch_line(Operand::address(arguments, shape, {corner.batch, row, min(corner.column + block * kWidth, shape.n - 1)}));
      }
    } else {
      for (int half = 0; half < kWidth / 32; ++half) HeldColumns<Operand, kRowBlocks>::columns[block][half] = *Operand::address(arguments, shape, place_of(block, 2 * half));
    }
  }

  template <class Operand>
  __device__ auto value(int block, int index) const {
    if constexpr (Operand::kHasRows) return *Operand::address(arguments, shape, place_of(block, index));
    else return HeldColumns<Operand, kRowBlocks>::columns[block][index / 2 % 2];
  }

  // Operands are requested before the products, which then hide the latency.
  __device__ void begin_tile(Place tile, int end_row, int first_block) {
    corner = {tile.batch, tile.row, tile.column + first_block * kWidth}, height = end_row - tile.row;
#pragma unroll
    for (int block = 0; block < kRowBlocks; ++block) (request<Operands>(block), ...);
  }

  __device__ void fetch_strip(int) {}

  __device__ float result(const Accumulators& accumulators, int block, int index) const {
    const auto finish = [&](auto... sums) { return epilogue_of<Config>(arguments, typename Config::Scalars(), sums..., value<Operands>(block, index)...); };
    if constexpr (Config::kGated) return finish(accumulators[block][index], accumulators[block][index + 2]);
    else return finish(accumulators[block][index]);
  }

  __device__ void store_tile(const Accumulators& accumulators) {
#pragma unroll
    for (int strip = 0; strip < kRowBlocks * kStripsDown; ++strip, buffer ^= 1) {
      const int block = strip % kRowBlocks, top = strip / kRowBlocks * kStripRows, rows = min(kStripRows, kTileM - top);
      if (Config::kGrouped && top >= height) break;
      char* lines = staging + (warp / 4 * 2 + buffer) * kStripRows * kLineBytes;
      uint32_t pairs[kStripRows / 4] = {};
#pragma unroll
      for (int i = 0; i < kStripRows / 4; ++i) {
        if (4 * i >= rows || (Config::kGated && i % 2)) continue;
        pairs[i] = pack<Output>(result(accumulators, block, top / 2 + 2 * i), result(accumulators, block, top / 2 + 2 * i + 1));
      }
#pragma unroll
      for (int i = 0; i < kStripRows / 16; ++i) {
        if (16 * i >= rows) continue;
        const int offset = Config::kGated ? swizzled<kLineBytes>(i * 16 + lane % 16, warp % 4 * 16)
                                          : swizzled<kLineBytes>(i * 16 + lane / 16 * 8 + lane % 8, warp % 4 * 32 + lane / 8 % 2 * 16);
        auto& line = *reinterpret_cast<cute::uint128_t*>(lines + offset);
        if constexpr (Config::kGated) cute::SM90_U16x4_STSM_T::copy(pairs[4 * i], pairs[4 * i + 2], line);
        else cute::SM90_U16x8_STSM_T::copy(pairs[4 * i], pairs[4 * i + 1], pairs[4 * i + 2], pairs[4 * i + 3], line);
      }
      cute::tma_store_fence();
      // Past the barrier this strip is whole, and the other buffer is free for the next.
      if (lane == 0) cute::tma_store_wait<0>();
      __syncwarp();
      cutlass::arch::NamedBarrier::sync(128, 2 + warp / 4);
      if (lane == 0) {
#pragma unroll
        for (int box = 0; box < 16 / kStoreRows; ++box) {
          const int own = warp % 4 * 16 + box * kStoreRows;
          if (own >= rows || (Config::kGrouped && top + own + kStoreRows > height)) continue;
          cute::SM90_TMA_STORE_3D::copy(map, lines + own * kLineBytes, corner.column + block * kWidth, corner.row + top + own, Config::kGrouped ? 0 : corner.batch);
        }
        cute::tma_store_arrive();
      }
      if constexpr (Config::kGrouped) copy_last_rows(*this, lines, top, corner.column + block * kWidth);  // In the grouped kernel's header.
    }
  }
};

}  // namespace cutlass_gen
#endif
