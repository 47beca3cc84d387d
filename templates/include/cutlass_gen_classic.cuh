// A kernel round one of CUTLASS's classic main loops, `Config::Loop`, with any epilogue and with split-K.
// For a gated product a block runs the loop once for each half of b, so it has the plain product's tiles.
#pragma once

#include "cutlass_gen_add_splits.cuh"
#include "cutlass_gen_cutlass_types.cuh"

#include <cutlass/gemm/gemm.h>
#include <cutlass/epilogue/thread/linear_combination.h>
#include <cutlass/epilogue/threadblock/epilogue_with_visitor.h>

namespace cutlass_gen {

// It only picks the layout in which CUTLASS passes accumulators through shared memory.
template <class Config>
using StockOutput = cutlass::epilogue::thread::LinearCombination<typename Config::Staged, Config::kVector, typename Config::Accumulator, typename Config::Accumulator>;

template <class Config>
constexpr int kHalvesOfB = Config::kGated ? 2 : 1;

template <class Config>
struct ClassicGemm {
  using Arguments = typename Config::Arguments;
  using Shape = typename Config::Shape;
  using Accumulator = typename Config::Accumulator;
  using Loop = typename Config::template Loop<Config>;
  using Stock = typename Loop::Stock;
  using OutputIterator = typename Stock::Epilogue::OutputTileIterator;
  static constexpr int kTileM = Config::Tile::kM, kTileN = Config::Tile::kN, kVector = Config::kVector;
  static constexpr int kThreads = Stock::kThreadCount, kBlocksAtOnce = 0;
  using Accumulators = Vector<Accumulator, kVector>;
  // A thread's gates, for each step of the epilogue. They wait in local memory, and leave the registers to the second loop.
  using Gates = Accumulators[OutputIterator::kIterations][Loop::Mma::FragmentC::kElements / (OutputIterator::kIterations * kVector)];

  // CUTLASS passes the accumulators through shared memory and hands them over a few columns at a time.
  struct Visitor {
    static constexpr int kElementsPerAccess = kVector, kIterations = OutputIterator::kIterations;

    const Arguments& arguments;
    const Shape& shape;
    Accumulator* partials;
    Gates& gates;
    int batch, split, splits, half;
    OutputIterator position;

    __device__ void visit(int step, int, int, int fragment, const cutlass::Array<Accumulator, kVector>& values) {
      const cutlass::MatrixCoord at = position.thread_start() + OutputIterator::ThreadMap::iteration_offset(fragment);
      if (at.row() >= shape.m || at.column() >= shape.n) return;
      const Place place{batch, at.row(), at.column()};
      Accumulators accumulators;
#pragma unroll
      for (int i = 0; i < kVector; ++i) accumulators.at[i] = values[i];
      if (partials) {
        const int64_t line = (int64_t(place.batch) * splits + split) * shape.m + place.row;
        *reinterpret_cast<Accumulators*>(partials + (line * kHalvesOfB<Config> + half) * shape.n + place.column) = accumulators;
      } else if constexpr (!Config::kGated) {
        VectorEpilogue<Config, kVector>::store(arguments, shape, place, accumulators);
      } else if (half == 0) {
        gates[step][fragment] = accumulators;
      } else {
        VectorEpilogue<Config, kVector>::store(arguments, shape, place, gates[step][fragment], accumulators);
      }
    }
    __device__ void end_step(int) { ++position; }

    __device__ void begin_epilogue() {}
    __device__ void begin_step(int) {}
    __device__ void begin_row(int) {}
    __device__ void end_row(int) {}
    __device__ void end_epilogue() {}
  };

  using Epilogue = typename cutlass::epilogue::threadblock::EpilogueWithVisitorFromExistingEpilogue<
      Visitor, typename Stock::Epilogue, Config::kUnrollsEpilogue>::Epilogue;

  union SharedMemory {
    typename Loop::Mma::SharedStorage main_loop;
    typename Epilogue::SharedStorage epilogue;
  };
  static_assert(sizeof(SharedMemory) <= Config::kSharedLimit, "too much shared memory for this architecture");

  struct Schedule {
    int splits;
  };

  struct Problem {
    Arguments arguments;
    Shape shape;
    Loop loop;
    int splits;
    Accumulator* partials;
  };

  static int launch(const Arguments& arguments, const Shape& shape, const Schedule& schedule, void* workspace, cudaStream_t stream) {
    if (const int status = prepare<ClassicGemm>(sizeof(SharedMemory))) return status;
    const int splits = schedule.splits;
    auto* partials = splits > 1 ? static_cast<Accumulator*>(workspace) : nullptr;
    const int64_t tiles = int64_t(shape.batch) * ceil_div(shape.m, kTileM) * ceil_div(shape.n, kTileN);
    const int status = enqueue<ClassicGemm>({arguments, shape, Loop(shape, splits), splits, partials}, {tiles * splits, sizeof(SharedMemory)}, stream);
    if (status || !partials) return status;
    return AddSplits<Config>::launch(arguments, shape, partials, splits, kHalvesOfB<Config> * shape.n, shape.n, Start::kInOrder, stream);
  }

  // Blocks go column by column within raster groups of rows, so that neighbours share operands in L2.
  __device__ static Place tile_at(const Shape& shape, int index) {
    constexpr int kGroup = 8;
    const int rows = ceil_div(shape.m, kTileM), columns = ceil_div(shape.n, kTileN);
    const int batch = index / (rows * columns), in_batch = index % (rows * columns);
    const int first_row = in_batch / columns / kGroup * kGroup, height = min(kGroup, rows - first_row);
    const int in_group = in_batch - first_row * columns;
    return {batch, (first_row + in_group % height) * kTileM, in_group / height * kTileN};
  }

  // By value, so that nvcc need not read it again after each store.
  __device__ static void run(const Problem problem) {
    extern __shared__ __align__(1024) char shared[];
    auto& memory = *reinterpret_cast<SharedMemory*>(shared);
    const Shape& shape = problem.shape;
    const int thread = threadIdx.x, warp = cutlass::canonical_warp_idx_sync(), lane = thread % 32;
    const int tiles = gridDim.x / problem.splits, split = blockIdx.x / tiles;
    const Place tile = tile_at(shape, blockIdx.x % tiles);

    Gates gates;
#pragma unroll
    for (int half = 0; half < kHalvesOfB<Config>; ++half) {
      Arguments factors = problem.arguments;
      if (half) {
        factors.b += shape.n * (Config::kTransposeB ? shape.ldb : 1);
        __syncthreads();  // The first half's epilogue reads the memory that the loop is about to fill.
      }
      typename Loop::Mma::FragmentC accumulators;
      accumulators.clear();
      problem.loop.multiply(factors, shape, tile, split, problem.splits, memory.main_loop, warp, accumulators);

      const OutputIterator position({}, nullptr, {shape.m, shape.n}, thread, {tile.row, tile.column});
      Visitor visitor{problem.arguments, shape, problem.partials, gates, tile.batch, split, problem.splits, half, position};
      Epilogue(memory.epilogue, thread, warp, lane)(visitor, accumulators);
    }
  }
};

}  // namespace cutlass_gen
