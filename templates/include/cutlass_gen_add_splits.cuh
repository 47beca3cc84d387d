// Finishes a product whose splits of k have left their sums in the workspace. A fixed order gives the same bits on every run.
#pragma once

#include "cutlass_gen_epilogue.cuh"
#include "cutlass_gen_launch.cuh"

namespace cutlass_gen {

template <class Config>
struct AddSplits {
  static constexpr int kThreads = 128, kBlocksAtOnce = 0, kVector = Config::kVector;
  using Arguments = typename Config::Arguments;
  using Shape = typename Config::Shape;
  using Accumulator = typename Config::Accumulator;

  struct Problem {
    Arguments arguments;
    Shape shape;
    const Accumulator* partials;
    int splits, stride;
    Divisor m, n, run;
  };

  // The partial sums are [batch, splits, m, stride]. In a gated product's rows, runs of gates and of ups take turns.
  static int launch(const Arguments& arguments, const Shape& shape, const Accumulator* partials, int splits, int stride, int run, Start start, cudaStream_t stream) {
    const int blocks = ceil_div(shape.batch * shape.m * shape.n / kVector, kThreads);
    return enqueue<AddSplits>({arguments, shape, partials, splits, stride, shape.m, shape.n, run}, {blocks, 0, 1, start}, stream);
  }

#ifdef __CUDACC__
  using Epilogue = VectorEpilogue<Config, kVector>;

  __device__ static auto total(const Problem& problem, Place place, int column) {
    constexpr int kInFlight = 8;
    const int64_t next = int64_t(problem.shape.m) * problem.stride;
    const Accumulator* from = problem.partials + place.batch * problem.splits * next + int64_t(place.row) * problem.stride + column;
    typename Epilogue::Accumulators sum{};
    for (int left = problem.splits; left > 0; left -= kInFlight) {
      typename Epilogue::Accumulators parts[kInFlight] = {};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i, from += next) {
        if (i < left) parts[i] = load<kVector>(from);
      }
#pragma unroll
      for (const auto& part : parts) Epilogue::add(sum, part);
    }
    return sum;
  }

  __device__ static void run(const Problem& problem) {
    const unsigned index = (blockIdx.x * kThreads + threadIdx.x) * kVector, line = index / problem.n;
    const Place place{int(line / problem.m), int(line % problem.m), int(index % problem.n)};
    wait_for_previous_kernel();
    let_next_kernel_start();
    if (place.batch >= problem.shape.batch) return;
    if constexpr (Config::kGated) {
      const int gate = place.column + place.column / problem.run * problem.run.value;
      Epilogue::store(problem.arguments, problem.shape, place, total(problem, place, gate), total(problem, place, gate + problem.run.value));
    } else {
      Epilogue::store(problem.arguments, problem.shape, place, total(problem, place, place.column));
    }
  }
#endif
};

}  // namespace cutlass_gen
