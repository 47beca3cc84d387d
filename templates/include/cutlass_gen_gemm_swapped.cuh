// The direct GEMM for few rows. The instruction always has 64 rows but may have as few as 8 columns, so this computes
// the transposed product. The blocks of a cluster each take a part of k, and add their results through shared memory.
#pragma once

#include "cutlass_gen_epilogue.cuh"
#include "cutlass_gen_gemm_main_loop.cuh"

namespace cutlass_gen {

template <class Config>
struct SwappedGemm {
  static constexpr int kTileM = Config::kTileM, kTileN = Config::kTileN, kVector = Config::kVector;
  static constexpr int kLoaderWarp = kTileN / 16, kThreads = 32 * (kLoaderWarp + 1), kBlocksAtOnce = 0;

  using Configuration = Config;
  using Arguments = typename Config::Arguments;
  using Shape = typename Config::Shape;
  using A = typename Config::Inputs::template A<kTileM, 1>;
  using B = typename Config::Inputs::template B<kTileN, 1>;

  static constexpr int kColumns = kTileN / B::kHalves;  // Of the output.

  struct Schedule {
    int splits, pdl, prefetch;
  };

  struct Problem {
    CUtensorMap a[A::kMaps], b[B::kMaps];
    Arguments arguments;
    Shape shape;
    Schedule schedule;
    Divisor splits, rows, columns;
  };

  static int launch(const Arguments& arguments, const Shape& shape, const Schedule& schedule, void* workspace, cudaStream_t stream) {
    if (const int status = prepare<SwappedGemm>(Config::kSharedBytes)) return status;
    const int rows = ceil_div(shape.m, kTileM), columns = ceil_div(shape.n, kColumns);
    Problem problem{{}, {}, arguments, shape, schedule, schedule.splits, rows, columns};
    if (const int status = Config::Inputs::template describe<SwappedGemm>(&problem, workspace, stream)) return status;
    const int64_t tiles = int64_t(shape.batch) * rows * columns;
    return enqueue<SwappedGemm>(problem, {tiles * schedule.splits, Config::kSharedBytes, schedule.splits, pdl_if(schedule.pdl)}, stream);
  }

#ifdef __CUDACC__
  using Loop = LoopOf<Config, B, A>;
  using Accumulator = typename Config::Accumulator;
  using Epilogue = VectorEpilogue<Config, kVector>;

  // Deals the tile's outputs to the threads of the cluster: visit(place, its index among the partial sums).
  template <class Visit>
  __device__ static void for_own_outputs(const Problem& problem, Place tile, int split, Visit visit) {
    constexpr int kPerRow = kColumns / kVector;
    const int count = min(kTileM, problem.shape.m - tile.row) * kPerRow;
    for (int i = split * kThreads + threadIdx.x; i < count; i += problem.schedule.splits * kThreads) {
      const int row = i / kPerRow, column = i % kPerRow * kVector;
      if (tile.column + column < problem.shape.n) visit(Place{tile.batch, tile.row + row, tile.column + column}, row * Config::kPartialsStride + B::row_for(column));
    }
  }

  template <class... Operands>
  __device__ static void prefetch_operands(const Problem& problem, Place tile, int split, List<Operands...>) {
    if constexpr (sizeof...(Operands) > 0) {
      for_own_outputs(problem, tile, split, [&](Place place, int) { (prefetch_line(Operands::address(problem.arguments, problem.shape, place)), ...); });
    }
  }

  template <class SumsAt>
  __device__ static void store(const Problem& problem, Place tile, int split, SumsAt sums_at) {
    for_own_outputs(problem, tile, split, [&](Place place, int index) {
      if constexpr (Config::kGated) Epilogue::store(problem.arguments, problem.shape, place, sums_at(index), sums_at(index + B::kRun));
      else Epilogue::store(problem.arguments, problem.shape, place, sums_at(index));
    });
  }

  __device__ static void add_splits_and_store(const Problem& problem, Place tile, int split, Accumulator* partials) {
    const int splits = problem.schedule.splits;
    if (splits == 1) {
      __syncthreads();
      store(problem, tile, 0, [&](int index) { return load<kVector>(partials + index); });
      return;
    }
    share_with_cluster();
    store(problem, tile, split, [&](int index) {
      typename Epilogue::Accumulators parts[Config::kMaxSplits] = {};
#pragma unroll
      for (int rank = 0; rank < Config::kMaxSplits; ++rank) {
        if (rank < splits) parts[rank] = load<kVector>(static_cast<Accumulator*>(__cluster_map_shared_rank(partials + index, rank)));
      }
      // A fixed order gives the same bits on every run.
#pragma unroll
      for (int rank = 1; rank < Config::kMaxSplits; ++rank) Epilogue::add(parts[0], parts[rank]);
      return parts[0];
    });
    // No block may leave while another still reads its partial sums.
    __syncwarp();
    meet_cluster();
  }

  __device__ static void run(const Problem& problem) {
    extern __shared__ __align__(1024) char shared[];
    const Shape& shape = problem.shape;
    const int warp = cutlass::canonical_warp_idx_sync(), lane = threadIdx.x % 32;
    const Divisor &rows = problem.rows, &columns = problem.columns;
    const auto [index, first_step, count] = split_share(Loop::Step::count(shape), problem.splits, blockIdx.x);
    const int split = blockIdx.x % problem.splits;
    const Place tile{int(index / rows / columns), int(index % rows * kTileM), int(index / rows % columns * kColumns)};
    const bool own_b = shape.batch_stride_b || shape.batch == 1;
    const Source b{problem.b, tile.column, shape.n - tile.column, own_b ? tile.batch : 0, own_b && rows.value == 1};
    const Source a{problem.a, tile.row, shape.m - tile.row, shape.batch_stride_a ? tile.batch : 0, false};
    auto* partials = reinterpret_cast<Accumulator*>(shared + Config::kPartialsOffset);
    typename Loop::Stages stages(shared + Config::kBarriersOffset);

    if (warp == 0) stages.initialise(kLoaderWarp, lane);
    if (warp == kLoaderWarp && lane == 0) prefetch_maps(problem.b[0], problem.a[0]);
    __syncthreads();

    if (warp == kLoaderWarp) {
      if (cute::elect_one_sync()) {
        wait_for_previous_kernel();
        Loop::load(stages, shared + Config::kStagesOffset, shape, b, a, first_step, count);
        let_next_kernel_start();
      }
      __syncwarp();
      wait_for_previous_kernel();
    } else {
      // Not the loader's job, since the previous kernel may have ended already.
      if (const int ahead = min(count, problem.schedule.prefetch); warp < 2 && cute::elect_one_sync()) {
        if (warp == 0) B::prefetch(b, first_step, ahead, tile.row / kTileM, rows.value);
        else A::prefetch(a, first_step, ahead, tile.column / kColumns, columns.value);
      }
      __syncwarp();
      prefetch_operands(problem, tile, split, typename Config::Operands());
      wait_for_previous_kernel();
      Accumulator accumulators[1][kTileM / 2];
      ScalesOf<Config, B, true, 1> scales(problem, tile, Share{tile.batch, first_step, count}, warp / 4);
      Loop::template multiply<typename Config::Wgmma>(stages, shared + Config::kStagesOffset, warp / 4, count, lane, accumulators, scales);
      wgmma_wait<0>();
      pin(accumulators[0]);
      if constexpr (Config::Inputs::kInParts) Config::Inputs::template finish<B>(accumulators, problem, tile, {tile.batch, first_step, count}, warp / 4);
      // The partial sums take the place of the stages, which every warp must be done with.
      cutlass::arch::NamedBarrier::sync(32 * kLoaderWarp, 0);
#pragma unroll
      for (int i = 0; i < kTileM / 2; ++i) {
        const int row = i / 4 * 8 + lane % 4 * 2 + i % 2, column = warp * 16 + i / 2 % 2 * 8 + lane / 4;
        partials[row * Config::kPartialsStride + column] = accumulators[0][i];
      }
    }
    add_splits_and_store(problem, tile, split, partials);
  }
#endif
};

}  // namespace cutlass_gen
