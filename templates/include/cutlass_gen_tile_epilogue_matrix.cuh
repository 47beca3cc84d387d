// An operand of a tile's epilogue that is a matrix. It is brought into L2 during the products, and into registers a strip ahead.
#pragma once

#include "cutlass_gen_tile_epilogue.cuh"

#ifdef __CUDACC__
namespace cutlass_gen {

template <class Config, class Operand>
struct HeldOperand<Config, Operand, true, true> {
  using Elements = Pair<typename Operand::Element>;
  Elements pairs[2][Strips<Config>::kWidth / 8][2];

  __device__ void begin_tile(const Strips<Config>& at) {
    constexpr int kLine = 128 / sizeof(typename Operand::Element);
    for (int row = at.corner.row + at.lane / 2; row < min(at.corner.row + Config::kRowBlocks * Config::kRowStride, at.shape.m); row += Config::kRowStride) {
      for (int column = at.corner.column + at.lane % 2 * kLine; column < min(at.corner.column + kOutputColumns<Config>, at.shape.n); column += 2 * kLine) {
        prefetch_line(Operand::address(at.arguments, at.shape, {at.corner.batch, row, column}));
      }
    }
  }
  __device__ void fetch_strip(const Strips<Config>& at, int strip) {
    const Place first = at.corner_of(strip);
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const Place place{first.batch, min(first.row + lower * 8 + at.lane / 4, at.shape.m - 1), first.column + at.lane % 4 * 2};
#pragma unroll
      for (int i = 0; i < Strips<Config>::kWidth / 8; ++i) {
        pairs[strip % 2][i][lower] = {};
        if (const int left = at.shape.n - place.column - i * 8; left > 0) {
          pairs[strip % 2][i][lower] = Elements::template read<Config::kAlignedPairs>(Operand::address(at.arguments, at.shape, place) + i * 8, left > 1);
        }
      }
    }
  }
  __device__ TwoPairs<typename Operand::Element> values(const Strips<Config>&, int strip, int i) const {
    const Elements upper = pairs[strip % 2][i][0], lower = pairs[strip % 2][i][1];
    return {upper[0], upper[1], lower[0], lower[1]};
  }
};

}  // namespace cutlass_gen
#endif
