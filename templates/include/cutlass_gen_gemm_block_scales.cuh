// The scales of a block-scaled product. A step covers one block of k, so they multiply each step's sums as those are promoted.
#pragma once

#include "cutlass_gen_gemm_main_loop.cuh"
#include "cutlass_gen_groups.cuh"

#ifdef __CUDACC__
namespace cutlass_gen {

// Some scales of one input. Their rows seldom suit TMA, so threads read them: four lanes that need the same ones each
// hold another step's, and pass them round. Those lanes are `Apart` from one another.
template <int Count, int Apart>
struct HeldScales {
  static constexpr int kLanes = 4, kALine = 32;
  const float* data;
  unsigned steps, starts[Count];
  float held[Count] = {}, now[Count];

  __device__ static unsigned turn() { return threadIdx.x / Apart % kLanes; }

  // row_of(i) counts from `first`. There are `steps` from `first_step` on.
  template <class RowOf>
  __device__ HeldScales(const float* first, int row_length, int first_step, int steps, RowOf row_of) : data(first + first_step), steps(steps) {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      starts[i] = row_of(i) * row_length + turn();
      asm volatile("" : "+r"(starts[i]));  // Or the main loop would work it out again.
    }
    fetch<Count>(0);
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      if (const unsigned last = turn() * kALine + kALine; last - kALine < steps) prefetch_line(data + (starts[i] - turn() + min(last, steps) - 1));
    }
  }

  template <int Used>
  __device__ void fetch(unsigned step) {
    if (step + turn() >= steps) return;
#pragma unroll
    for (int i = 0; i < Used; ++i) held[i] = data[starts[i] + step];
  }

  template <int Used>
  __device__ void turn_to(unsigned step) {
#pragma unroll
    for (int i = 0; i < Used; ++i) now[i] = __shfl_sync(~0u, held[i], step % kLanes * Apart + threadIdx.x % Apart, kLanes * Apart);
  }
};

template <class Config, class B, bool Transposed, int Blocks>
struct BlockScales {
  static constexpr int kBlock = 128, kColumns = Transposed ? Config::kTileM : Config::kTileN;
  // Along the instruction's columns there is a scale for each row of a, or for each kScaleRun columns of b and each half.
  static constexpr int kRun = [] { if constexpr (Transposed) return 8; else return Config::kScaleRun; }();
  __host__ __device__ static constexpr int count_for(int columns) { return Transposed ? columns / 4 : columns / kRun; }
  using Left = HeldScales<2 * Blocks, 1>;
  using Right = HeldScales<count_for(kColumns), 4>;
  Left left;
  Right right;

  // line_of(i) is within the input's tile. Places outside the input are moved inside it.
  template <class Held, bool OfA, class Problem, class LineOf>
  __device__ static Held hold(const Problem& problem, Place tile, const Share& share, LineOf line_of) {
    const auto& shape = problem.shape;
    const int length = ceil_div(shape.k, kBlock);
    if constexpr (OfA && Config::kGathers) {
      return {problem.arguments.a_scale_data, length, share.first_step, shape.a_rows ? share.steps : 0,
              [&](int i) { return max(0, gathered_row<Config>(problem.arguments, shape, tile.row + line_of(i), shape.m)); }};
    } else if constexpr (OfA) {
      const float* first = problem.arguments.a_scale_data + (int64_t(shape.batch_stride_a ? share.batch : 0) * shape.m + min(tile.row, shape.m - 1)) * length;
      return {first, length, share.first_step, share.steps, [&](int i) { return max(0, min(line_of(i), shape.m - 1 - tile.row)); }};
    } else {
      const float* first = problem.arguments.b_scale_data + int64_t(shape.batch_stride_b ? share.batch : 0) * ceil_div(B::kHalves * shape.n, kBlock) * length;
      return {first, length, share.first_step, share.steps, [&](int i) {
        const unsigned line = line_of(i), column = tile.column + line / (B::kHalves * B::kRun) * B::kRun + line % B::kRun;
        return (min(column, shape.n - 1u) + line / B::kRun % B::kHalves * shape.n) / kBlock;
      }};
    }
  }

  template <class Problem>
  __device__ BlockScales(const Problem& problem, Place tile, const Share& share, int first_block)
      : left(hold<Left, !Transposed>(problem, tile, share, [&](int i) -> int { return (first_block + i / 2) * 64 + threadIdx.x / 32 % 4 * 16 + i % 2 * 8 + threadIdx.x % 32 / 4; })),
        right(hold<Right, Transposed>(problem, tile, share, [&](int i) -> int {
          return Transposed ? i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2 : B::row_for(i / B::kHalves * kRun) + i % B::kHalves * B::kRun;
        })) {}

  template <int Columns>
  __device__ void turn_to(unsigned step) {
    left.template turn_to<2 * Blocks>(step), right.template turn_to<count_for(Columns)>(step);
    if (++step % Left::kLanes == 0) left.template fetch<2 * Blocks>(step), right.template fetch<count_for(Columns)>(step);
  }

  // For the i-th accumulator of a block of rows.
  __device__ float scaled(float sum, int block, int i) const {
    const int eighth = i / 4, own = Transposed ? 2 * eighth + i % 2 : eighth / B::kHalves * 8 / kRun * B::kHalves + eighth % B::kHalves;
    return sum * (left.now[2 * block + i / 2 % 2] * right.now[own]);
  }
};

}  // namespace cutlass_gen
#endif
