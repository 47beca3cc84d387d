// A first launch copies a convolution's inputs into the workspace, in rows that TMA can address. The tiled kernel follows.
// Either it pads each group's channels with zeros, or it unfolds x into a matrix with a row for each window.
#pragma once

#include "cutlass_gen_conv_inputs.cuh"
#include "cutlass_gen_gemm_tiled.cuh"

namespace cutlass_gen {

template <class Config>
struct RepackedConv {
  static constexpr int kThreads = 256, kBlocksAtOnce = 0;
  using Input = typename Config::Input;
  using Arguments = typename Config::Arguments;
  using Shape = typename Config::Shape;
  using Schedule = typename TiledGemm<Config>::Schedule;
  using Piece = Vector<Input, 8>;  // What one thread writes.

  struct Problem {
    const Input *x, *w;
    Piece *new_x, *new_w;
    unsigned x_pieces, w_pieces, length;  // That of a row, without its padding.
    Shape shape;
    Divisor pieces_a_row, out_width, out_height;
    Divisor run, runs_across;  // A run is the part of a window that is contiguous in x.
  };

  static int launch(const Arguments& arguments, const Shape& shape, const Schedule& schedule, void* workspace, cudaStream_t stream) {
    if (const int status = prepare<RepackedConv>(0)) return status;
    const int taps = shape.kernel_y * shape.kernel_x, length = Config::kUnfolds ? shape.k : shape.channels;
    const int padded = round_up(length, Config::kMultiple), k = Config::kUnfolds ? padded : taps * padded;
    const int64_t x_pieces = (Config::kUnfolds ? shape.m : int64_t(shape.images) * shape.height * shape.width * shape.batch) * (padded / 8);
    const int64_t w_pieces = padded == length ? 0 : shape.ldd * (k / 8);
    if (x_pieces + w_pieces > INT32_MAX) return kSizeOutOfRange;
    const auto after = [](Piece* start, int64_t pieces) { return start + (pieces + 15) / 16 * 16; };
    Piece *const new_x = static_cast<Piece*>(workspace), *const new_w = after(new_x, x_pieces);

    const int runs_across = shape.dilation_x > 1 ? shape.kernel_x : 1;
    const Problem problem{arguments.a, arguments.b, new_x, new_w, unsigned(x_pieces), unsigned(w_pieces), unsigned(length), shape,
                          Divisor(padded / 8), Divisor(shape.out_width), Divisor(shape.out_height),
                          Divisor(shape.kernel_x / runs_across * shape.channels), Divisor(runs_across)};
    if (const int status = enqueue<RepackedConv>(problem, {ceil_div(x_pieces + w_pieces, kThreads), 0, 1, pdl_if(schedule.pdl)}, stream)) return status;

    Arguments repacked = arguments;
    repacked.a = new_x->at;
    if (w_pieces) repacked.b = new_w->at;
    Shape wider = shape;
    wider.channels = padded, wider.lda = int64_t(shape.batch) * padded, wider.ldb = wider.k = k;
    if (shape.batch > 1) wider.batch_stride_a = padded, wider.batch_stride_b = int64_t(shape.n) * k;
    return TiledGemm<Config>::launch(repacked, wider, schedule, after(new_w, w_pieces), stream);
  }

#ifdef __CUDACC__
  // Reads `Width` elements at a time, from address(row, column). That is null for zeros.
  template <int Width, class Address>
  __device__ static void copy_piece(const Problem& problem, unsigned piece, Piece* to, Address address) {
    const unsigned row = piece / problem.pieces_a_row, first = piece % problem.pieces_a_row * 8;
    const Input* from[8 / Width];
#pragma unroll
    for (int i = 0; i < 8 / Width; ++i) {
      from[i] = first + i * Width < problem.length ? address(row, first + i * Width) : nullptr;
      if (i == 0 && from[0]) prefetch_line(from[0]);
    }
    wait_for_previous_kernel();
    let_next_kernel_start();
    using Part = std::conditional_t<Width == 1, Vector<uint16_t, 1>, Vector<uint32_t, ceil_div(Width, 2)>>;
    Vector<Part, 8 / Width> parts = {};
#pragma unroll
    for (int i = 0; i < 8 / Width; ++i) {
      if (from[i]) parts.at[i] = *reinterpret_cast<const Part*>(from[i]);
    }
    reinterpret_cast<decltype(parts)*>(to)[piece] = parts;
  }

  __device__ static const Input* in_window(const Problem& problem, unsigned window, unsigned k) {
    const Shape& shape = problem.shape;
    const unsigned line = window / problem.out_width, run = k / problem.run;
    const int y = line % problem.out_height * shape.stride_y - shape.padding_y + run / problem.runs_across * shape.dilation_y;
    const int x = window % problem.out_width * shape.stride_x - shape.padding_x + run % problem.runs_across * shape.dilation_x;
    const int64_t in_line = int64_t(x) * shape.channels + k % problem.run, line_length = shape.width * shape.channels;
    if (y < 0 || y >= shape.height || in_line < 0 || in_line >= line_length) return nullptr;
    return problem.x + (int64_t(line / problem.out_height) * shape.height + y) * line_length + in_line;
  }

  __device__ static void run(const Problem& problem) {
    const unsigned piece = blockIdx.x * kThreads + threadIdx.x;
    const auto rows_of = [&](const Input* data) { return [=, &problem](unsigned row, unsigned column) { return data + uint64_t(row) * problem.length + column; }; };
    if (piece < problem.x_pieces) {
      const auto windows = [&](unsigned row, unsigned column) { return in_window(problem, row, column); };
      if constexpr (Config::kUnfolds) copy_piece<Config::kWidthOfX>(problem, piece, problem.new_x, windows);
      else copy_piece<Config::kWidthOfX>(problem, piece, problem.new_x, rows_of(problem.x));
    } else if (piece - problem.x_pieces < problem.w_pieces) {
      copy_piece<Config::kWidthOfW>(problem, piece - problem.x_pieces, problem.new_w, rows_of(problem.w));
    }
  }
#endif
};

}  // namespace cutlass_gen
