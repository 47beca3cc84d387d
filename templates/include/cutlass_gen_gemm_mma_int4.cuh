// 4-bit weights in the mma kernel. They stay packed in shared memory, and are widened as fragments are read.
#pragma once

#include "cutlass_gen_gemm_mma_inputs.cuh"
#include "cutlass_gen_int4.cuh"

namespace cutlass_gen {

#ifdef __CUDACC__
template <class Config>
struct CopiedInt4 {
  using Element = typename Config::Input;
  static constexpr int kStepK = Config::kStepBytes / sizeof(Element);
  struct Bytes : PackedBytes<Config> {
    static constexpr int kStepBytes = kStepK / 2;
  };
  using Packed = CopiedMatrix<Bytes, Config::kTileN, Config::kWarpN, true, Config::kGated>;
  using Scales = ScaleTile<Config, Config::kTileN, kStepK>;
  struct Tile {
    static constexpr int kScalesOffset = Packed::Tile::kBytes, kBytes = round_up(kScalesOffset + Scales::kBytes, 128);
  };

  const typename Config::Arguments& arguments;
  const typename Config::Shape& shape;
  Packed packed;
  Span span;

  template <class Problem>
  __device__ CopiedInt4(const Problem& problem, const Span& span)
      : arguments(problem.arguments), shape(problem.shape),
        packed(arguments.b, shape.ldb, shape.batch_stride_b, {span.batch, span.row, span.rows, span.k / 2, packed_bytes(span.end_k)}, span.rows), span(span) {}

  // Those that do not exist are zeros, so that the weights past k are finite.
  __device__ void copy_scales(const Element* data, char* to) const {
    constexpr int kInARow = Scales::kColumns / 8, kChunks = Scales::kKindBytes / 16;
    const int groups = scale_groups<Config>(shape.k);
#pragma unroll
    for (int first = 0; first < kChunks; first += Config::kThreads) {
      const unsigned chunk = first + threadIdx.x, line = chunk / kInARow;
      if (chunk >= kChunks) break;
      const int group = scale_group_of<Config>(span.k) + line / Scales::kHalves, column = span.row + chunk % kInARow * 8;
      const Element* from = data + ((int64_t(shape.batch_stride_b ? span.batch : 0) * groups + group) * Scales::kHalves + line % Scales::kHalves) * shape.n + column;
      if constexpr (Config::kAlignedScales) {
        copy_chunk({reinterpret_cast<const char*>(from), group < groups && column < shape.n}, to + 16 * chunk);
      } else {
        for (int i = 0; i < 8; ++i) reinterpret_cast<Element*>(to)[8 * chunk + i] = group < groups && column + i < shape.n ? from[i] : Element(0.f);
      }
    }
  }

  __device__ void copy(char* tile, int part, int parts) const {
    packed.copy(tile, part, parts);
    if (part) return;
    copy_scales(arguments.b_scale_data, tile + Tile::kScalesOffset);
    if constexpr (Config::kZeroPoints) copy_scales(arguments.b_zero_data, tile + Tile::kScalesOffset + Scales::kKindBytes);
  }

  __device__ void advance() { packed.advance(), span.k += kStepK; }

  // A word serves two slices, so they are read in order.
  struct RightReader {
    int own_words, own_scales;
    uint32_t words[Config::kWarpN / 16][2];
    Dequantiser<Config> groups[Config::kWarpN / 16];

    __device__ RightReader(int row, int slice, int lane)
        : own_words(Packed::Tile::offset_of(row + lane % 16, 8 * slice)), own_scales(Tile::kScalesOffset + Scales::offset_of(row, lane) + scale_group_of<Config>(16 * slice) * Scales::kGroupBytes) {}

    __device__ void read(const char* tile, int block, int slice, Fragment& to) {
      const int group = scale_group_of<Config>(16 * slice);
      if (slice % 2 == 0) cute::SM75_U32x2_LDSM_N::copy(*reinterpret_cast<const cute::uint128_t*>(tile + Packed::Tile::moved(own_words, 16 * block, 8 * slice)), words[block][0], words[block][1]);
      if (slice == 0 || group != scale_group_of<Config>(16 * (slice - 1))) groups[block].read(tile + own_scales + group * Scales::kGroupBytes + block * 32 / Scales::kHalves);
#pragma unroll
      for (int i = 0; i < 4; ++i) to[i] = groups[block].weights(words[block][i / 2], i / 2, slice % 2 * 2 + i % 2);
    }
  };
};
#endif

// `Base` says how the rows of a are found.
template <class Base>
struct CopiedInt4Inputs : Base {
#ifdef __CUDACC__
  template <class Config>
  using B = CopiedInt4<Config>;
#endif
};

}  // namespace cutlass_gen
