// GEMM and convolution as plain loops.
#pragma once

#include "cutlass_gen_epilogue.cuh"

#include <numeric>

namespace cutlass_gen {

// Separate sums let the compiler use vector instructions, and lose less to rounding.
template <class Sum, class Input>
Sum dot(const Input* a, int64_t a_step, const Input* b, int64_t b_step, int count) {
  constexpr int kSums = 16;
  Sum sums[kSums] = {};
  int k = 0;
  for (; k <= count - kSums; k += kSums) {
    for (int i = 0; i < kSums; ++i) sums[i] += Sum(a[(k + i) * a_step]) * Sum(b[(k + i) * b_step]);
  }
  for (; k < count; ++k) sums[0] += Sum(a[k * a_step]) * Sum(b[k * b_step]);
  return std::accumulate(sums, sums + kSums, Sum(0));
}

template <class Op>
void gemm_on_cpu(const typename Op::Arguments& arguments, const typename Op::Shape& shape) {
  using Epilogue = VectorEpilogue<Op, 1>;
  for (int batch = 0; batch < shape.batch; ++batch) {
    for (int column = 0; column < shape.n; ++column) {
      for (int row = 0; row < shape.m; ++row) {
        const auto* a = arguments.a + batch * shape.batch_stride_a + row * (Op::kTransposeA ? 1 : shape.lda);
        const auto sum = [&](int of_column) -> typename Epilogue::Accumulators {
          const auto* b = arguments.b + batch * shape.batch_stride_b + of_column * (Op::kTransposeB ? shape.ldb : 1);
          return {dot<typename Op::Accumulator>(a, Op::kTransposeA ? shape.lda : 1, b, Op::kTransposeB ? 1 : shape.ldb, shape.k)};
        };
        if constexpr (Op::kGated) Epilogue::store(arguments, shape, {batch, row, column}, sum(column), sum(shape.n + column));
        else Epilogue::store(arguments, shape, {batch, row, column}, sum(column));
      }
    }
  }
}

// `top` and `left` are where the window starts in the image, which may be in the padding.
template <class Sum, class Shape, class Input>
Sum window_sum(const Shape& shape, const Input* image, const Input* filter, int top, int left) {
  Sum sum = 0;
  for (int tap = 0; tap < shape.kernel_y * shape.kernel_x; ++tap) {
    const int y = top + tap / shape.kernel_x * shape.dilation_y, x = left + tap % shape.kernel_x * shape.dilation_x;
    if (y < 0 || y >= shape.height || x < 0 || x >= shape.width) continue;
    sum += dot<Sum>(image + (y * shape.width + x) * shape.lda, 1, filter + tap * shape.channels, 1, shape.channels);
  }
  return sum;
}

template <class Op>
void conv_on_cpu(const typename Op::Arguments& arguments, const typename Op::Shape& shape) {
  using Sum = typename Op::Accumulator;
  for (int row = 0; row < shape.m; ++row) {
    const int line = row / shape.out_width;
    const int top = line % shape.out_height * shape.stride_y - shape.padding_y, left = row % shape.out_width * shape.stride_x - shape.padding_x;
    const auto* image = arguments.a + int64_t(line / shape.out_height) * shape.height * shape.width * shape.lda;
    for (int group = 0; group < shape.batch; ++group) {
      for (int column = 0; column < shape.n; ++column) {
        const auto* filter = arguments.b + group * shape.batch_stride_b + column * shape.ldb;
        const Vector<Sum, 1> sum{window_sum<Sum>(shape, image + group * shape.batch_stride_a, filter, top, left)};
        VectorEpilogue<Op, 1>::store(arguments, shape, {group, row, column}, sum);
      }
    }
  }
}

}  // namespace cutlass_gen
