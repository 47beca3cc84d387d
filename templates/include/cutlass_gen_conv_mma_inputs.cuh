// How the mma kernel copies a convolution's windows. A step runs across taps, so channels need only fill whole chunks.
#pragma once

#include "cutlass_gen_gemm_mma_inputs.cuh"

namespace cutlass_gen {

template <class Op>
struct CopiedWindowInputs : CopiedInputs<Op> {
  struct Prepared {
    Divisor channels, kernel_x, out_width, out_height;

    explicit Prepared(const typename Op::Shape& shape) : channels(shape.channels), kernel_x(shape.kernel_x), out_width(shape.out_width), out_height(shape.out_height) {}
  };

#ifdef __CUDACC__
  template <class Config>
  struct A {
    using Input = typename Op::Input;
    using Tile = SharedTile<Config::kTileM, Config::kStepBytes>;
    using Copy = TileCopy<Tile, Config::kThreads>;
    static constexpr bool kKContiguous = true;
    static constexpr int kChunk = 16 / sizeof(Input), kMostTaps = 16;  // Along either axis.

    const typename Op::Shape& shape;
    const Prepared& divisors;
    const char* images;  // From the tile's first on.
    int k, end_k;
    // For each of this thread's windows: the chunks up to its corner, and a bit for each of its rows and then of its
    // columns that lies within the image.
    int corners[Copy::kPasses];
    uint32_t insides[Copy::kPasses];

    __device__ static uint32_t taps_within(int first, int taps, int dilation, int length) {
      uint32_t bits = 0;
#pragma unroll 1
      for (int tap = 0; tap < taps; ++tap, first += dilation) bits |= uint32_t(unsigned(first) < unsigned(length)) << tap;
      return bits;
    }

    template <class Problem>
    __device__ A(const Problem& problem, const Span& span) : shape(problem.shape), divisors(problem.prepared), k(span.k + Copy::own_byte() / sizeof(Input)), end_k(span.end_k) {
      const int first_image = span.row / divisors.out_width / divisors.out_height;
      images = reinterpret_cast<const char*>(problem.arguments.a + span.batch * shape.batch_stride_a + int64_t(first_image) * shape.height * shape.width * shape.lda);
#pragma unroll
      for (int pass = 0; pass < Copy::kPasses; ++pass) {
        const unsigned window = span.row + pass * Copy::kLinesAPass + Copy::own_line(), line = window / divisors.out_width;
        const int x = window % divisors.out_width * shape.stride_x - shape.padding_x, y = line % divisors.out_height * shape.stride_y - shape.padding_y;
        corners[pass] = (((line / divisors.out_height - first_image) * shape.height + y) * shape.width + x) * Pitch::of<Input>(shape.lda).chunks;
        const uint32_t inside = taps_within(y, shape.kernel_y, shape.dilation_y, shape.height) | taps_within(x, shape.kernel_x, shape.dilation_x, shape.width) << kMostTaps;
        insides[pass] = window < span.rows ? inside : 0;
      }
    }

    __device__ void copy(char* tile, int part, int parts) const {
      Copy::begin(tile, [&](int lines, int bytes) {
        const unsigned own_k = k + bytes / sizeof(Input), tap = own_k / divisors.channels, down = tap / divisors.kernel_x, right = tap % divisors.kernel_x;
        const unsigned in_window = (down * shape.dilation_y * shape.width + right * shape.dilation_x) * Pitch::of<Input>(shape.lda).chunks + own_k % divisors.channels / kChunk;
        const uint32_t needed = 1u << down % kMostTaps | 1u << (kMostTaps + right);
        const int pass = lines / Copy::kLinesAPass;
        return Chunk{images + 16 * int64_t(int(corners[pass] + in_window)), own_k < end_k && (insides[pass] & needed) == needed};
      }, part, parts);
    }

    __device__ void advance() { k += Config::kStepBytes / sizeof(Input); }
  };
#endif
};

}  // namespace cutlass_gen
