// The main loop of CUTLASS's device::Gemm or GemmBatched. Their own kernels read one epilogue operand, stop at 65535
// batches, and split k by rounding each partial sum to the output's type.
#pragma once

#include "cutlass_gen_classic.cuh"

#include <cutlass/gemm/device/gemm.h>
#include <cutlass/gemm/device/gemm_batched.h>

namespace cutlass_gen {

template <class Config, class Element = CutlassType<typename Config::Input>>
using StockGemm = cutlass::gemm::device::Gemm<
    Element, Layout<Config::kTransposeA>, Element, Layout<Config::kTransposeB>, typename Config::Staged, Layout<false>, typename Config::Accumulator,
    typename Config::OperatorClass, typename Config::Architecture, typename Config::Tile, typename Config::WarpTile, typename Config::Instruction,
    StockOutput<Config>, cutlass::gemm::threadblock::GemmIdentityThreadblockSwizzle<>, Config::kStages, Config::kAlignmentA, Config::kAlignmentB,
    /*SplitKSerial*/ false, typename Config::Operator>;

template <class Config, class Element = CutlassType<typename Config::Input>>
using StockGemmBatched = cutlass::gemm::device::GemmBatched<
    Element, Layout<Config::kTransposeA>, Element, Layout<Config::kTransposeB>, typename Config::Staged, Layout<false>, typename Config::Accumulator,
    typename Config::OperatorClass, typename Config::Architecture, typename Config::Tile, typename Config::WarpTile, typename Config::Instruction,
    StockOutput<Config>, cutlass::gemm::threadblock::GemmBatchedIdentityThreadblockSwizzle, Config::kStages, Config::kAlignmentA, Config::kAlignmentB,
    typename Config::Operator>;

template <class Config, bool Batched>
struct MatrixLoop {
  using Device = std::conditional_t<Batched, StockGemmBatched<Config>, StockGemm<Config>>;
  using Stock = typename Device::GemmKernel;
  using Mma = typename Stock::Mma;
  using Shape = typename Config::Shape;

  typename Mma::IteratorA::Params of_a;
  typename Mma::IteratorB::Params of_b;

  MatrixLoop(const Shape& shape, int) : of_a(typename Device::LayoutA(shape.lda)), of_b(typename Device::LayoutB(shape.ldb)) {}

  __device__ void multiply(const typename Config::Arguments& arguments, const Shape& shape, Place tile, int split, int splits,
                           typename Mma::SharedStorage& shared, int warp, typename Mma::FragmentC& accumulators) const {
    constexpr int kTileK = Config::Tile::kK;
    const int64_t steps = ceil_div(shape.k, kTileK);
    const int first_step = steps * split / splits, end_step = steps * (split + 1) / splits, thread = threadIdx.x;
    const int k_begin = first_step * kTileK, k_end = min(int64_t(end_step) * kTileK, int64_t(shape.k));
    if (end_step == first_step) return;
    typename Mma::IteratorA a(of_a, for_cutlass(arguments.a + tile.batch * shape.batch_stride_a), {shape.m, k_end}, thread, {tile.row, k_begin});
    typename Mma::IteratorB b(of_b, for_cutlass(arguments.b + tile.batch * shape.batch_stride_b), {k_end, shape.n}, thread, {k_begin, tile.column});
    Mma(shared, thread, warp, thread % 32)(end_step - first_step, accumulators, a, b, accumulators);
  }
};

}  // namespace cutlass_gen
