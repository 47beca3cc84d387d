// Exact float32 on tensor cores. Each number is the sum of three bfloat16 parts, and of the nine products of parts the
// three smallest lie below float32's last bit.
#pragma once

#include "cutlass_gen_epilogue.cuh"
#include "cutlass_gen_gemm_main_loop.cuh"

namespace cutlass_gen {

// The input on the instruction's 64-row side is cut into parts in registers. The other, `a` if `Swapped`, is packed so.
template <class Op, bool Swapped>
struct Float32Parts {
#ifdef __CUDACC__
  // With it, even the parts of denormals are normal numbers. Sums from 2^79 on overflow, and finish() mends those.
  static constexpr float kScale = 0x1p24f;

  __device__ static void cut(float2 pair, uint32_t& large, uint32_t& middle, uint32_t& small) {
    const auto take = [&](uint32_t& part) {
      part = pack<__nv_bfloat16>(pair.x, pair.y);
      const float2 taken = unpack<__nv_bfloat16>(part);
      pair = {pair.x - taken.x, pair.y - taken.y};
    };
    pair = {pair.x * kScale, pair.y * kScale};
    take(large), take(middle), take(small);
  }

  template <class Left>
  __device__ static float2 pair_at(const char* tile, int row, int k) {
    if constexpr (Left::kKContiguous) return *reinterpret_cast<const float2*>(tile + swizzled<128>(row, k * 4));
    const auto at = [&](int line) { return *reinterpret_cast<const float*>(tile + row / 32 * Left::kPanelBytes + swizzled<128>(line, row % 32 * 4)); };
    return {at(k), at(k + 1)};
  }

  // Issues one step on a block of 64 rows.
  template <class Wgmma, class Left, class Right, int Count>
  __device__ static void multiply(float (&sums)[Count], const char* tile, int block, uint64_t right) {
    const int row = block * 64 + threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4, k = threadIdx.x % 4 * 2;
    uint32_t left[3][8];
#pragma unroll
    for (int i = 0; i < 8; ++i) cut(pair_at<Left>(tile, row + i % 2 * 8, k + i / 2 * 8), left[0][i], left[1][i], left[2][i]);
    pin(left[0]), pin(left[1]), pin(left[2]);
    wgmma_fence();
    // The smallest products come first, while truncating their sum loses least.
    constexpr int kOfLeft[] = {2, 1, 0, 1, 0, 0}, kOfRight[] = {0, 1, 2, 0, 1, 0};
#pragma unroll
    for (int i = 0; i < 12; ++i) {
      Wgmma::multiply(sums, left[kOfLeft[i / 2]] + i % 2 * 4, right + kOfRight[i / 2] * (Right::kPanelBytes >> 4) + i % 2 * Right::kNextK, i);
    }
  }

  template <class Problem>
  __device__ static float plain_sum(const Problem& problem, const Share& share, int64_t row_of_a, int64_t row_of_b) {
    const auto& shape = problem.shape;
    const float* a = problem.arguments.a + share.batch * shape.batch_stride_a + row_of_a * (Op::kTransposeA ? 1 : shape.lda);
    const float* b = problem.arguments.b + share.batch * shape.batch_stride_b + row_of_b * (Op::kTransposeB ? shape.ldb : 1);
    float sum = 0;
#pragma unroll 4
    for (int k = share.first_step * kStepDepth<Op>; k < min(shape.k, (share.first_step + share.steps) * kStepDepth<Op>); ++k) {
      sum = fmaf(a[k * (Op::kTransposeA ? shape.lda : 1)], b[k * (Op::kTransposeB ? 1 : shape.ldb)], sum);
    }
    return sum;
  }

  // Undoes the scaling. A sum that met an infinity or a NaN, or that overflowed, is computed again without parts.
  template <class B, int Blocks, int Count, class Problem>
  __device__ static void finish(float (&sums)[Blocks][Count], const Problem& problem, Place tile, const Share& share, int first_block) {
    constexpr float kUnscale = 1 / (kScale * kScale);
#pragma unroll
    for (int block = 0; block < Blocks; ++block) {
      // Rows outside the inputs hold anything.
      const auto if_wanted = [&](int i, float sum, auto mend) {
        const int left = (first_block + block) * 64 + threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4 + i / 2 % 2 * 8;
        const int right = i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2, row = tile.row + (Swapped ? right : left), of_b = Swapped ? left : right;
        const int column = tile.column + of_b / (B::kHalves * B::kRun) * B::kRun + of_b % B::kRun;
        if (!isfinite(sum) && row < problem.shape.m && column < problem.shape.n) mend(row, column + of_b / B::kRun % B::kHalves * problem.shape.n);
      };
      bool any = false;
#pragma unroll
      for (int i = 0; i < Count; ++i) if_wanted(i, sums[block][i] *= kUnscale, [&](int, int) { any = true; });
      // A loop that is not unrolled reaches registers only by comparing indices.
#pragma unroll 1
      for (int i = 0; any && i < Count; ++i) {
        float sum = 0;
#pragma unroll
        for (int j = 0; j < Count; ++j) sum = j == i ? sums[block][j] : sum;
        if_wanted(i, sum, [&](int row_of_a, int row_of_b) { sum = plain_sum(problem, share, row_of_a, row_of_b); });
#pragma unroll
        for (int j = 0; j < Count; ++j) sums[block][j] = j == i ? sum : sums[block][j];
      }
    }
    __syncwarp();
  }
#endif
};

}  // namespace cutlass_gen
