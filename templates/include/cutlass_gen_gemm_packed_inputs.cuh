// How TMA loads inputs that have been packed.
#pragma once

#include "cutlass_gen_gemm_float32.cuh"
#include "cutlass_gen_gemm_pack.cuh"

namespace cutlass_gen {

template <class Op, bool PacksA, bool PacksB, bool InParts, bool Swapped>
struct PackedInputs : MatrixInputs<Op>, Float32Parts<Op, Swapped>, Packings<Op, PacksA, PacksB, InParts && Swapped, InParts && !Swapped> {
  static constexpr bool kInParts = InParts;
  static constexpr Floats kLeft = InParts ? Floats::kWhole : Floats::kRounded, kRight = InParts ? Floats::kInParts : Floats::kRounded;

  template <int Rows, int Sharers>
  using A = InputTile<Op, Rows, PacksA || !Op::kTransposeA, Sharers, false, Swapped ? kRight : kLeft>;
  template <int Rows, int Sharers>
  using B = InputTile<Op, Rows, PacksB || Op::kTransposeB, Sharers, Op::kGated, Swapped ? kLeft : kRight>;

  template <class Kernel, class Problem>
  static int describe(Problem* problem, void* workspace, cudaStream_t stream, bool wide_reads = false) {
    using Pack = PackInputs<typename Kernel::Configuration>;
    auto data = problem->arguments;
    auto shape = problem->shape;
    const auto packing = Pack::redirect(data, shape, workspace);
    if (const int status = MatrixInputs<Op>::template describe_at<Kernel>(problem, data, shape, wide_reads)) return status;
    return Pack::launch(packing, pdl_if(problem->schedule.pdl), stream);
  }
};

}  // namespace cutlass_gen
