// The tiled kernel's epilogue, in the layout that the instruction leaves in registers.
// Of every 64 rows a warp holds 16. Of every 8 columns, a thread holds a pair in row lane / 4 and a pair 8 rows below.
// The warp stores strips of 16 rows through its own two buffers, so it never waits for another warp.
#pragma once

#include "cutlass_gen_epilogue.cuh"
#include "cutlass_gen_hopper.cuh"

#ifdef __CUDACC__

namespace cutlass_gen {

// Two neighbouring elements, kept as loaded: unpacking them early would take a second register and stall on the load.
template <class T>
struct Pair {
  using Bits = std::conditional_t<sizeof(T) == 1, uint16_t, std::conditional_t<sizeof(T) == 2, uint32_t, uint64_t>>;
  Bits bits;

  __device__ static Pair read(const T* address) { return {*reinterpret_cast<const Bits*>(address)}; }
  __device__ Pair from_lane(int lane) const { return {Bits(__shfl_sync(~0u, bits, lane))}; }
  __device__ float operator[](int i) const {
    T elements[2];
    memcpy(elements, &bits, sizeof bits);
    return static_cast<float>(elements[i]);
  }
};

// Where a warp's strips lie. Places outside the output are moved inside it or skipped; TMA drops their results.
template <class Config>
struct Strips {
  static constexpr int kWidth = Config::kStoreBytes / sizeof(typename Config::Output), kRowBlocks = Config::kRowBlocks;
  const typename Config::Arguments& arguments;
  const typename Config::Shape& shape;
  int lane;
  Place corner;

  __device__ Place corner_of(int strip) const { return {corner.batch, corner.row + strip % kRowBlocks * 64, corner.column + strip / kRowBlocks * kWidth}; }
  __device__ static int eighth_of(int strip, int i) { return strip / kRowBlocks * kWidth / 8 + i; }
};

// What a thread keeps of an operand that is the same along a row. values() are those for the i-th 8 columns of a strip.
template <class Config, class Operand, bool = Operand::kHasColumns, bool = Operand::kIsMatrix>
struct HeldOperand {
  typename Operand::Element rows[Config::kRowBlocks][2];

  __device__ void begin_tile(const Strips<Config>& at) {
#pragma unroll
    for (int i = 0; i < Config::kRowBlocks * 2; ++i) {
      const Place place{at.corner.batch, min(at.corner.row + i / 2 * 64 + i % 2 * 8 + at.lane / 4, at.shape.m - 1), 0};
      rows[i / 2][i % 2] = *Operand::address(at.arguments, at.shape, place);
    }
  }
  __device__ void fetch_strip(const Strips<Config>&, int) {}
  __device__ float4 values(const Strips<Config>&, int strip, int) const {
    const float upper = rows[strip % Config::kRowBlocks][0], lower = rows[strip % Config::kRowBlocks][1];
    return {upper, upper, lower, lower};
  }
};

// One that is the same down a column is spread over the lanes.
template <class Config, class Operand>
struct HeldOperand<Config, Operand, true, false> {
  using Elements = Pair<typename Operand::Element>;
  Elements columns[ceil_div(Config::kTileN, 64)];

  __device__ void begin_tile(const Strips<Config>& at) {
#pragma unroll
    for (int i = 0; i < ceil_div(Config::kTileN, 64); ++i) {
      const Place place{at.corner.batch, 0, min(at.corner.column + i * 64 + at.lane * 2, at.shape.n - 2)};
      columns[i] = Elements::read(Operand::address(at.arguments, at.shape, place));
    }
  }
  __device__ void fetch_strip(const Strips<Config>&, int) {}
  __device__ float4 values(const Strips<Config>& at, int strip, int i) const {
    const int eighth = at.eighth_of(strip, i);
    const Elements pair = columns[eighth / 8].from_lane(eighth % 8 * 4 + at.lane % 4);
    return {pair[0], pair[1], pair[0], pair[1]};
  }
};

// A matrix is brought into L2 during the products, and into registers a strip ahead.
template <class Config, class Operand>
struct HeldOperand<Config, Operand, true, true> {
  using Elements = Pair<typename Operand::Element>;
  Elements pairs[2][Strips<Config>::kWidth / 8][2];

  __device__ void begin_tile(const Strips<Config>& at) {
    constexpr int kLine = 128 / sizeof(typename Operand::Element);
    for (int row = at.corner.row + at.lane / 2; row < min(at.corner.row + Config::kRowBlocks * 64, at.shape.m); row += 64) {
      for (int column = at.corner.column + at.lane % 2 * kLine; column < min(at.corner.column + Config::kTileN, at.shape.n); column += 2 * kLine) {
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
        if (place.column + i * 8 < at.shape.n) pairs[strip % 2][i][lower] = Elements::read(Operand::address(at.arguments, at.shape, place) + i * 8);
      }
    }
  }
  __device__ float4 values(const Strips<Config>&, int strip, int i) const {
    const Elements upper = pairs[strip % 2][i][0], lower = pairs[strip % 2][i][1];
    return {upper[0], upper[1], lower[0], lower[1]};
  }
};

template <class Config, class = typename Config::Operands>
struct TileWriter;

template <class Config, class... Operands>
struct TileWriter<Config, List<Operands...>> : HeldOperand<Config, Operands>... {
  using Output = typename Config::Output;
  using Accumulators = float[Config::kRowBlocks][Config::kTileN / 2];
  static constexpr int kWidth = Strips<Config>::kWidth, kStrips = Config::kTileN / kWidth * Config::kRowBlocks;

  Strips<Config> at;
  const CUtensorMap* map;
  char* staging;
  int warp;
  int buffer = 0;  // Alternates across tiles too: a tile may have an odd number of strips.

  template <class Problem>
  __device__ TileWriter(const Problem& problem, char* staging, int warp, int lane)
      : at{problem.arguments, problem.shape, lane}, map(&problem.out), staging(staging), warp(warp) {}

  // Operands are requested before the products, which then hide the latency.
  __device__ void begin_tile(Place tile, int first_block) {
    at.corner = {tile.batch, tile.row + first_block * 64 + warp % 4 * 16, tile.column};
    (HeldOperand<Config, Operands>::begin_tile(at), ...);
  }

  __device__ void fetch_strip([[maybe_unused]] int strip) { (HeldOperand<Config, Operands>::fetch_strip(at, strip), ...); }

  // This thread's results in the i-th 8 columns of a strip: the upper pair, then the lower.
  __device__ float4 results(const Accumulators& accumulators, int strip, int i) const {
    const float* own = accumulators[strip % Config::kRowBlocks] + at.eighth_of(strip, i) * 4;
    const auto one = [&](auto... values) { return epilogue_of<Config>(at.arguments, typename Config::Scalars(), values...); };
    const auto four = [&](auto... held) { return float4{one(own[0], held.x...), one(own[1], held.y...), one(own[2], held.z...), one(own[3], held.w...)}; };
    return four(HeldOperand<Config, Operands>::values(at, strip, i)...);
  }

  __device__ static int offset_of(int row, int column) { return swizzled<Config::kStoreBytes>(row, column * sizeof(Output)); }

  __device__ void stage_strip(const Accumulators& accumulators, int strip, char* lines) const {
    const int lane = at.lane;
#pragma unroll
    for (int i = 0; i < kWidth / 8; i += 4 / sizeof(Output)) {
      const float4 p = results(accumulators, strip, i);
      if constexpr (sizeof(Output) == 2) {
        const float4 q = results(accumulators, strip, i + 1);
        auto& line = *reinterpret_cast<cute::uint128_t*>(lines + offset_of(lane % 16, (i + lane / 16) * 8));
        cute::SM90_U32x4_STSM_N::copy(pack<Output>(p.x, p.y), pack<Output>(p.z, p.w), pack<Output>(q.x, q.y), pack<Output>(q.z, q.w), line);
      } else {
        *reinterpret_cast<float2*>(lines + offset_of(lane / 4, i * 8 + lane % 4 * 2)) = {p.x, p.y};
        *reinterpret_cast<float2*>(lines + offset_of(lane / 4 + 8, i * 8 + lane % 4 * 2)) = {p.z, p.w};
      }
    }
  }

  __device__ void store_tile(const Accumulators& accumulators) {
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip, buffer ^= 1) {
      if (strip + 1 < kStrips) fetch_strip(strip + 1);
      char* lines = staging + (warp * 2 + buffer) * 16 * Config::kStoreBytes;
      if (at.lane == 0) cute::tma_store_wait<1>();
      __syncwarp();
      stage_strip(accumulators, strip, lines);
      cute::tma_store_fence();
      __syncwarp();
      if (at.lane == 0) {
        const Place first = at.corner_of(strip);
        cute::SM90_TMA_STORE_3D::copy(map, lines, first.column, first.row, first.batch);
        cute::tma_store_arrive();
      }
    }
  }
};

}  // namespace cutlass_gen
#endif
