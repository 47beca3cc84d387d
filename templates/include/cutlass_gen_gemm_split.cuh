// The direct GEMM for few tiles and a long k. The tiled kernel leaves the sums of each split in the workspace, and a
// second launch adds them in a fixed order.
#pragma once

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
struct AddSplits {
  static constexpr int kThreads = 128, kBlocksAtOnce = 0, kVector = Config::kVector;
  using B = typename TiledGemm<Config>::B;

  struct Problem {
    typename Config::Arguments arguments;
    typename Config::Shape shape;
    const typename Config::Accumulator* partials;  // [batch, splits, m, stride]
    int splits, stride;
  };

#ifdef __CUDACC__
  using Epilogue = VectorEpilogue<Config, kVector>;

  __device__ static auto total(const Problem& problem, Place place, int column) {
    constexpr int kInFlight = 12;
    const int64_t next = int64_t(problem.shape.m) * problem.stride;
    const auto* first = problem.partials + place.batch * problem.splits * next + int64_t(place.row) * problem.stride + column;
    typename Epilogue::Accumulators sum{};
    for (int split = 0; split < problem.splits; split += kInFlight) {
      typename Epilogue::Accumulators parts[kInFlight] = {};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (split + i < problem.splits) parts[i] = load<kVector>(first + (split + i) * next);
      }
#pragma unroll
      for (const auto& part : parts) Epilogue::add(sum, part);
    }
    return sum;
  }

  __device__ static void run(const Problem& problem) {
    const auto& shape = problem.shape;
    const unsigned index = (blockIdx.x * kThreads + threadIdx.x) * kVector, line = index / shape.n;
    const Place place{int(line / shape.m), int(line % shape.m), int(index % shape.n)};
    wait_for_previous_kernel();
    let_next_kernel_start();
    if (place.batch >= shape.batch) return;
    const int column = B::row_for(place.column);
    if constexpr (Config::kGated) Epilogue::store(problem.arguments, shape, place, total(problem, place, column), total(problem, place, column + B::kRun));
    else Epilogue::store(problem.arguments, shape, place, total(problem, place, column));
  }
#endif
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
    const typename Tiled::Problem problem{{}, {}, {}, arguments, shape, {schedule.raster_group, schedule.pdl, schedule.prefetch, 0}, {}, splits};
    if (const int status = Tiled::template start<SplitGemm>(problem, partials, width, stride, matrix, partials + matrix * shape.batch * splits, stream)) return status;
    const int blocks = ceil_div(shape.batch * shape.m * shape.n / Config::kVector, AddSplits<Config>::kThreads);
    return enqueue<AddSplits<Config>>({arguments, shape, partials, splits, stride}, {blocks, 0, 1, Start::kPdl}, stream);
  }
};

}  // namespace cutlass_gen
