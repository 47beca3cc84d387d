// The main loop of the direct kernels.
#pragma once

#include "cutlass_gen_gemm_inputs.cuh"
#include "cutlass_gen_gemm_tiles.cuh"

#ifdef __CUDACC__

namespace cutlass_gen {

// In their own headers, which only the operations that need them include.
template <class Config, class Left, class Right>
struct Int4Loop;
template <class Config, class B, bool Transposed, int Blocks>
struct BlockScales;

struct NoScales {
  template <class... Place>
  __device__ NoScales(const Place&...) {}
  template <int Columns>
  __device__ void turn_to(int) {}
  template <class T>
  __device__ T scaled(T sum, int, int) const { return sum; }
};

template <class Config, class B, bool Transposed, int Blocks>
using ScalesOf = std::conditional_t<Config::kBlockScaled, BlockScales<Config, B, Transposed, Blocks>, NoScales>;

// `Left` is the type of tile on the instruction's 64-row side, and `Right` that on its other side.
template <class Config, class Left, class Right>
struct MainLoop {
  using Step = typename Config::Inputs::Step;
  using Stages = Pipeline<Config::kStages>;
  using Accumulator = typename Config::Accumulator;
  static constexpr int kAccumulators = Right::kRows / 2;  // What a thread holds of 64 rows.
  static constexpr int kStageBytes = Left::kBytes + Right::kBytes;
  static constexpr bool kPromotes = Config::kPromotes || Config::Inputs::kInParts;
  static constexpr int kNextRows = 64 * 128 >> 4;  // Moves a descriptor on by 64 rows, in either layout.

  __device__ static void load(Stages& stages, char* tiles, const typename Config::Shape& shape, const Source& left, const Source& right, int first, int count) {
    const Left left_tile(shape, left);
    const Right right_tile(shape, right);
#pragma unroll 1
    for (Step step(shape, first); step.index < first + count; step.advance(shape), stages.advance()) {
      stages.wait_until_empty();
      uint64_t* barrier = stages.expect(Left::bytes(left) + Right::bytes(right));
      char* stage = tiles + stages.stage * kStageBytes;
      left_tile.load(step, stage, barrier);
      right_tile.load(step, stage + Left::kBytes, barrier);
    }
  }

  // Each warp speaks for itself, because its wait does not cover the other warps of its warpgroup.
  __device__ static void release(const Stages& stages, int stage, int lane) {
    if constexpr (constexpr int kCluster = Left::kSharers * Right::kSharers; kCluster > 1) {
      // Every block is told, not only those that load for this one. At the output's corner a block may be sent
      // nothing, and would then arrive a second time before a slower one has arrived at all.
      stages.empty[stage].arrive(lane, lane < kCluster);
    } else if (lane == 0) {
      stages.empty[stage].arrive();
    }
  }

  // The accumulators of an instruction that has only the first `Columns` of the tile.
  template <int Columns>
  __device__ static auto& first(Accumulator (&accumulators)[kAccumulators]) { return reinterpret_cast<Accumulator(&)[Columns / 2]>(accumulators); }

  // Issues `count` steps on the 64-row blocks from `first_block` on. Returns the last stage, which it has not released.
  template <class Wgmma, int Columns = Right::kRows, int Blocks, class Scales>
  __device__ static int multiply(Stages& stages, const char* tiles, int first_block, int count, int lane, Accumulator (&accumulators)[Blocks][kAccumulators], Scales& scales) {
    constexpr int kUsed = Columns / 2;
    int previous = 0;
    [[maybe_unused]] Accumulator of_step[kUsed];
    if constexpr (kPromotes) {
#pragma unroll
      for (int i = 0; i < Blocks * kUsed; ++i) accumulators[i / kUsed][i % kUsed] = 0;
    }
#pragma unroll 1
    for (int step = 0; step < count; ++step, stages.advance()) {
      const char* stage = tiles + stages.stage * kStageBytes;
      [[maybe_unused]] const uint64_t left = Left::descriptor(stage) + first_block * kNextRows, right = Right::descriptor(stage + Left::kBytes);
      stages.wait_until_full();
      if constexpr (kPromotes) {
        // The tensor cores truncate their sums, those of float8 to about 14 bits, so they start afresh at each step.
#pragma unroll
        for (int block = 0; block < Blocks; ++block) {
          if constexpr (Config::Inputs::kInParts) {
            Config::Inputs::template multiply<Wgmma, Left, Right>(of_step, stage, first_block + block, right);
          } else {
            wgmma_fence();
#pragma unroll
            for (int k = 0; k < kInstructionsInAStep; ++k) {
              Wgmma::multiply(of_step, left + block * kNextRows + k * Left::kNextK, right + k * Right::kNextK, k);
            }
          }
          wgmma_commit();
          if (block == 0) scales.template turn_to<Columns>(step);
          wgmma_wait<0>();
          pin(of_step);
          if (block == Blocks - 1 && step + 1 < count) release(stages, stages.stage, lane);
#pragma unroll
          for (int i = 0; i < kUsed; ++i) accumulators[block][i] += scales.scaled(of_step[i], block, i);
        }
      } else {
        wgmma_fence();
#pragma unroll
        for (int k = 0; k < kInstructionsInAStep; ++k) {
#pragma unroll
          for (int block = 0; block < Blocks; ++block) {
            Wgmma::multiply(first<Columns>(accumulators[block]), left + block * kNextRows + k * Left::kNextK, right + k * Right::kNextK, step | k);
          }
        }
        wgmma_commit();
        wgmma_wait<1>();
        if (step) release(stages, previous, lane);
      }
      previous = stages.stage;
    }
    return previous;
  }
};

template <class Config, class Left, class Right>
using LoopOf = std::conditional_t<Config::kInt4, Int4Loop<Config, Left, Right>, MainLoop<Config, Left, Right>>;

}  // namespace cutlass_gen
#endif
