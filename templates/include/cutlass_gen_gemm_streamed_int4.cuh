// 4-bit weights in a streamed product. Only the zero point is subtracted from them, and each group's sums are scaled.
#pragma once

#include "cutlass_gen_gemm_streamed_weights.cuh"
#include "cutlass_gen_int4.cuh"

namespace cutlass_gen {

template <class Config>
struct Int4Steps {
  static constexpr int kStepK = 256;
  using Scales = ScaleTile<Config, 16, kStepK>;
  static constexpr int kStageBytes = StepTile::kBytes + round_up(Scales::kBytes, 128), kRuns = kStepK / kInt4Run / Scales::kGroups;

  // A lane copies 8 scales or zero points. Those that do not exist are zeros, so that the sums past k are too.
  __device__ static void copy(const typename Config::Arguments& arguments, int unit, int step, char* stage) {
    copy_step<Config, packed_bytes(Config::kK)>(arguments, unit, step, stage);
    const unsigned lane = threadIdx.x % 32, half = lane % 2, group = scale_group_of<Config>(step * kStepK) + lane / 2 % Scales::kGroups;
    const auto* data = arguments.b_scale_data;
    if constexpr (Config::kZeroPoints) data = lane < 2 * Scales::kGroups ? data : arguments.b_zero_data;
    const int column = unit * kUnitColumns<Config> + (Config::kGated ? 0 : 8 * half);
    data += (int64_t(group) * Scales::kHalves + (Config::kGated ? half : 0)) * Config::kN + column;
    const Chunk chunk{reinterpret_cast<const char*>(data), group < scale_groups<Config>(Config::kK) && column < Config::kN};
    if (lane < Scales::kBytes / 16) copy_chunk(chunk, stage + StepTile::kBytes + 16 * lane);
  }

  __device__ static void multiply(const char* stage, const char* rows, float (&sums)[4]) {
    const int lane = threadIdx.x % 32;
    const FragmentReader<StepTile, true, true> reader(0, 0, lane);
    Fragment words;  // Of two runs: the upper row's, then the lower's.
#pragma unroll
    for (int group = 0; group < Scales::kGroups; ++group) {
      Recentrer<Config> recentrer;
      recentrer.read(stage + StepTile::kBytes + group * Scales::kGroupBytes + Scales::offset_of(0, lane));
      float of_group[2][4] = {};
#pragma unroll
      for (int run = group * kRuns; run < (group + 1) * kRuns; ++run) {
        if (run % 2 == 0) reader.read(stage, 0, run / 2, words);
        Fragment right;
        read_rows(rows + run * 2 * kInt4Run, right);
#pragma unroll
        for (int slice = 0; slice < 2; ++slice) {
          Fragment left;
#pragma unroll
          for (int i = 0; i < 4; ++i) left[i] = recentrer.weights(words[run % 2 * 2 + i % 2], i % 2, 2 * slice + i / 2);
          mma<typename Config::Input>(of_group[slice], left, right, slice);
        }
      }
      const float2 factors = recentrer.factors();
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i] += (of_group[0][i] + of_group[1][i]) * ((i < 2 ? factors.x : factors.y) * Recentrer<Config>::kShrink);
    }
  }
};

}  // namespace cutlass_gen
