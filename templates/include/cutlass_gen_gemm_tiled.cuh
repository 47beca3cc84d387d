// The main direct GEMM: persistent blocks, in which one warp loads tiles and warpgroups multiply them.
#pragma once

#include "cutlass_gen_gemm_main_loop.cuh"
#include "cutlass_gen_gemm_tiled_store.cuh"
#include "cutlass_gen_gemm_tiled_store_transposed.cuh"

namespace cutlass_gen {

// `Stored` says what is written. If it is not `Config`, a block takes one of several splits of k.
template <class Config, class Stored = Config>
struct TiledGemm {
  static constexpr int kTileM = Config::kTileM, kTileN = Config::kTileN, kClusterM = Config::kClusterM, kClusterN = Config::kClusterN;
  static constexpr int kCluster = kClusterM * kClusterN, kThreads = Config::kThreads, kBlocksAtOnce = 1;
  static constexpr bool kPingPong = Config::kPingPong;  // Warpgroups take whole tiles in turn, rather than share each.
  static constexpr bool kTransposed = Config::kTransposed, kSplits = !std::is_same_v<Config, Stored>;
  static constexpr int kColumns = kOutputColumns<Config>, kLoaderWarp = 4 * Config::kWarpgroups;

  using Configuration = Config;
  using Arguments = typename Config::Arguments;
  using Shape = typename Config::Shape;
  using A = typename Config::Inputs::template A<kTileM, kClusterN>;
  using B = typename Config::Inputs::template B<kTileN, kClusterM>;

  struct Schedule {
    int raster_group, pdl, prefetch, early, wide_reads;
  };

  struct Problem {
    CUtensorMap a[A::kMaps], b[B::kMaps], out;
    Arguments arguments;
    Shape shape;
    Schedule schedule;
    TileOrder order;              // Of clusters.
    int wave_rows, wave_columns;  // About what they cover at one time.
    Divisor splits;
  };

  static int launch(const Arguments& arguments, const Shape& shape, const Schedule& schedule, void* workspace, cudaStream_t stream) {
    return start<TiledGemm>({{}, {}, {}, arguments, shape, schedule, {}, 0, 0, 1}, arguments.out, shape.n, shape.ldd, shape.batch_stride_d, workspace, stream);
  }

  // The results go to a matrix for each split of each product.
  template <class Kernel, class T>
  static int start(Problem problem, T* results, int width, int64_t stride, int64_t batch_stride, void* workspace, cudaStream_t stream) {
    if (const int status = prepare<Kernel>(Config::kSharedBytes)) return status;
    int multiprocessors;
    if (const int status = count_multiprocessors(&multiprocessors, stream)) return status;

    const Shape& shape = problem.shape;
    const int products = Config::kGrouped ? 1 : shape.batch, rows = most_tile_rows<Config>(shape, kTileM * kClusterM), columns = ceil_div(shape.n, kColumns * kClusterN);
    if (int64_t(products) * rows * columns * kCluster > INT32_MAX / 2 / problem.splits.value) return kSizeOutOfRange;
    const int matrices = products * problem.splits.value, count = matrices * rows * columns, group = min(problem.schedule.raster_group, rows);
    // A cluster stays within one group of multiprocessors, so large ones leave some out.
    const int places = kCluster > 2 ? multiprocessors * 120 / 132 : multiprocessors;
    // The fewest clusters that finish in the fewest waves: idle multiprocessors leave power and bandwidth to the rest.
    const int most = max(1, places / kCluster), clusters = Config::kGrouped ? min(count, most) : ceil_div(count, ceil_div(count, most));
    problem.order = TileOrder::of(matrices, rows, columns, group);
    problem.wave_rows = min(rows, max(group, clusters / columns)), problem.wave_columns = min(columns, max(1, clusters / group));

    const int box_columns = kTransposed ? 64 * kColumns / kTileN : Config::kStoreBytes / sizeof(T), box_rows = kTileM % 16 ? 8 : 16;
    if (!Stored::kPlainStores && !describe_tensor(&problem.out, results, {{width, 1, box_columns}, {shape.m, stride, box_rows}, {matrices, batch_stride, 1}})) {
      return kTensorMapRefused;
    }
    if (const int status = Config::Inputs::template describe<TiledGemm>(&problem, workspace, stream, problem.schedule.wide_reads)) return status;
    return enqueue<Kernel>(problem, {clusters * kCluster, Config::kSharedBytes, kCluster, pdl_if(problem.schedule.pdl)}, stream);
  }

#ifdef __CUDACC__
  using Loop = LoopOf<Config, std::conditional_t<kTransposed, B, A>, std::conditional_t<kTransposed, A, B>>;
  using Writer = std::conditional_t<kTransposed, TransposedTileWriter<Stored>, TileWriter<Stored>>;
  using Stages = typename Loop::Stages;

  // Which tiles there are, and how a warpgroup multiplies one. Grouped products have their own.
  struct Tiles {
    const Problem& problem;
    int rank;

    __device__ int count() const { return problem.order.count; }

    __device__ OutputTile at(unsigned index) const {
      const auto [batch, row, column] = problem.order.at(index);
      return {{batch, (row * kClusterM + rank % kClusterM) * kTileM, (column * kClusterN + rank / kClusterM) * kColumns}, problem.shape.m, problem.order.rows == 1};
    }

    template <class... Rest>
    __device__ static int multiply(const OutputTile&, Rest&&... rest) { return Loop::template multiply<typename Config::Wgmma>(rest...); }
  };

  // `matrix` counts the splits of all products.
  __device__ static Share share_of(const Problem& problem, int matrix) {
    const int steps = Loop::Step::count(problem.shape);
    return kSplits ? split_share(steps, problem.splits, matrix) : Share{matrix, 0, steps};
  }

  __device__ static Source source_of_a(const Problem& problem, const OutputTile& tile, const Share& share, int rank) {
    constexpr int kFirstRow = ((1 << kCluster) - 1) / ((1 << kClusterM) - 1);
    const bool is_own = problem.shape.batch_stride_a || problem.shape.batch == 1;
    return {problem.a, tile.row, tile.end_row - tile.row, is_own ? share.batch : 0, is_own && problem.order.columns == 1,
            rank / kClusterM, uint16_t(kFirstRow << rank % kClusterM)};
  }

  __device__ static Source source_of_b(const Problem& problem, const OutputTile& tile, const Share& share, int rank) {
    constexpr int kFirstColumn = (1 << kClusterM) - 1;
    const bool is_own = problem.shape.batch_stride_b || problem.shape.batch == 1;
    return {problem.b, tile.column, problem.shape.n - tile.column, is_own ? share.batch : 0, is_own && tile.is_only_row,
            rank % kClusterM, uint16_t(kFirstColumn << rank / kClusterM * kClusterM)};
  }

  // The loader leaves this to warps that are idle anyway, since the previous kernel may have ended already.
  __device__ static void prefetch(const Problem& problem, const OutputTile& tile, int rank, int warp) {
    const Share share = share_of(problem, tile.batch);
    const int ahead = min(share.steps, problem.schedule.prefetch);
    if (warp == 0) A::prefetch(source_of_a(problem, tile, share, rank), share.first_step, ahead, tile.column / (kColumns * kClusterN), problem.wave_columns);
    else B::prefetch(source_of_b(problem, tile, share, rank), share.first_step, ahead, tile.row / (kTileM * kClusterM), problem.wave_rows);
  }

  __device__ static void load_tiles(const Problem& problem, OutputTile tile, Stages stages, char* shared, int rank) {
    for (int index = blockIdx.x / kCluster, is_first = true;; is_first = false) {
      const Share share = share_of(problem, tile.batch);
      const Source a = source_of_a(problem, tile, share, rank), b = source_of_b(problem, tile, share, rank);
      if (is_first) {
        wait_for_previous_kernel();
        if (problem.schedule.early) let_next_kernel_start();
      }
      Loop::load(stages, shared + Config::kStagesOffset, problem.shape, kTransposed ? b : a, kTransposed ? a : b, share.first_step, share.steps);
      if ((index += gridDim.x / kCluster) >= problem.order.count) break;
      tile = Tiles{problem, rank}.at(index);
    }
    end_loads(stages);
  }

  __device__ static void end_loads(Stages& stages) {
    // Unless it is early, only now: the next kernel's prefetches fill the time in which this one leaves memory idle.
    let_next_kernel_start();
    // Other blocks still arrive on these barriers, so this one must outlive their last arrival.
    if constexpr (kCluster > 1) {
      for (int i = 0; i < Config::kStages; ++i, stages.advance()) stages.wait_until_empty();
    }
  }

  template <class OwnTiles>
  __device__ static void compute_tiles(const Problem& problem, Stages stages, char* shared, int rank, int warp, int lane) {
    using cutlass::arch::NamedBarrier;
    const int steps = Loop::Step::count(problem.shape), clusters = gridDim.x / kCluster, warpgroup = warp / 4;
    const int turn = kPingPong ? warpgroup : 0, first_block = kPingPong ? 0 : warpgroup * Config::kRowBlocks;
    Writer writer(problem, shared + Config::kStagingOffset, warp, lane);
    typename Writer::Accumulators accumulators;

    if (turn == 1) {
      NamedBarrier::arrive(256, 0);
      stages.skip(steps);
    }
    wait_for_previous_kernel();
    OwnTiles tiles{problem, rank};
    for (int index = blockIdx.x / kCluster + turn * clusters; index < tiles.count(); index += (kPingPong ? 2 : 1) * clusters) {
      const OutputTile tile = tiles.at(index);
      const Share share = share_of(problem, tile.batch);
      writer.begin_tile({tile.batch, tile.row, kSplits ? B::kHalves * tile.column : tile.column}, tile.end_row, first_block);
      ScalesOf<Config, B, kTransposed, Config::kRowBlocks> scales(problem, tile, share, first_block);

      if constexpr (kPingPong) NamedBarrier::sync(256, turn);
      const int last_stage = OwnTiles::multiply(tile, stages, shared + Config::kStagesOffset, first_block, share.steps, lane, accumulators, scales);
      if constexpr (kPingPong) {
        NamedBarrier::arrive(256, turn ^ 1);
        stages.skip(steps);
      }
      writer.fetch_strip(0);
      wgmma_wait<0>();
      Loop::release(stages, last_stage, lane);

#pragma unroll
      for (auto& block : accumulators) pin(block);
      if constexpr (Config::Inputs::kInParts) Config::Inputs::template finish<B>(accumulators, problem, tile, share, first_block);
      writer.store_tile(accumulators);
    }
    if (lane == 0) cute::tma_store_wait<0>();
  }

  // The cluster must then wait, and a lone block must synchronise. `writers` arrive on a stage to fill it.
  __device__ static void begin_set_up(const Problem& problem, const Stages& stages, int warp, int lane, int writers = 1) {
    if (warp == 0) stages.initialise((kPingPong ? 4 : kLoaderWarp) * kCluster, lane, writers);
    if (warp == kLoaderWarp && lane == 0) {
      if constexpr (!Config::kGrouped) prefetch_maps(problem.a[0]);
      prefetch_maps(problem.b[0]);
      if constexpr (!Stored::kPlainStores) prefetch_maps(problem.out);
    }
    __syncwarp();
    if constexpr (kCluster > 1) cute::cluster_arrive_relaxed();
  }

  template <class Load, class Compute>
  __device__ static void take_roles(int warp, Load load, Compute compute) {
    if (warp >= kLoaderWarp) {
      if constexpr (Config::kLoaderRegisters > 0) cutlass::arch::warpgroup_reg_dealloc<Config::kLoaderRegisters>();
      load();
    } else {
      if constexpr (Config::kMathRegisters > 0) cutlass::arch::warpgroup_reg_alloc<Config::kMathRegisters>();
      compute();
    }
  }

  __device__ static void run(const Problem& problem) {
    extern __shared__ __align__(1024) char shared[];
    const int warp = cutlass::canonical_warp_idx_sync(), lane = threadIdx.x % 32;
    const int rank = blockIdx.x % kCluster;
    const Stages stages(shared + Config::kBarriersOffset);

    begin_set_up(problem, stages, warp, lane);
    // The first reads of a kernel's parameters are slow, so they run beside the set-up.
    const OutputTile tile = Tiles{problem, rank}.at(blockIdx.x / kCluster);
    if constexpr (kCluster == 1) __syncthreads();
    if (warp < 2 && problem.schedule.prefetch && cute::elect_one_sync()) prefetch(problem, tile, rank, warp);
    __syncwarp();
    if constexpr (kCluster > 1) cute::cluster_wait();

    take_roles(warp, [&] { if (warp == kLoaderWarp && cute::elect_one_sync()) load_tiles(problem, tile, stages, shared, rank); },
               [&] { compute_tiles<Tiles>(problem, stages, shared, rank, warp, lane); });
  }
#endif
};

}  // namespace cutlass_gen
