// A convolution with few channels in a group. Persistent blocks keep their weights in shared memory, and copy there the
// pixels under one tile of the output, once each. Warps then pick their windows out of that halo for mma.sync.
// The instruction's rows are output channels, and its columns are pixels.
#pragma once

#include "cutlass_gen_conv_halo_inputs.cuh"

namespace cutlass_gen {

template <class Config>
struct HaloConv {
  static constexpr int kThreads = Config::kThreads, kBlocksAtOnce = Config::kBlocksAtOnce;
  static constexpr int kTileImages = Config::kTileImages, kTileHeight = Config::kTileHeight, kTileWidth = Config::kTileWidth;

  using Arguments = typename Config::Arguments;
  using Shape = typename Config::Shape;

  struct Schedule {
    int pdl, early;
  };

  struct Problem {
    Arguments arguments;
    Shape shape;
    Schedule schedule;
    Divisor down, across;
    unsigned tiles, row_bytes;
    unsigned slices_a_group, slices;  // A block stays with one slice of the output's channels.
  };

  static int launch(const Arguments& arguments, const Shape& shape, const Schedule& schedule, void*, cudaStream_t stream) {
    if (const int status = prepare<HaloConv>(Config::kSharedBytes)) return status;
    int multiprocessors;
    if (const int status = count_multiprocessors(&multiprocessors, stream)) return status;
    const unsigned down = ceil_div(shape.out_height, kTileHeight), across = ceil_div(shape.out_width, kTileWidth);
    const unsigned tiles = ceil_div(shape.images, kTileImages) * down * across;
    const unsigned slices_a_group = ceil_div(shape.n, Config::kTileN), slices = slices_a_group * ceil_div(shape.batch, Config::kTileGroups);
    const unsigned walkers = min(tiles, max(1u, multiprocessors * kBlocksAtOnce / slices));
    const Problem problem{arguments, shape, schedule, Divisor(down), Divisor(across), tiles, unsigned(shape.ldd * sizeof(*arguments.out)), slices_a_group, slices};
    return enqueue<HaloConv>(problem, {int64_t(walkers) * slices, Config::kSharedBytes, 1, pdl_if(schedule.pdl && Config::kHasPdl)}, stream);
  }

#ifdef __CUDACC__
  static constexpr int kRowBlocks = Config::kWarpN / 16, kColumnBlocks = Config::kWarpM / 8, kSteps = Config::kSteps, kVector = Config::kVector;
  static constexpr int kTilePixels = kTileImages * kTileHeight * kTileWidth;
  using Accumulators = float[kRowBlocks][kColumnBlocks][4];
  using Writer = PixelWriter<Config, kVector>;

  __device__ static void mma(float (&d)[4], uint4 a, uint2 b) {
#define CUTLASS_GEN_MMA(type)                                                                                            \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))
    if constexpr (std::is_same_v<typename Config::Input, __half>) CUTLASS_GEN_MMA("f16");
    else CUTLASS_GEN_MMA("bf16");
#undef CUTLASS_GEN_MMA
  }

  __device__ static TileCorner corner_of(const Problem& problem, unsigned tile) {
    const unsigned line = tile / problem.across;
    return {int(line / problem.down * kTileImages), int(line % problem.down * kTileHeight), int(tile % problem.across * kTileWidth)};
  }

  __device__ static TileCorner place_in_tile(unsigned pixel) {
    const unsigned line = pixel / kTileWidth;
    if constexpr (kTileImages > 1) return {int(line / kTileHeight), int(line % kTileHeight), int(pixel % kTileWidth)};
    else return {0, int(line), int(pixel % kTileWidth)};
  }

  // Its row of the output, or -1.
  __device__ static int row_of(const Shape& shape, TileCorner tile, int pixel) {
    const TileCorner own = place_in_tile(pixel);
    const int image = tile.image + own.image, y = tile.y + own.y, x = tile.x + own.x;
    const bool exists = pixel < kTilePixels && image < shape.images && y < shape.out_height && x < shape.out_width;
    return exists ? (image * shape.out_height + y) * shape.out_width + x : -1;
  }

  // One group's windows, times all the weights of a pass. `windows` are the addresses of the pass's first group.
  __device__ static void multiply(int group, const uint32_t (&windows)[kColumnBlocks], const int* offsets, const uint4* weights, Accumulators& sums) {
    const int lane = threadIdx.x % 32;
#pragma unroll(kSteps <= 18 ? kSteps : 4)
    for (int step = 0; step < kSteps; ++step) {
      const int quad = offsets[step * 4 + lane % 4] + group * Config::kQuads * 8;
      // Past the window's end, zero weights would not cancel a NaN.
      const bool exists = step < Config::kWindowQuads / 4 || lane % 4 < Config::kWindowQuads % 4;
      uint2 pixels[kColumnBlocks];
#pragma unroll
      for (int j = 0; j < kColumnBlocks; ++j) pixels[j] = exists ? *static_cast<const uint2*>(__cvta_shared_to_generic(windows[j] + quad)) : uint2{};
#pragma unroll
      for (int i = 0; i < kRowBlocks; ++i) {
        const uint4 fragment = weights[(step * kRowBlocks + i) * 32 + lane];
#pragma unroll
        for (int j = 0; j < kColumnBlocks; ++j) mma(sums[i][j], fragment, pixels[j]);
      }
    }
  }

  // Each group has sums of its own, of which its channels are kept: in one block-diagonal product, a NaN would spread.
  __device__ static void multiply_groups(int n, const char* first_group, const int (&window_offsets)[kColumnBlocks], const int* offsets, const uint4* weights, Accumulators& sums) {
    uint32_t windows[kColumnBlocks];
#pragma unroll
    for (int j = 0; j < kColumnBlocks; ++j) settle(windows[j] = __cvta_generic_to_shared(first_group) + window_offsets[j]);
    multiply(0, windows, offsets, weights, sums);
#pragma unroll
    for (int group = 1; group < Config::kPassGroups; ++group) {
      Accumulators own = {};
      multiply(group, windows, offsets, weights, own);
#pragma unroll
      for (int i = 0; i < kRowBlocks * kColumnBlocks * 4; ++i) {
        const int block = i / 4 / kColumnBlocks, j = i / 4 % kColumnBlocks, index = block * 2 + i % 4 / 2;
        if (Pass<Config>::channel_of(index / kVector * kVector, threadIdx.x % 32) >= group * n) sums[block][j][i % 4] = own[block][j][i % 4];
      }
    }
  }

  __device__ static void store(const Problem& problem, const Pass<Config>& pass, const int (&rows)[2 * kColumnBlocks], const Accumulators& sums) {
#pragma unroll
    for (int first = 0; first < 2 * kRowBlocks; first += kVector) {
      typename Writer::Accumulators vectors[2 * kColumnBlocks];
#pragma unroll
      for (int i = 0; i < 2 * kColumnBlocks * kVector; ++i) {
        const int pixel = i / kVector, index = first + i % kVector;
        vectors[pixel].at[i % kVector] = sums[index / 2][pixel / 2][index % 2 * 2 + pixel % 2];
      }
      const int channel = pass.channel_of(first, threadIdx.x % 32);
      if (channel >= pass.channels) continue;
      char* out = reinterpret_cast<char*>(problem.arguments.out + pass.first_channel + channel);
      settle(out);
      const Writer writer(problem.arguments, problem.shape, pass.first_channel + channel);
      writer.store(vectors, [&](int i) { return rows[i] >= 0; }, [&](int i) { return rows[i]; }, [&](int i) { return out + uint64_t(unsigned(rows[i])) * problem.row_bytes; });
    }
  }

  __device__ static void run(const Problem& problem) {
    extern __shared__ __align__(1024) char shared[];
    const Shape& shape = problem.shape;
    const int lane = threadIdx.x % 32, first_pixel = threadIdx.x / 32 * Config::kWarpM;
    const unsigned slice = blockIdx.x % problem.slices, walkers = gridDim.x / problem.slices;
    const int first_group = slice / problem.slices_a_group * Config::kTileGroups, first_column = slice % problem.slices_a_group * Config::kTileN;
    auto* const weights = reinterpret_cast<uint4*>(shared + Config::kWeightsOffset);
    auto* const offsets = reinterpret_cast<int*>(shared + Config::kQuadsOffset);

    for (int quad = threadIdx.x; quad < kSteps * 4; quad += kThreads) offsets[quad] = Halo<Config>::offset_of_quad(min(quad, Config::kWindowQuads - 1));
    int windows[kColumnBlocks];
#pragma unroll
    for (int j = 0; j < kColumnBlocks; ++j) {
      const TileCorner own = place_in_tile(min(first_pixel + j * 8 + lane / 4, kTilePixels - 1));
      windows[j] = Halo<Config>::offset_of_window(own.image, own.y, own.x);
    }
    unsigned tile = blockIdx.x / problem.slices;
    TileCorner next = corner_of(problem, tile);
    Halo<Config> halo;
    wait_for_previous_kernel();
    if (problem.schedule.early) let_next_kernel_start();
    halo.begin_copy(problem.arguments.a, shape, next, first_group, shared + Config::kHalosOffset);
    arrange_weights<Config>(problem.arguments.b, shape, first_group, first_column, weights);

    for (int buffer = 0; tile < problem.tiles; buffer ^= 1) {
      char* const pixels = shared + Config::kHalosOffset + buffer * Config::kHaloBytes;
      // Past its barrier, every warp is also done with the other buffer.
      halo.end_copy(pixels);
      int rows[2 * kColumnBlocks];
#pragma unroll
      for (int i = 0; i < 2 * kColumnBlocks; ++i) rows[i] = row_of(shape, next, first_pixel + i / 2 * 8 + lane % 4 * 2 + i % 2);
      if ((tile += walkers) < problem.tiles) {
        next = corner_of(problem, tile);
        halo.begin_copy(problem.arguments.a, shape, next, first_group, shared + Config::kHalosOffset + (buffer ^ 1) * Config::kHaloBytes);
      }
#pragma unroll 1
      for (int index = 0; index < Pass<Config>::kCount; ++index) {
        const Pass<Config> pass(shape, first_group, first_column, index);
        if (pass.channels <= 0) continue;
        Accumulators sums = {};
        multiply_groups(shape.n, pixels + pass.group_in_tile * Config::kQuads * 8, windows, offsets, weights + index * kSteps * kRowBlocks * 32, sums);
        store(problem, pass, rows, sums);
      }
    }
  }
#endif
};

}  // namespace cutlass_gen
