// How the mma kernel copies rows of a that an index names.
#pragma once

#include "cutlass_gen_gemm_groups.cuh"
#include "cutlass_gen_gemm_mma_inputs.cuh"

namespace cutlass_gen {

template <class Op>
struct GatheredInputs : CopiedInputs<Op> {
#ifdef __CUDACC__
  template <class Config>
  struct A {
    using Tile = SharedTile<Config::kTileM, Config::kStepBytes>;
    using Copy = TileCopy<Tile, Config::kThreads>;
    static constexpr bool kKContiguous = true;
    static constexpr int kEach = sizeof(typename Op::Input);

    const char* next;  // This thread's first chunk in row 0.
    uint32_t row_bytes;
    int k_left, rows[Copy::kPasses];

    template <class Problem>
    __device__ A(const Problem& problem, const Span& span)
        : next(reinterpret_cast<const char*>(problem.arguments.a + span.k) + Copy::own_byte()), row_bytes(problem.shape.lda * kEach), k_left(span.end_k - span.k - Copy::own_byte() / kEach) {
#pragma unroll
      for (int i = 0; i < Copy::kPasses; ++i) rows[i] = gathered_row<Op>(problem.arguments, problem.shape, span.row + i * Copy::kLinesAPass + Copy::own_line(), span.rows);
    }

    __device__ void copy(char* tile, int part, int parts) const {
      Copy::begin(tile, [&](int lines, int bytes) {
        const int row = rows[lines / Copy::kLinesAPass];
        return Chunk{next + uint64_t(unsigned(row)) * row_bytes + bytes, row >= 0 && bytes / kEach < k_left};
      }, part, parts);
    }

    __device__ void advance() { next += Config::kStepBytes, k_left -= Config::kStepBytes / kEach; }
  };
#endif
};

}  // namespace cutlass_gen
