// How the direct kernels load a GEMM's inputs with TMA. Another family may bring its own `Inputs`.
#pragma once

#include "cutlass_gen_hopper.cuh"

namespace cutlass_gen {

// Elements along k in one stage.
template <class Op>
inline constexpr int kStepDepth = 128 / sizeof(typename Op::Input);
inline constexpr int kInstructionsInAStep = 4;

// TMA is slow to fill rows outside a matrix with zeros, so the box that holds the last rows is cut short.
// Whatever then stays in the rest of the tile reaches only accumulators that are never stored.
struct InputMaps {
  CUtensorMap whole, last;
};

// Where a block reads one input.
struct Source {
  const InputMaps* maps;
  int row, rows_left, batch;
  bool read_once;  // Then it should not push anything else out of L2.
};

// Rows x kStepK of one input, in shared memory. Blocks that share it each load a part and multicast it.
template <class Op, int Rows, bool KContiguous, int Sharers>
struct InputTile {
  using Input = typename Op::Input;
  using Shape = typename Op::Shape;
  static constexpr int kRows = Rows, kSharers = Sharers, kStepK = kStepDepth<Op>, kInstructionK = kStepK / kInstructionsInAStep;
  static constexpr int kBytes = Rows * kStepK * sizeof(Input);
  // Where k is not contiguous, the tile is cut into panels that are one swizzled line wide.
  static constexpr int kLine = KContiguous ? kStepK : Rows % 64 == 0 ? 64 : Rows % 32 == 0 ? 32 : 16;
  static constexpr int kLineBytes = kLine * sizeof(Input);
  static constexpr int kPanels = KContiguous ? 1 : Rows / kLine, kPanelBytes = kBytes / kPanels;
  static constexpr int kBoxLines = (KContiguous ? Rows : kStepK) / Sharers;

  const Source& source;
  int rank;

  __device__ InputTile(const Shape&, const Source& source, int rank) : source(source), rank(rank) {}

  static bool describe(InputMaps* maps, const Input* data, int rows, const Shape& shape, int64_t stride, int64_t batch_stride) {
    const Axis line{KContiguous ? shape.k : rows, 1, kLine}, batch{shape.batch, batch_stride, 1};
    const int lines = KContiguous ? rows : shape.k, last_lines = KContiguous ? rows % kBoxLines : 0;
    return describe_tensor(&maps->whole, data, {line, {lines, stride, kBoxLines}, batch}) &&
           (!last_lines || describe_tensor(&maps->last, data, {line, {lines, stride, last_lines}, batch}));
  }

#ifdef __CUDACC__
  // What arrives for one step, from all sharers.
  __device__ static int bytes(const Source& source) { return KContiguous ? max(0, min(Rows, source.rows_left)) * kLineBytes : kBytes; }

  // Calls visit(map, offset in the tile, position in a line, line) for each box that this block loads.
  template <class Visit>
  __device__ static void for_each_box(const Source& source, int k, int rank, Visit visit) {
    const int first_line = Sharers > 1 ? rank * kBoxLines : 0;
    const int lines_left = KContiguous ? source.rows_left - first_line : kBoxLines;
    if (lines_left <= 0) return;
    const CUtensorMap* map = lines_left < kBoxLines ? &source.maps->last : &source.maps->whole;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      visit(map, panel * kPanelBytes + first_line * kLineBytes, KContiguous ? k : source.row + panel * kLine, (KContiguous ? source.row : k) + first_line);
    }
  }

  template <class Step>
  __device__ void load(const Step& step, char* tile, uint64_t* barrier) const {
    using Hint = cute::TMA::CacheHintSm90;
    const auto hint = uint64_t(source.read_once ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL);
    for_each_box(source, step.k(), rank, [&](const CUtensorMap* map, int offset, int x, int y) {
      if constexpr (Sharers > 1) {
        cute::SM90_TMA_LOAD_MULTICAST_3D::copy(map, barrier, (1 << Sharers) - 1, hint, tile + offset, x, y, source.batch);
      } else {
        cute::SM90_TMA_LOAD_3D::copy(map, barrier, hint, tile + offset, x, y, source.batch);
      }
    });
  }

  // Brings `count` steps into L2. Their readers take turns, because many prefetches of one line are very slow.
  __device__ static void prefetch(const Source& source, int first, int count, unsigned reader, unsigned readers, int rank) {
#pragma unroll 1
    for (int step = reader % readers; step < count; step += readers) {
      for_each_box(source, (first + step) * kStepK, rank, [&](const CUtensorMap* map, int, int x, int y) { cute::SM90_TMA_LOAD_3D::PREFETCH::copy(map, x, y, source.batch); });
    }
  }

  __device__ static uint64_t descriptor(const char* tile) { return tile_descriptor<kLineBytes, KContiguous ? 16 : kPanelBytes>(tile); }

  // What moves a descriptor on to the next instruction.
  static constexpr int kNextK = kInstructionK * (KContiguous ? sizeof(Input) : kLineBytes) >> 4;
#endif
};

template <class Op>
struct MatrixInputs {
  template <int Rows, int Sharers>
  using A = InputTile<Op, Rows, !Op::kTransposeA, Sharers>;
  template <int Rows, int Sharers>
  using B = InputTile<Op, Rows, Op::kTransposeB, Sharers>;

  // A position along k.
  struct Step {
    int index;

    __device__ Step(const typename Op::Shape&, int index) : index(index) {}
    __device__ static int count(const typename Op::Shape& shape) { return ceil_div(shape.k, kStepDepth<Op>); }
    __device__ int k() const { return index * kStepDepth<Op>; }
    __device__ void advance(const typename Op::Shape&) { ++index; }
  };
};

}  // namespace cutlass_gen
