// The direct GEMM without WGMMA. A block takes one tile: all of its threads copy, and its warps multiply with mma.sync.
// For few rows, warps also share each step of k. For few tiles blocks share k, and a second launch adds their sums.
#pragma once

#include "cutlass_gen_add_splits.cuh"
#include "cutlass_gen_gemm_mma_inputs.cuh"
#include "cutlass_gen_gemm_tiles.cuh"
#include "cutlass_gen_tile_epilogue.cuh"

namespace cutlass_gen {

template <class Config>
struct MmaGemm {
  static constexpr int kThreads = Config::kThreads, kBlocksAtOnce = Config::kBlocksAtOnce, kTileM = Config::kTileM, kColumns = kOutputColumns<Config>;
  static constexpr int kHalves = Config::kTileN / kColumns;

  using Arguments = typename Config::Arguments;
  using Shape = typename Config::Shape;
  using Accumulator = typename Config::Accumulator;
  using Inputs = typename Config::Inputs;

  struct Schedule {
    int raster_group, splits, pdl;
  };

  struct Problem {
    Arguments arguments;
    Shape shape;
    TileOrder order;
    Divisor splits;
    Accumulator* partials;
    int partials_stride;
    typename Inputs::Prepared prepared;
  };

  static int launch(const Arguments& arguments, const Shape& shape, const Schedule& schedule, void* workspace, cudaStream_t stream) {
    if (const int status = prepare<MmaGemm>(Config::kSharedBytes)) return status;
    const int products = Config::kGrouped ? 1 : shape.batch, rows = most_tile_rows<Config>(shape, kTileM), columns = ceil_div(shape.n, kColumns), splits = schedule.splits;
    if (int64_t(products) * rows * columns > INT32_MAX / splits) return kSizeOutOfRange;
    const TileOrder order = TileOrder::of(products * splits, rows, columns, min(schedule.raster_group, rows));
    const int stride = splits > 1 ? kHalves * round_up(shape.n, kGateRun) : 0;
    Problem problem{arguments, shape, order, splits, static_cast<Accumulator*>(workspace), stride, typename Inputs::Prepared(shape)};
    const Start start = pdl_if(schedule.pdl);
    if constexpr (Inputs::kPacksA || Inputs::kPacksB) {
      Accumulator* free = problem.partials + (int64_t(shape.batch) * splits * shape.m * stride + 63) / 64 * 64;
      if (const int status = PackInputs<Config>::launch(PackInputs<Config>::redirect(problem.arguments, problem.shape, free), start, stream)) return status;
    }
    const int status = enqueue<MmaGemm>(problem, {order.count, Config::kSharedBytes, 1, start}, stream);
    return status || splits == 1 ? status : AddSplits<Config>::launch(arguments, shape, problem.partials, splits, stride, kGateRun, start, stream);
  }

#ifdef __CUDACC__
  using A = typename Inputs::template A<Config>;
  using B = typename Inputs::template B<Config>;
  static constexpr int kStages = Config::kStages, kStageBytes = A::Tile::kBytes + B::Tile::kBytes, kWarpsK = Config::kWarpsK;
  static constexpr int kWarpsM = kTileM / Config::kWarpM, kWarpsOfTile = kThreads / 32 / kWarpsK;
  static constexpr int kSlices = Config::kStepBytes / 32 / kWarpsK;  // The instructions that a warp issues along k in a step.

  // A warp's part of the tile, as its epilogue sees it.
  struct WarpTile : Config {
    static constexpr int kTileN = Config::kWarpN, kRowBlocks = Config::kWarpM / 16, kRowStride = 16;
  };
  using Epilogue = TileEpilogue<WarpTile, kGateRun>;
  using Accumulators = typename Epilogue::Accumulators;
  static constexpr int kRowBlocks = WarpTile::kRowBlocks, kColumnBlocks = Config::kWarpN / 16, kSums = Config::kWarpN / 2;

  // Where a warp works within the tile.
  struct Role {
    int index, row, column, part_of_k;

    __device__ explicit Role(int warp) : index(warp % kWarpsOfTile), row(index % kWarpsM * Config::kWarpM), column(index / kWarpsM * Config::kWarpN), part_of_k(kWarpsK > 1 ? warp / kWarpsOfTile : 0) {}
  };

  struct Fragments {
    Fragment a[kRowBlocks], b[kColumnBlocks];

    __device__ void multiply(Accumulators& accumulators) const {
#pragma unroll
      for (int i = 0; i < 2 * kColumnBlocks * kRowBlocks; ++i) {
        // Going back and forth, each instruction reuses one operand of the one before.
        const int eighth = i / kRowBlocks, block = eighth % 2 ? kRowBlocks - 1 - i % kRowBlocks : i % kRowBlocks;
        Accumulator* sums = accumulators[block] + 4 * eighth;
        // The tensor cores may keep only about 14 bits of float8's sums.
        Accumulator fresh[4] = {};
        mma<typename Config::Input>(Config::kPromotes ? fresh : sums, a[block], b[eighth / 2], eighth % 2);
        if constexpr (Config::kPromotes) sums[0] += fresh[0], sums[1] += fresh[1], sums[2] += fresh[2], sums[3] += fresh[3];
      }
    }
  };

  // Each slice's fragments are read during the products of the one before. So a stage is free before its last products,
  // and its next copy begins there. Copies past the last step fill in zeros.
  __device__ static void multiply(A a, B b, int steps, const Role& role, char* stages, int lane, Accumulators& accumulators) {
    constexpr int kParts = Config::kCopyParts;
    const FragmentReader<typename A::Tile, true, A::kKContiguous> left(role.row, role.part_of_k * kSlices, lane);
    typename B::RightReader right(role.column, role.part_of_k * kSlices, lane);
    const auto copy = [&](int stage, int part, int parts) { a.copy(stages + stage, part, parts), b.copy(stages + stage + A::Tile::kBytes, part, parts); };
    const auto end_copy = [&] { commit_copies(), a.advance(), b.advance(); };
    const auto read = [&](int stage, int slice, Fragments& to) {
#pragma unroll
      for (int i = 0; i < kRowBlocks; ++i) left.read(stages + stage, i, slice, to.a[i]);
#pragma unroll
      for (int i = 0; i < kColumnBlocks; ++i) right.read(stages + stage + A::Tile::kBytes, i, slice, to.b[i]);
    };

    int reading = 0, writing = 0;  // Offsets of stages.
#pragma unroll
    for (int i = 0; i < kStages - 1; ++i, writing += kStageBytes) copy(writing, 0, 1), end_copy();
    copy(writing, 0, kParts);
    Fragments fragments[2];
    await_copies<kStages - 2>();
    read(reading, 0, fragments[0]);
#pragma unroll 1
    for (; steps > 0; --steps) {
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        const int next = (slice + 1) % kSlices;
        if (next == 0) {
          end_copy();
          await_copies<kStages - 2>();
          writing = reading;
          reading = reading == (kStages - 1) * kStageBytes ? 0 : reading + kStageBytes;
        }
        read(reading, next, fragments[next % 2]);
        if (next < kParts) copy(writing, next, kParts);
        fragments[slice % 2].multiply(accumulators);
      }
    }
    commit_copies();
    await_copies<0>();  // Other buffers now take the place of the stages.
  }

  // The first warp along k gets the total. A fixed order gives the same bits on every run.
  __device__ static void add_warps(const Role& role, char* shared, int lane, Accumulators& accumulators) {
    using Four = Vector<Accumulator, 4>;
    constexpr int kFours = kRowBlocks * kSums / 4;
    const auto slot = [&](int part, int i) -> Four& { return reinterpret_cast<Four*>(shared + Config::kSumsOffset)[(((part - 1) * kWarpsOfTile + role.index) * kFours + i) * 32 + lane]; };
#pragma unroll
    for (int i = 0; i < kFours; ++i) {
      const Accumulator* own = accumulators[4 * i / kSums] + 4 * i % kSums;
      if (role.part_of_k) slot(role.part_of_k, i) = {own[0], own[1], own[2], own[3]};
    }
    __syncthreads();
    if (role.part_of_k) return;
#pragma unroll
    for (int i = 0; i < (kWarpsK - 1) * kFours; ++i) {
      const Four theirs = slot(1 + i / kFours, i % kFours);
#pragma unroll
      for (int j = 0; j < 4; ++j) accumulators[4 * (i % kFours) / kSums][4 * (i % kFours) % kSums + j] += theirs.at[j];
    }
  }

  // `corner` counts the splits of all products, and columns of accumulators.
  __device__ static void store_partials(const Problem& problem, Place corner, int lane, const Accumulators& accumulators) {
#pragma unroll
    for (int i = 0; i < 2 * kRowBlocks; ++i) {
      const int row = corner.row + 8 * i + lane / 4;
      Accumulator* to = problem.partials + (int64_t(corner.batch) * problem.shape.m + row) * problem.partials_stride + corner.column + lane % 4 * 2;
#pragma unroll
      for (int column = 0; column < Config::kWarpN; column += 8) {
        const Accumulator* own = accumulators[i / 2] + column / 2 + i % 2 * 2;
        if (row < problem.shape.m && corner.column + column < problem.partials_stride) *reinterpret_cast<Vector<Accumulator, 2>*>(to + column) = {own[0], own[1]};
      }
    }
  }

  __device__ static void store(Epilogue& epilogue, char* buffers, const Accumulators& accumulators) {
    epilogue.fetch_strip(0);
#pragma unroll
    for (int strip = 0; strip < Epilogue::kStrips; ++strip) {
      if (strip + 1 < Epilogue::kStrips) epilogue.fetch_strip(strip + 1);
      char* lines = buffers + strip % 2 * 16 * Config::kStoreBytes;
      epilogue.stage_strip(accumulators, strip, lines);
      __syncwarp();
      epilogue.template copy_strip<Config::kStoreVector>(lines, epilogue.at.corner_of(strip));
    }
  }

  __device__ static void run(const Problem& problem) {
    extern __shared__ __align__(1024) char shared[];
    constexpr int kStepK = Config::kStepBytes / sizeof(typename Config::Input);
    const Shape& shape = problem.shape;
    const int lane = threadIdx.x % 32;
    const Role role(warp_index());
    OutputTile tile;
    if constexpr (Config::kGrouped) {
      wait_for_previous_kernel();
      GroupOrder<Config, kTileM, 16> order(problem.arguments, shape, problem.order);
      if (blockIdx.x >= order.count) return;
      tile = order.at(blockIdx.x);
    } else {
      const Place place = problem.order.at(blockIdx.x);
      tile = {{place.batch, place.row * kTileM, place.column}, shape.m};
    }
    const Share share = split_share(ceil_div(shape.k, kStepK), problem.splits, tile.batch);
    const int row = tile.row, column = tile.column * kColumns, k = share.first_step * kStepK, end_k = min(shape.k, k + share.steps * kStepK);
    const A a(problem, {share.batch, row, tile.end_row, k, end_k});
    const B b(problem, {share.batch, column, shape.n, k, end_k});
    Epilogue epilogue(problem, lane);
    Accumulators accumulators = {};

    wait_for_previous_kernel();
    epilogue.begin_at({share.batch, row + role.row, column + role.column / kHalves}, tile.end_row);
    multiply(a, b, share.steps, role, shared + Config::kStagesOffset, lane, accumulators);
    let_next_kernel_start();
    if constexpr (kWarpsK > 1) add_warps(role, shared, lane, accumulators);
    if (role.part_of_k) return;
    if (problem.splits.value > 1) store_partials(problem, {tile.batch, row + role.row, kHalves * column + role.column}, lane, accumulators);
    else store(epilogue, shared + Config::kStagingOffset + role.index * 2 * 16 * Config::kStoreBytes, accumulators);
  }
#endif
};

}  // namespace cutlass_gen
