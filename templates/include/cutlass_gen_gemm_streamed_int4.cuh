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
  static constexpr int kGroupStride = Scales::kHalves * Config::kN;

  StepCopier<Config, packed_bytes(Config::kK)> packed;
  const typename Config::Input* own_scales;  // A lane copies 8 scales or zero points of each step.

  __device__ static int own_group() { return threadIdx.x / 2 % Scales::kGroups; }
  __device__ static int own_column() { return threadIdx.x % 2 * (Config::kGated ? Config::kN : 8); }

  __device__ Int4Steps(const typename Config::Arguments& arguments, int unit, int step) : packed(arguments, unit, step), own_scales(arguments.b_scale_data) {
    if constexpr (Config::kZeroPoints) own_scales = threadIdx.x % 32 < 2 * Scales::kGroups ? own_scales : arguments.b_zero_data;
    own_scales += int64_t(own_group()) * kGroupStride + own_column();
  }

  // Scales that do not exist are zeros, so that the sums past k are too.
  __device__ void copy(char* stage) {
    const unsigned lane = threadIdx.x % 32, group = scale_group_of<Config>(packed.step * kStepK);
    const bool is_group = Config::kK % kStepK == 0 || group + own_group() < scale_groups<Config>(Config::kK);
    const bool is_column = Config::kGated || Config::kN % 16 == 0 || packed.column + own_column() < Config::kN;
    const Chunk chunk{reinterpret_cast<const char*>(own_scales + int64_t(group) * kGroupStride + packed.column), is_group && is_column};
    if (lane < Scales::kBytes / 16) copy_chunk(chunk, stage + StepTile::kBytes + 16 * lane);
    packed.copy(stage);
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
