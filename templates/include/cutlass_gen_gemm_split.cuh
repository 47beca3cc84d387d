// The direct GEMM for few tiles and a long k. The tiled kernel leaves the sums of each split in the workspace, and a
// second launch adds them in a fixed order.
#pragma once

#include "cutlass_gen_add_splits.cuh"
#include "cutlass_gen_gemm_tiled.cuh"

namespace cutlass_gen {

// Stores the accumulators as they are.
template <class Config>
struct PartialSums : Config {
  using Output = typename Config::Accumulator;
  using Value = Output;
  using Operands = List<>;
  using Scalars = List<>;
  static constexpr bool kGated = false, kPlainStores = false;

  __device__ static Value epilogue(Value acc) { return acc; }
};

template <class Config>
struct SplitGemm : TiledGemm<Config, PartialSums<Config>> {
  using Tiled = TiledGemm<Config, PartialSums<Config>>;
  using B = typename Tiled::B;

  struct Schedule {
    int raster_group, pdl, prefetch, splits;
  };

  static int launch(const typename Config::Arguments& arguments, const typename Config::Shape& shape, const Schedule& schedule, void* workspace, cudaStream_t stream) {
    const int stride = B::kHalves * round_up(shape.n, 64), width = B::kHalves * round_up(shape.n, B::kRun), splits = schedule.splits;
    const int64_t matrix = int64_t(shape.m) * stride;
    auto* partials = static_cast<typename Config::Accumulator*>(workspace);
    const typename Tiled::Problem problem{{}, {}, {}, arguments, shape, {schedule.raster_group, schedule.pdl, schedule.prefetch, 0, 0}, {}, 0, 0, splits};
    if (const int status = Tiled::template start<SplitGemm>(problem, partials, width, stride, matrix, partials + matrix * shape.batch * splits, stream)) return status;
    // Whatever came before the first launch, the second follows one of ours.
    return AddSplits<Config>::launch(arguments, shape, partials, splits, stride, B::kRun, Start::kPdl, stream);
  }
};

}  // namespace cutlass_gen
