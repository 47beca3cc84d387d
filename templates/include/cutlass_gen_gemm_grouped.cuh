// The tiled kernel on groups of rows. A tile is only as tall as its rows need, in multiples of kUnit: where it is
// transposed, that chooses the instruction, and otherwise warpgroups without rows only keep in step.
#pragma once

#include "cutlass_gen_gemm_groups.cuh"
#include "cutlass_gen_gemm_tiled.cuh"
#include "cutlass_gen_mma.cuh"

namespace cutlass_gen {

// Has a map for each height. Rows past the end of the group reach only accumulators that are never stored.
template <class Op, int Rows, int Sharers, int Unit>
struct GroupTile : InputTile<Op, Rows, true, Sharers> {
  using Matrix = InputTile<Op, Rows, true, Sharers>;
  using Matrix::Matrix;
  static constexpr int kMaps = Op::kGathers ? 1 : Rows / Unit;

  static bool describe(CUtensorMap* maps, const typename Op::Input* data, int rows, const typename Op::Shape& shape, int64_t stride, int64_t) {
    for (int i = 0; i < kMaps && !Op::kGathers; ++i) {
      if (!describe_tensor(maps + i, data, {{shape.k, 1, Matrix::kStepK}, {rows, stride, (i + 1) * Unit / Sharers}})) return false;
    }
    return true;
  }

#ifdef __CUDACC__
  __device__ static int bytes(const Source& source) { return round_up(source.rows_left, Unit) * Matrix::kLineBytes; }

  template <class Step>
  __device__ void load(const Step& step, char* tile, uint64_t* barrier) const {
    const Source& source = this->source;
    const int units = ceil_div(source.rows_left, Unit), first = source.part * units * (Unit / Sharers);
    const auto hint = uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL);
    if constexpr (Sharers > 1) cute::SM90_TMA_LOAD_MULTICAST_2D::copy(source.maps + units - 1, barrier, source.sharers, hint, tile + first * Matrix::kLineBytes, step.k(), source.row + first);
    else cute::SM90_TMA_LOAD_2D::copy(source.maps + units - 1, barrier, hint, tile, step.k(), source.row);
  }
#endif
};

#ifdef __CUDACC__
// Of a group's last rows in a transposed tile, those that do not fill a box: TMA would overwrite the next group's.
template <class Writer>
__device__ inline void copy_last_rows(const Writer& own, const char* lines, int top, int first_column) {
  constexpr int kLanes = Writer::kLineBytes / 16, kBox = Writer::kStoreRows;
  const int rows = own.height - top, first = own.warp % 4 * 16, end = min(rows, min(Writer::kStripRows, first + 16));
  const int column = first_column + own.lane % kLanes * 8;
  for (int row = max(rows / kBox * kBox, first) + own.lane / kLanes; row < end && column < own.shape.n; row += 32 / kLanes) {
    const uint4 values = *reinterpret_cast<const uint4*>(lines + swizzled<Writer::kLineBytes>(row, own.lane % kLanes * 16));
    *reinterpret_cast<uint4*>(own.arguments.out + (own.corner.row + top + row) * own.shape.ldd + column) = values;
  }
}
#endif

template <class Op, int Unit>
struct GroupedInputs : MatrixInputs<Op> {
  template <int Rows, int Sharers>
  using A = GroupTile<Op, Rows, Sharers, Unit>;
};

#ifdef __CUDACC__
// TMA cannot gather, so a warp copies those rows. Their numbers are spread over its lanes.
template <class Config, class Tile>
struct GatheredRows {
  using Lines = SharedTile<Tile::kRows, Tile::kBytes / Tile::kRows>;
  using Copy = TileCopy<Lines, 32, true>;
  int rows[ceil_div(Lines::kLines, 32)];
  int height;

  __device__ GatheredRows(const typename Config::Arguments& arguments, const typename Config::Shape& shape, const OutputTile& tile) : height(tile.end_row - tile.row) {
#pragma unroll
    for (int i = 0; i < ceil_div(Lines::kLines, 32); ++i) rows[i] = gathered_row<Config>(arguments, shape, tile.row + 32 * i + Copy::thread(), tile.end_row);
  }

  __device__ void copy(const typename Config::Arguments& arguments, const typename Config::Shape& shape, int k, char* to) const {
    constexpr int kEach = sizeof(typename Config::Input);
    const char* first = reinterpret_cast<const char*>(arguments.a + k) + Copy::own_byte();
    asm("" : "+l"(first));  // Or each row would add its parts again.
    const int offset = Lines::offset_of(Copy::own_line(), Copy::own_byte()), k_left = shape.k - k - Copy::own_byte() / kEach;
#pragma unroll
    for (int lines = 0; lines < Lines::kLines; lines += Copy::kLinesAPass) {
      if (lines % 16 == 0 && lines >= height) break;
      const int row = __shfl_sync(~0u, rows[lines / 32], lines % 32 + Copy::own_line());
      const char* from = first + uint64_t(unsigned(row)) * uint32_t(shape.lda * kEach);
#pragma unroll
      for (int bytes = 0; bytes < Lines::kPanels * Lines::kPanelWidth; bytes += Lines::kPanelWidth) {
        copy_chunk({from + bytes, row >= 0 && bytes / kEach < k_left}, to + Lines::moved(offset, lines, bytes));
      }
    }
  }
};
#endif

template <class Config>
struct GroupedGemm : TiledGemm<Config> {
  using Tiled = TiledGemm<Config>;
  using Problem = typename Tiled::Problem;

  struct Schedule {
    int raster_group, pdl, wide_reads;
  };

  static int launch(const typename Config::Arguments& arguments, const typename Config::Shape& shape, const Schedule& schedule, void* workspace, cudaStream_t stream) {
    const Problem problem{{}, {}, {}, arguments, shape, {schedule.raster_group, schedule.pdl, 0, 0, schedule.wide_reads}, {}, 0, 0, 1};
    return Tiled::template start<GroupedGemm>(problem, arguments.out, shape.n, shape.ldd, 0, workspace, stream);
  }

#ifdef __CUDACC__
  using A = typename Tiled::A;
  using B = typename Tiled::B;
  using Loop = typename Tiled::Loop;
  using Stages = typename Tiled::Stages;
  static constexpr int kUnit = Config::kUnit, kCluster = Tiled::kCluster;
  // Warps that gather take steps in turn. With more of them than stages, one could be two phases ahead of a barrier.
  static constexpr int kLoaderWarps = !Config::kGathers ? 1 : Config::kStages < 4 ? Config::kStages : 4;

  struct Tiles {
    GroupOrder<Config, Config::kTileM, kUnit> order;
    int rank;

    __device__ Tiles(const Problem& problem, int rank) : order(problem.arguments, problem.shape, problem.order), rank(rank) {}
    __device__ int count() const { return order.count; }

    __device__ OutputTile at(unsigned index) {
      OutputTile tile = order.at(index);
      tile.column = (tile.column * kCluster + rank) * Tiled::kColumns;
      return tile;
    }

    // Each instruction has a loop of its own, which ends its products before the paths join again.
    template <int Height, class Wgmma, class... Taller, class... Rest>
    __device__ static int multiply_rows(List<Wgmma, Taller...>, int rows, Rest&&... rest) {
      if constexpr (sizeof...(Taller) > 0) {
        if (rows > Height) return multiply_rows<Height + kUnit>(List<Taller...>(), rows, rest...);
      }
      const int last_stage = Loop::template multiply<Wgmma, Height>(rest...);
      wgmma_wait<0>();
      return last_stage;
    }

    template <class... Rest>
    __device__ static int multiply(const OutputTile& tile, Stages& stages, const char* tiles, int first_block, int steps, int lane, Rest&&... rest) {
      const int rows = tile.end_row - tile.row;
      if constexpr (Config::kTransposed) {
        return multiply_rows<kUnit>(typename Config::Wgmmas(), rows, stages, tiles, first_block, steps, lane, rest...);
      } else {
        if (64 * first_block < rows) return multiply_rows<Config::kTileN>(typename Config::Wgmmas(), rows, stages, tiles, first_block, steps, lane, rest...);
        int previous = 0;
        for (int step = 0; step < steps; ++step, previous = stages.stage, stages.advance()) {
          if (step) Loop::release(stages, previous, lane);
          stages.wait_until_full();
        }
        return previous;
      }
    }
  };

  __device__ static void gather(const Problem& problem, const OutputTile& tile, const Source& b, Stages& stages, char* tiles, int& turn) {
    const GatheredRows<Config, A> rows(problem.arguments, problem.shape, tile);
#pragma unroll 1
    for (typename Loop::Step step(problem.shape, 0); step.k() < problem.shape.k; step.advance(problem.shape), stages.advance()) {
      if (turn--) continue;
      turn = kLoaderWarps - 1;
      char* stage = tiles + stages.stage * Loop::kStageBytes;
      stages.wait_until_empty();
      if (cute::elect_one_sync()) B(problem.shape, b).load(step, stage + (Config::kTransposed ? 0 : A::kBytes), stages.expect(B::bytes(b)));
      rows.copy(problem.arguments, problem.shape, step.k(), stage + (Config::kTransposed ? B::kBytes : 0));
      cutlass::arch::cpasync_barrier_arrive_noinc(stages.full_barrier());
    }
  }

  // Finding a tile takes the whole warp.
  __device__ static void load_tiles(const Problem& problem, Stages stages, char* shared, int rank, [[maybe_unused]] int turn) {
    const int steps = Loop::Step::count(problem.shape);
    wait_for_previous_kernel();
    Tiles tiles(problem, rank);
    for (int index = blockIdx.x / kCluster; index < tiles.count(); index += gridDim.x / kCluster) {
      const OutputTile tile = tiles.at(index);
      const Share share{tile.batch, 0, steps};
      const Source a = Tiled::source_of_a(problem, tile, share, rank), b = Tiled::source_of_b(problem, tile, share, rank);
      if constexpr (Config::kGathers) {
        gather(problem, tile, b, stages, shared + Config::kStagesOffset, turn);
      } else {
        if (Stages own = stages; cute::elect_one_sync()) Loop::load(own, shared + Config::kStagesOffset, problem.shape, Config::kTransposed ? b : a, Config::kTransposed ? a : b, 0, steps);
        __syncwarp();
        stages.skip(steps);
      }
    }
    Tiled::end_loads(stages);
    if constexpr (Config::kGathers) await_own_copies();
  }

  __device__ static void run(const Problem& problem) {
    extern __shared__ __align__(1024) char shared[];
    const int warp = cutlass::canonical_warp_idx_sync(), lane = threadIdx.x % 32, rank = blockIdx.x % kCluster;
    const Stages stages(shared + Config::kBarriersOffset);

    if (const int line = 32 * threadIdx.x; blockIdx.x == 0 && line <= problem.shape.batch) prefetch_line(problem.arguments.offsets_data + line);
    if (!Config::kGathers && warp == 1 && lane < A::kMaps) prefetch_maps(problem.a[lane]);
    Tiled::begin_set_up(problem, stages, warp, lane, 1 + 32 * Config::kGathers);
    if constexpr (kCluster > 1) cute::cluster_wait();
    else __syncthreads();
    Tiled::take_roles(warp, [&] { if (warp < Tiled::kLoaderWarp + kLoaderWarps) load_tiles(problem, stages, shared, rank, warp - Tiled::kLoaderWarp); },
                      [&] { Tiled::template compute_tiles<Tiles>(problem, stages, shared, rank, warp, lane); });
  }
#endif
};

}  // namespace cutlass_gen
