// The main loop of CUTLASS's implicit GEMM. Its own kernel reads one epilogue operand, and addresses x in 32 bits.
// A group is a convolution of its own, whose pixels lie `lda` elements apart.
#pragma once

#include "cutlass_gen_classic.cuh"

#include <cutlass/conv/kernel/default_conv2d_fprop.h>

namespace cutlass_gen {

using Nhwc = cutlass::layout::TensorNHWC;
using ConvProblem = cutlass::conv::Conv2dProblemSize;

// Reads each window as one run of k elements, so that few channels still fill a step. CUTLASS's iterator for few
// channels also reads the pixels below a window, and a NaN among those would spread.
template <class StockWindows, int TileK>
struct FlatWindows {
  using Shape = typename StockWindows::Shape;
  using Element = typename StockWindows::Element;
  using Layout = Nhwc;
  using ThreadMap = typename StockWindows::ThreadMap;
  using AccessType = typename StockWindows::AccessType;
  using TensorRef = typename StockWindows::TensorRef;
  using Index = int;
  using LongIndex = int64_t;
  using ConvProblemSize = ConvProblem;
  static constexpr auto kIteratorAlgorithm = cutlass::conv::IteratorAlgorithm::kFewChannels;
  static constexpr auto kStrideSupport = cutlass::conv::StrideSupport::kStrided;
  static constexpr int kConvDim = 2;
  static constexpr int kAccessesPerVector = StockWindows::kAccessesPerVector, kRows = ThreadMap::Iterations::kStrided;
  static constexpr int kOutside = -(1 << 30);

  struct Params {
    cutlass::FastDivmod channels, kernel_x, out_width, out_height;
    int pixel_stride;
  };
  __host__ __device__ static Params getParams(const ConvProblem& problem, const Nhwc& layout) {
    return {problem.C, problem.S, problem.Q, problem.P, layout.stride()[0]};
  }

  // A window's corner, or a tap's place within a window.
  struct Offset {
    int y, x;
    int64_t elements;
  };

  const Params& params;
  const ConvProblem& problem;
  const Element* data;
  Offset corners[kRows], taps[kAccessesPerVector];
  int k, access = 0;

  __device__ FlatWindows(const Params& params, const ConvProblem& problem, const Element* data, int thread, cutlass::MatrixCoord tile)
      : params(params), problem(problem), data(data) {
    const auto first = ThreadMap::initial_offset(thread);
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      int line, image, y, x;
      params.out_width(line, x, tile.row() + first.strided() + i * ThreadMap::Delta::kStrided);
      params.out_height(image, y, line);
      y = y * problem.stride_h - problem.pad_h, x = x * problem.stride_w - problem.pad_w;
      corners[i] = {image < problem.N ? y : kOutside, x, ((int64_t(image) * problem.H + y) * problem.W + x) * params.pixel_stride};
    }
    k = tile.column() + first.contiguous();
    find_taps();
  }

  __device__ void find_taps() {
#pragma unroll
    for (int i = 0; i < kAccessesPerVector; ++i) {
      int tap, channel, y, x;
      params.channels(tap, channel, k + i * AccessType::kElements);
      params.kernel_x(y, x, tap);
      const bool is_inside = y < problem.R;
      y *= problem.dilation_h, x *= problem.dilation_w;
      taps[i] = {y, is_inside ? x : kOutside, (int64_t(y) * problem.W + x) * params.pixel_stride + channel};
    }
  }

  __device__ void advance() {
    k += TileK * problem.split_k_slices;
    find_taps();
  }
  __device__ void set_iteration_index(int index) { access = index; }
  __device__ void operator++() { ++access; }

  __device__ bool valid() const {
    const Offset &corner = corners[access / kAccessesPerVector], &tap = taps[access % kAccessesPerVector];
    return unsigned(corner.y + tap.y) < problem.H && unsigned(corner.x + tap.x) < problem.W;
  }
  __device__ const AccessType* get() const {
    return reinterpret_cast<const AccessType*>(data + corners[access / kAccessesPerVector].elements + taps[access % kAccessesPerVector].elements);
  }
};

template <class Config, class Mma, int Stages = Config::kStages>
struct WithFlatWindows {
  using Type = cutlass::conv::threadblock::ImplicitGemmMultistage<
      typename Config::Tile, FlatWindows<typename Mma::IteratorA, Config::Tile::kK>, typename Mma::SmemIteratorA, Mma::kCacheOpA,
      typename Mma::IteratorB, typename Mma::SmemIteratorB, Mma::kCacheOpB, typename Mma::Policy, Stages>;
};

template <class Config, class Mma>
struct WithFlatWindows<Config, Mma, 2> {
  using Windows = cutlass::conv::threadblock::TileIterator<FlatWindows<typename Mma::IteratorA::TileAccessIterator, Config::Tile::kK>>;
  using Type = cutlass::conv::threadblock::ImplicitGemmPipelined<
      typename Config::Tile, Windows, typename Mma::SmemIteratorA, typename Mma::IteratorB, typename Mma::SmemIteratorB,
      typename Config::Accumulator, Nhwc, typename Mma::Policy>;
};

template <class Config, bool Flat>
struct WindowLoop {
  using Element = CutlassType<typename Config::Input>;
  using Stock = typename cutlass::conv::kernel::DefaultConv2dFprop<
      Element, Nhwc, Element, Nhwc, typename Config::Staged, Nhwc, typename Config::Accumulator, typename Config::OperatorClass,
      typename Config::Architecture, typename Config::Tile, typename Config::WarpTile, typename Config::Instruction, StockOutput<Config>,
      cutlass::gemm::threadblock::GemmIdentityThreadblockSwizzle<>, Config::kStages, typename Config::Operator,
      cutlass::conv::IteratorAlgorithm::kOptimized, cutlass::conv::StrideSupport::kUnity, Config::kAlignmentA, Config::kAlignmentB>::Kernel;
  using Mma = std::conditional_t<Flat, typename WithFlatWindows<Config, typename Stock::Mma>::Type, typename Stock::Mma>;
  using Shape = typename Config::Shape;

  ConvProblem whole, weights;
  typename Mma::IteratorA::Params of_x;
  typename Mma::IteratorB::Params of_w;

  WindowLoop(const Shape& shape, int splits)
      : whole(shape.images, shape.height, shape.width, shape.channels, shape.n, shape.kernel_y, shape.kernel_x,
              shape.out_height, shape.out_width, shape.padding_y, shape.padding_x, shape.stride_y, shape.stride_x,
              shape.dilation_y, shape.dilation_x, cutlass::conv::Mode::kCrossCorrelation, splits),
        weights(whole) {
    if constexpr (Flat) weights.C = shape.k, weights.R = weights.S = 1;
    const cutlass::Tensor4DCoord all_groups(shape.images, shape.height, shape.width, int(shape.lda));
    of_x = Mma::IteratorA::getParams(whole, Nhwc::packed(all_groups));
    of_w = {weights, Nhwc::packed(weights.filter_extent())};
  }

  // The splits take steps of channels in turn, each under every tap.
  __device__ void multiply(const typename Config::Arguments& arguments, const Shape& shape, Place tile, int split, int splits,
                           typename Mma::SharedStorage& shared, int warp, typename Mma::FragmentC& accumulators) const {
    constexpr int kTileK = Config::Tile::kK;
    const int thread = threadIdx.x, steps = weights.R * weights.S * ceil_div(weights.C, kTileK * splits);
    // Offsets count from the tile's first image, so that they stay small in a batch of any size.
    const int pixels = shape.out_height * shape.out_width, image = tile.row / pixels;
    ConvProblem problem = whole;
    problem.N -= image;
    const auto* first_image = arguments.a + int64_t(image) * shape.height * shape.width * shape.lda + tile.batch * shape.batch_stride_a;
    typename Mma::IteratorA x(of_x, problem, for_cutlass(first_image), thread, {tile.row % pixels, split * kTileK});
    typename Mma::IteratorB w(of_w, weights, for_cutlass(arguments.b + tile.batch * shape.batch_stride_b), thread, {split * kTileK, tile.column});
    Mma(shared, thread, warp, thread % 32)(steps, accumulators, x, w, accumulators);
  }
};

}  // namespace cutlass_gen
