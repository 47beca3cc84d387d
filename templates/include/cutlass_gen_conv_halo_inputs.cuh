// How the halo kernel fills shared memory. Each group's channels are padded with zeros to whole quads: the four
// neighbours along k that a thread gives to one instruction.
#pragma once

#include "cutlass_gen_conv_parts.cuh"

#ifdef __CUDACC__

namespace cutlass_gen {

// A quad on its way through registers. It is packed only when it is stored, since that stalls on the loads.
template <int Channels>
struct Quad {
  static constexpr bool kIsAligned = Channels % 4 == 0;
  Words<kIsAligned ? 8 : 2> parts[kIsAligned ? 1 : 4];

  // `first` is its first channel in the group.
  __device__ void read(bool exists, const void* address, int first) {
#pragma unroll
    for (int i = 0; i < (kIsAligned ? 1 : 4); ++i) {
      parts[i] = {};
      if (i < Channels) parts[i].load_if(exists && (kIsAligned || first + i < Channels), static_cast<const uint16_t*>(address) + i);
    }
  }

  __device__ uint2 packed() const {
    if constexpr (kIsAligned) return {parts[0].at[0], parts[0].at[1]};
    else return {__byte_perm(parts[0].at[0], parts[1].at[0], 0x5410), __byte_perm(parts[2].at[0], parts[3].at[0], 0x5410)};
  }
};

// The first output pixel of a tile.
struct TileCorner {
  int image, y, x;
};

// The pixels of x under a tile's windows, with zeros for the padding.
template <class Config>
struct Halo {
  using Input = typename Config::Input;
  static constexpr int kHeight = Config::kHaloHeight, kWidth = Config::kHaloWidth, kPitch = Config::kPitch, kQuads = Config::kQuads;
  static constexpr bool kIsAligned = Config::kChannels % 4 == 0;  // Then copies are asynchronous.
  static constexpr int kPieceBytes = Config::kPieceBytes, kPixelPieces = Config::kTileGroups * kQuads * 8 / kPieceBytes;
  static constexpr int kPieces = Config::kTileImages * kHeight * kWidth * kPixelPieces, kOwnPieces = ceil_div(kPieces, Config::kThreads);

  Quad<Config::kChannels> held[kIsAligned ? 1 : kOwnPieces];

  __device__ static int offset_of_window(int image, int y, int x) {
    return ((image * kHeight + y * Config::kStrideY) * kWidth + x * Config::kStrideX) * kPitch;
  }

  // From the start of a window and of a group.
  __device__ static int offset_of_quad(unsigned quad) {
    const unsigned tap = quad / kQuads;
    return (tap / Config::kKernelX * Config::kDilationY * kWidth + tap % Config::kKernelX * Config::kDilationX) * kPitch + quad % kQuads * 8;
  }

  __device__ static int offset_of_piece(unsigned piece) { return piece / kPixelPieces * kPitch + piece % kPixelPieces * kPieceBytes; }

  __device__ void begin_copy(const Input* data, const typename Config::Shape& shape, TileCorner tile, int first_group, char* to) {
    const int top = tile.y * Config::kStrideY - shape.padding_y, left = tile.x * Config::kStrideX - shape.padding_x, pixel_stride = shape.lda;
    const Input* corner = data + ((int64_t(tile.image) * shape.height + top) * shape.width + left) * pixel_stride + first_group * Config::kChannels;
    settle(corner);
#pragma unroll(kIsAligned ? 4 : kOwnPieces)
    for (int i = 0; i < kOwnPieces; ++i) {
      const unsigned piece = i * Config::kThreads + threadIdx.x, pixel = piece / kPixelPieces, quad = piece % kPixelPieces * (kPieceBytes / 8);
      const unsigned line = pixel / kWidth, x = pixel % kWidth, y = Config::kTileImages > 1 ? line % kHeight : line;
      const unsigned image = Config::kTileImages > 1 ? line / kHeight : 0, group = quad / kQuads, channel = quad % kQuads * 4;
      const bool is_inside = top + y < unsigned(shape.height) && left + x < unsigned(shape.width) && tile.image + image < shape.images && first_group + group < shape.batch;
      const Input* const from = corner + (((image * shape.height + y) * shape.width + x) * pixel_stride + group * Config::kChannels + channel);
      if constexpr (!kIsAligned) {
        held[i].read(is_inside && piece < kPieces, from, channel);
      } else if (piece < kPieces) {
        const auto place = uint32_t(__cvta_generic_to_shared(to + offset_of_piece(piece)));
        const int bytes = is_inside ? kPieceBytes : 0;  // The rest is filled with zeros.
        if constexpr (kPieceBytes == 16) asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(place), "l"(from), "r"(bytes) : "memory");
        else asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(place), "l"(from), "r"(bytes) : "memory");
      }
    }
  }

  __device__ void end_copy(char* to) const {
    if constexpr (kIsAligned) {
      asm volatile("cp.async.wait_all;" ::: "memory");
    } else {
#pragma unroll
      for (int i = 0; i < kOwnPieces; ++i) {
        const unsigned piece = i * Config::kThreads + threadIdx.x;
        if (piece < kPieces) *reinterpret_cast<uint2*>(to + offset_of_piece(piece)) = held[i].packed();
      }
    }
    __syncthreads();
  }
};

// The output channels that a warp computes at one time: part of one group's, or those of several whole groups.
template <class Config>
struct Pass {
  static constexpr int kInAGroup = Config::kTileN / Config::kWarpN, kCount = Config::kTileGroups / Config::kPassGroups * kInAGroup;
  int group_in_tile, first_channel, channels;

  __device__ Pass(const typename Config::Shape& shape, int first_group, int first_column, unsigned index) {
    group_in_tile = index / kInAGroup * Config::kPassGroups;
    const int group = first_group + group_in_tile, column = first_column + index % kInAGroup * Config::kWarpN;
    first_channel = group * shape.n + column;
    channels = min(Config::kPassGroups, shape.batch - group) * shape.n - column;
  }

  // Channels are dealt to the instruction's rows so that each thread ends with vectors of neighbours.
  __device__ static int channel_of(int index, int lane) {
    constexpr int kVector = Config::kVector;
    return (index / kVector * 8 + lane / 4) * kVector + index % kVector;
  }
};

// Stores a block's weights as the instruction's fragments: by pass, step, 16 channels and lane.
template <class Config>
__device__ inline void arrange_weights(const typename Config::Input* data, const typename Config::Shape& shape, int first_group, int first_column, uint4* to) {
  constexpr int kQuads = Config::kQuads, kBlocks = Config::kWarpN / 16, kWarps = Config::kThreads / 32;
  constexpr int kFragments = Pass<Config>::kCount * Config::kSteps * kBlocks, kEach = ceil_div(kFragments, kWarps), kBatch = ceil_div(kEach, ceil_div(kEach, 9));
  const int lane = threadIdx.x % 32;
#pragma unroll 1
  for (unsigned first = threadIdx.x / 32; first < kFragments; first += kBatch * kWarps) {
    Quad<Config::kChannels> held[kBatch][2];
#pragma unroll
    for (int i = 0; i < 2 * kBatch; ++i) {
      const unsigned fragment = first + i / 2 * kWarps, quad = fragment / kBlocks % Config::kSteps * 4 + lane % 4, channel = quad % kQuads * 4;
      const Pass<Config> pass(shape, first_group, first_column, fragment / kBlocks / Config::kSteps);
      const int row = pass.channel_of(fragment % kBlocks * 2 + i % 2, lane);
      const bool exists = fragment < kFragments && row < pass.channels && quad < Config::kWindowQuads;
      held[i / 2][i % 2].read(exists, data + (unsigned(pass.first_channel + row) * shape.k + quad / kQuads * Config::kChannels + channel), channel);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const uint2 upper = held[i][0].packed(), lower = held[i][1].packed();
      if (first + i * kWarps < kFragments) to[(first + i * kWarps) * 32 + lane] = {upper.x, lower.x, upper.y, lower.y};
    }
  }
}

}  // namespace cutlass_gen
#endif
