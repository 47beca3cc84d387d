// How the direct kernels load a convolution's inputs.
#pragma once

#include "cutlass_gen_gemm_inputs.cuh"

namespace cutlass_gen {

// A position along k: some channels under one tap of the filter. Where a tap's channels end within a step, TMA
// fills up x with zeros, which cancel the weights of the next tap.
template <class Op>
struct WindowStep {
  using Shape = typename Op::Shape;
  static constexpr int kStepK = kStepDepth<Op>;
  int index, tap_x, tap_y, tap_start, channel;

  __device__ WindowStep(const Shape& shape, int index) : index(index) {
    const int per_tap = ceil_div(shape.channels, kStepK), tap = index / per_tap;
    tap_x = tap % shape.kernel_x, tap_y = tap / shape.kernel_x;
    tap_start = tap * shape.channels, channel = index % per_tap * kStepK;
  }
  __device__ static int count(const Shape& shape) { return shape.kernel_y * shape.kernel_x * ceil_div(shape.channels, kStepK); }
  __device__ int k() const { return tap_start + channel; }

  __device__ void advance(const Shape& shape) {
    ++index;
    if ((channel += kStepK) < shape.channels) return;
    channel = 0, tap_start += shape.channels;
    if (++tap_x == shape.kernel_x) tap_x = 0, ++tap_y;
  }
};

// TMA's im2col mode walks from window to window, across rows and images, and reads one tap of each.
// Groups are a fifth and outermost axis, so that zeros follow a group's last channel, and a walk stays within its group.
template <class Op, int Rows, int Sharers, bool Grouped>
struct WindowTile : InputTile<Op, Rows, true, Sharers> {
  using Matrix = InputTile<Op, Rows, true, Sharers>;
  using Input = typename Op::Input;
  using Shape = typename Op::Shape;
  int x, y, image;  // Where the first window that this block loads begins.
  int dilation_x, dilation_y;

  __device__ WindowTile(const Shape& shape, const Source& source)
      : Matrix(shape, source), dilation_x(shape.dilation_x), dilation_y(shape.dilation_y) {
    const unsigned pixel = source.row + (Sharers > 1 ? source.part * Matrix::kBoxLines : 0), line = pixel / shape.out_width;
    x = int(pixel % shape.out_width) * shape.stride_x - shape.padding_x;
    y = int(line % shape.out_height) * shape.stride_y - shape.padding_y;
    image = line / shape.out_height;
  }

  static bool describe(CUtensorMap* maps, const Input* data, int rows, const Shape& shape, int64_t, int64_t) {
    static const auto encode = driver_function<decltype(cuTensorMapEncodeIm2col)>("cuTensorMapEncodeIm2col");
    const cuuint64_t extents[] = {cuuint64_t(shape.channels), cuuint64_t(shape.width), cuuint64_t(shape.height), cuuint64_t(shape.images), cuuint64_t(shape.batch)};
    const cuuint64_t pixel = shape.lda * sizeof(Input), strides[] = {pixel, pixel * shape.width, pixel * shape.width * shape.height, extents[0] * sizeof(Input)};
    // Where windows may begin, counted from the image's first and last pixels.
    const int lower[] = {-shape.padding_x, -shape.padding_y, 0};
    const int upper[] = {shape.padding_x - (shape.kernel_x - 1) * shape.dilation_x, shape.padding_y - (shape.kernel_y - 1) * shape.dilation_y, 0};
    const cuuint32_t hops[] = {1, cuuint32_t(shape.stride_x), cuuint32_t(shape.stride_y), 1, 1};
    const auto describe_box = [&](CUtensorMap* map, int windows) {
      return encode(map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4 + Grouped, const_cast<Input*>(data), extents, strides, lower, upper, Matrix::kStepK, windows, hops,
                    CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                    CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
    };
    const int last_lines = rows % Matrix::kBoxLines;
    return encode && describe_box(maps, Matrix::kBoxLines) && (!last_lines || describe_box(maps + 1, last_lines));
  }

#ifdef __CUDACC__
  __device__ void load(const WindowStep<Op>& step, char* tile, uint64_t* barrier) const {
    const uint16_t right = step.tap_x * dilation_x, down = step.tap_y * dilation_y;
    Matrix::for_each_box(this->source, step.channel, [&](const CUtensorMap* map, int offset, int channel, int) {
      if constexpr (Grouped && Sharers > 1) {
        cute::SM90_TMA_LOAD_IM2COL_MULTICAST_5D::copy(map, barrier, this->source.sharers, tile + offset, channel, x, y, image, this->source.batch, right, down, 0);
      } else if constexpr (Grouped) {
        cute::SM90_TMA_LOAD_IM2COL_5D::copy(map, barrier, tile + offset, channel, x, y, image, this->source.batch, right, down, 0);
      } else if constexpr (Sharers > 1) {
        cute::SM90_TMA_LOAD_IM2COL_MULTICAST_4D::copy(map, barrier, this->source.sharers, tile + offset, channel, x, y, image, right, down);
      } else {
        cute::SM90_TMA_LOAD_IM2COL_4D::copy(map, barrier, tile + offset, channel, x, y, image, right, down);
      }
    });
  }

  // Only weights are worth fetching early: x is usually what the previous kernel is still writing.
  __device__ static void prefetch(const Source&, int, int, unsigned, unsigned) {}
#endif
};

template <class Op, bool Grouped = false>
struct WindowInputs : MatrixInputs<Op> {
  template <int Rows, int Sharers>
  using A = WindowTile<Op, Rows, Sharers, Grouped>;
  using Step = WindowStep<Op>;
};

template <class Op>
using GroupedWindowInputs = WindowInputs<Op, true>;

}  // namespace cutlass_gen
