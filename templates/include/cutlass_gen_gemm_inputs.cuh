// How the direct kernels load a GEMM's inputs with TMA. Another family may bring its own `Inputs`.
#pragma once

#include "cutlass_gen_hopper.cuh"

namespace cutlass_gen {

// Elements along k in one stage.
template <class Op>
inline constexpr int kStepDepth = 128 / sizeof(typename Op::Input);
inline constexpr int kInstructionsInAStep = 4;

// Where a block reads one input.
struct Source {
  const CUtensorMap* maps;  // As many as its tile's kMaps.
  int row, rows_left, batch;
  bool read_once;  // Then it should not push anything else out of L2.
  int part = 0;          // Of the blocks that share the tile, which one this is,
  uint16_t sharers = 1;  // and a bit for the rank of each.
};

// How a tile holds float32: as tf32, as it is, or as three bfloat16 that add up to it.
enum class Floats { kRounded, kWhole, kInParts };

// Rows x kStepK of one input, in shared memory. Blocks that share it each load a part and multicast it.
// In a gated tile, runs of the gate's rows and of the up projection's take turns, so that one thread gets both sums.
template <class Op, int Rows, bool KContiguous, int Sharers, bool Gated = false, Floats Held = Floats::kRounded, int StepK = kStepDepth<Op>>
struct InputTile {
  using Input = typename Op::Input;
  using Shape = typename Op::Shape;
  using Element = std::conditional_t<Held == Floats::kInParts, uint16_t, Input>;
  static constexpr bool kKContiguous = KContiguous, kInterleaves = Gated && KContiguous;
  static constexpr int kRows = Rows, kSharers = Sharers, kStepK = StepK, kParts = Held == Floats::kInParts ? 3 : 1;
  static constexpr int kBytes = Rows * kStepK * kParts * sizeof(Element), kHalves = Gated ? 2 : 1;
  // Where k is not contiguous, the tile is cut into panels that are one swizzled line wide. Each part is a panel too.
  static constexpr int kLine = KContiguous || Rows / kHalves % kStepK == 0 ? kStepK : Rows / kHalves % 32 == 0 ? 32 : 16;
  static constexpr int kLineBytes = kLine * sizeof(Element), kRun = KContiguous ? 8 : kLine;
  static constexpr int kPanels = KContiguous ? kParts : Rows / kLine, kPanelBytes = kBytes / kPanels;
  static constexpr int kBoxLines = (KContiguous ? Rows : kStepK) / Sharers;
  // TMA is slow to fill rows outside a matrix with zeros, so a second map has a shorter box for the last rows.
  // Whatever then stays in the rest of the tile reaches only accumulators that are never stored.
  static constexpr int kMaps = 2;

  const Source& source;

  __device__ InputTile(const Shape&, const Source& source) : source(source) {}

  // The tile's row for an output. If it is gated, the up projection's follows one run later.
  __host__ __device__ static constexpr int row_for(int output) { return Gated ? output / kRun * 2 * kRun + output % kRun : output; }
  __host__ __device__ static constexpr int lines_for(int outputs) { return Gated ? 2 * ((outputs + 7) & ~7) : outputs; }

  static bool describe(CUtensorMap* maps, const Input* data, int rows, const Shape& shape, int64_t stride, int64_t batch_stride, bool wide_reads = false) {
    constexpr int kEach = sizeof(Input) / sizeof(Element);
    const int depth = kParts > 1 ? kParts * round_up(shape.k, kStepK) : shape.k, lines = KContiguous ? lines_for(rows) : shape.k;
    const Axis line{KContiguous ? depth : kHalves * rows, 1, kLine}, batch{shape.batch, kEach * batch_stride, 1};
    const auto describe_box = [&](CUtensorMap* map, int box) {
      constexpr bool kRounds = std::is_same_v<Input, float> && Held == Floats::kRounded;
      const auto* elements = reinterpret_cast<const Element*>(data);
      const int64_t next = kEach * stride;
      if constexpr (kInterleaves) return describe_tensor(map, elements, {line, {8, next, 8}, {2, lines / 2 * next, 2}, {lines / 16, 8 * next, box / 16}, batch}, kRounds, wide_reads);
      else return describe_tensor(map, elements, {line, {lines, next, box}, batch}, kRounds, wide_reads);
    };
    const int last_lines = KContiguous ? lines % kBoxLines : 0;
    return describe_box(maps, kBoxLines) && (!last_lines || describe_box(maps + 1, last_lines));
  }

#ifdef __CUDACC__
  // What arrives for one step, from all sharers.
  __device__ static int bytes(const Source& source) { return KContiguous ? max(0, min(Rows, lines_for(source.rows_left))) * kParts * kLineBytes : kBytes; }

  // Calls visit(map, offset in the tile, position in a line, line) for each box that this block loads.
  template <class Visit>
  __device__ static void for_each_box(const Source& source, int k, Visit visit) {
    const int first_line = Sharers > 1 ? source.part * kBoxLines : 0;
    const int lines_left = KContiguous ? lines_for(source.rows_left) - first_line : kBoxLines;
    if (lines_left <= 0) return;
    const CUtensorMap* map = lines_left < kBoxLines ? source.maps + 1 : source.maps;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      const int across = panel / kHalves * kLine + panel % kHalves * (source.row + source.rows_left);
      const int x = KContiguous ? k * kParts + panel * kLine : source.row + across;
      visit(map, panel * kPanelBytes + first_line * kLineBytes, x, (KContiguous ? kHalves * source.row : k) + first_line);
    }
  }

  // Calls `Copy` with the coordinates of a box after its other arguments.
  template <class Copy, class... Arguments>
  __device__ static void copy_box(const Source& source, int x, int y, Arguments... arguments) {
    if constexpr (kInterleaves) Copy::copy(arguments..., x, 0, 0, y >> 4, source.batch);
    else Copy::copy(arguments..., x, y, source.batch);
  }

  template <class Step>
  __device__ void load(const Step& step, char* tile, uint64_t* barrier) const {
    using Hint = cute::TMA::CacheHintSm90;
    const auto hint = uint64_t(source.read_once ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL);
    for_each_box(source, step.k(), [&](const CUtensorMap* map, int offset, int x, int y) {
      if constexpr (Sharers > 1) copy_box<cute::SM90_TMA_LOAD_MULTICAST>(source, x, y, map, barrier, source.sharers, hint, tile + offset);
      else copy_box<cute::SM90_TMA_LOAD>(source, x, y, map, barrier, hint, tile + offset);
    });
  }

  // Brings `count` steps into L2. Their readers take turns, because many prefetches of one line are very slow.
  __device__ static void prefetch(const Source& source, int first, int count, unsigned reader, unsigned readers) {
#pragma unroll 1
    for (int step = reader % readers; step < count; step += readers) {
      for_each_box(source, (first + step) * kStepK, [&](const CUtensorMap* map, int, int x, int y) { copy_box<cute::SM90_TMA_LOAD::PREFETCH>(source, x, y, map); });
    }
  }

  __device__ static uint64_t descriptor(const char* tile) { return tile_descriptor<kLineBytes, KContiguous ? 16 : kPanelBytes>(tile); }

  // What moves a descriptor on to the next instruction, which takes 32 bytes of each row.
  static constexpr int kNextK = (KContiguous ? 32 : 32 / sizeof(Element) * kLineBytes) >> 4;
#endif
};

// A position along k.
template <class Op, int Depth = kStepDepth<Op>>
struct MatrixStep {
  int index;

  __device__ MatrixStep(const typename Op::Shape&, int index) : index(index) {}
  __device__ static int count(const typename Op::Shape& shape) { return ceil_div(shape.k, Depth); }
  __device__ int k() const { return index * Depth; }
  __device__ void advance(const typename Op::Shape&) { ++index; }
};

template <class Op>
struct MatrixInputs {
  using Step = MatrixStep<Op>;
  template <int Rows, int Sharers>
  using A = InputTile<Op, Rows, !Op::kTransposeA, Sharers>;
  template <int Rows, int Sharers>
  using B = InputTile<Op, Rows, Op::kTransposeB, Sharers, Op::kGated>;
  static constexpr bool kInParts = false;

  // Fills in a problem's maps of its inputs.
  template <class Kernel, class Problem>
  static int describe(Problem* problem, void* /*workspace*/, cudaStream_t, bool wide_reads = false) {
    return describe_at<Kernel>(problem, problem->arguments, problem->shape, wide_reads);
  }

  template <class Kernel, class Problem>
  static int describe_at(Problem* problem, const typename Op::Arguments& data, const typename Op::Shape& shape, bool wide_reads) {
    const bool accepted = Kernel::A::describe(problem->a, data.a, shape.m, shape, shape.lda, shape.batch_stride_a) &&
                          Kernel::B::describe(problem->b, data.b, shape.n, shape, shape.ldb, shape.batch_stride_b, wide_reads);
    return accepted ? kSuccess : kTensorMapRefused;
  }
};

}  // namespace cutlass_gen
