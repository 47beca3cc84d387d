// GEMM and convolution as plain loops.
#pragma once

#include "cutlass_gen_cpu_floats.cuh"
#include "cutlass_gen_epilogue.cuh"
#include "cutlass_gen_groups.cuh"
#include "cutlass_gen_int4.cuh"

#include <algorithm>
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

// Of a row of a and a row of b, which counts through both halves of a gated product.
template <class Op>
typename Op::Accumulator product_of(const typename Op::Arguments& arguments, const typename Op::Shape& shape, int batch, int64_t row, int64_t column) {
  using Sum = typename Op::Accumulator;
  const int64_t a_step = Op::kTransposeA ? shape.lda : 1, b_step = Op::kTransposeB ? 1 : shape.ldb;
  const auto* a = arguments.a + batch * shape.batch_stride_a + row * (Op::kTransposeA ? 1 : shape.lda);
  const auto* b = arguments.b + batch * shape.batch_stride_b + column * (Op::kTransposeB ? shape.ldb : 1);
  [[maybe_unused]] const int64_t of_a = shape.batch_stride_a ? batch : 0, of_b = shape.batch_stride_b ? batch : 0, columns = int64_t(1 + Op::kGated) * shape.n;
  Sum sum = 0;
  if constexpr (Op::kInt4) {
    for (int k = 0; k < shape.k; k += kInt4Run) {
      const int64_t group = (of_b * scale_groups<Op>(shape.k) + scale_group_of<Op>(k)) * columns + column;
      float zero = 8, values[kInt4Run], run[kInt4Run] = {};
      if constexpr (Op::kZeroPoints) zero = arguments.b_zero_data[group];
      for (int i = 0; i < kInt4Run; ++i) values[i] = int4_at(b + k / 2, i) - zero;
      std::copy_n(a + k, min(kInt4Run, shape.k - k), run);
      sum += dot<Sum>(run, 1, values, 1, kInt4Run) * arguments.b_scale_data[group];
    }
  } else if constexpr (Op::kBlockScaled) {
    constexpr int kBlock = 128;
    const int blocks = ceil_div(shape.k, kBlock);
    const float* a_scales = arguments.a_scale_data + (of_a * shape.m + row) * blocks;
    const float* b_scales = arguments.b_scale_data + (of_b * ceil_div(columns, kBlock) + column / kBlock) * blocks;
    for (int block = 0, k = 0; block < blocks; ++block, k += kBlock) {
      sum += dot<Sum>(a + k * a_step, a_step, b + k * b_step, b_step, min(kBlock, shape.k - k)) * (a_scales[block] * b_scales[block]);
    }
  } else {
    sum = dot<Sum>(a, a_step, b, b_step, shape.k);
  }
  return sum;
}

template <class Op>
void gemm_on_cpu(const typename Op::Arguments& arguments, const typename Op::Shape& shape) {
  using Epilogue = VectorEpilogue<Op, 1>;
  for (int batch = 0; batch < shape.batch; ++batch) {
    Group group{0, shape.m};
    if constexpr (Op::kGrouped) group = Group::at(arguments.offsets_data, shape, batch);
    for (int column = 0; column < shape.n; ++column) {
      for (int row = group.start; row < group.start + group.rows; ++row) {
        int of_a = row;
        if constexpr (Op::kGathers) of_a = gathered_row<Op>(arguments, shape, row, shape.m);
        const auto sum = [&](int of_b) -> typename Epilogue::Accumulators { return {of_a < 0 ? 0 : product_of<Op>(arguments, shape, batch, of_a, of_b)}; };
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
