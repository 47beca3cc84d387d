// The tiled kernel's epilogue, in the layout that the instruction leaves in registers.
// Of every 64 rows a warp holds 16. Of every 8 columns, a thread holds a pair in row lane / 4 and a pair 8 rows below.
// The warp stores strips of 16 rows through its own two buffers, so it never waits for another warp.
#pragma once

#include "cutlass_gen_epilogue.cuh"
#include "cutlass_gen_hopper.cuh"

namespace cutlass_gen {

// Of a tile. A gated product has two columns of accumulators for each.
template <class Config>
inline constexpr int kOutputColumns = Config::kGated ? Config::kTileN / 2 : Config::kTileN;

#ifdef __CUDACC__
// What a thread has of 8 columns: the upper pair, then the lower.
template <class T>
struct TwoPairs {
  T x, y, z, w;
};

// Two neighbouring elements, kept as loaded: unpacking them early would take a second register and stall on the load.
template <class T>
struct Pair {
  using Bits = std::conditional_t<sizeof(T) == 1, uint16_t, std::conditional_t<sizeof(T) == 2, uint32_t, uint64_t>>;
  Bits bits;

  // Unless it is `Aligned`, a row may end after the first.
  template <bool Aligned>
  __device__ static Pair read(const T* address, bool has_second) {
    if constexpr (Aligned) return {*reinterpret_cast<const Bits*>(address)};
    const T elements[2] = {address[0], address[has_second]};
    Pair pair;
    memcpy(&pair.bits, elements, sizeof bits);
    return pair;
  }
  __device__ Pair from_lane(int lane) const { return {Bits(__shfl_sync(~0u, bits, lane))}; }
  __device__ T operator[](int i) const {
    T elements[2];
    memcpy(elements, &bits, sizeof bits);
    return elements[i];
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
  __device__ TwoPairs<typename Operand::Element> values(const Strips<Config>&, int strip, int) const {
    const auto upper = rows[strip % Config::kRowBlocks][0], lower = rows[strip % Config::kRowBlocks][1];
    return {upper, upper, lower, lower};
  }
};

// One that is the same down a column is spread over the lanes.
template <class Config, class Operand>
struct HeldOperand<Config, Operand, true, false> {
  using Elements = Pair<typename Operand::Element>;
  Elements columns[ceil_div(kOutputColumns<Config>, 64)];

  __device__ void begin_tile(const Strips<Config>& at) {
#pragma unroll
    for (int i = 0; i < ceil_div(kOutputColumns<Config>, 64); ++i) {
      const Place place{at.corner.batch, 0, min(at.corner.column + i * 64 + at.lane * 2, (at.shape.n - 1) & ~1)};
      columns[i] = Elements::template read<!Config::kPlainStores>(Operand::address(at.arguments, at.shape, place), place.column + 1 < at.shape.n);
    }
  }
  __device__ void fetch_strip(const Strips<Config>&, int) {}
  __device__ TwoPairs<typename Operand::Element> values(const Strips<Config>& at, int strip, int i) const {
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
          pairs[strip % 2][i][lower] = Elements::template read<!Config::kPlainStores>(Operand::address(at.arguments, at.shape, place) + i * 8, left > 1);
        }
      }
    }
  }
  __device__ TwoPairs<typename Operand::Element> values(const Strips<Config>&, int strip, int i) const {
    const Elements upper = pairs[strip % 2][i][0], lower = pairs[strip % 2][i][1];
    return {upper[0], upper[1], lower[0], lower[1]};
  }
};

template <class Config, class = typename Config::Operands>
struct TileWriter;

template <class Config, class... Operands>
struct TileWriter<Config, List<Operands...>> : HeldOperand<Config, Operands>... {
  using Output = typename Config::Output;
  using Accumulators = typename Config::Accumulator[Config::kRowBlocks][Config::kTileN / 2];
  static constexpr int kWidth = Strips<Config>::kWidth, kStrips = kOutputColumns<Config> / kWidth * Config::kRowBlocks;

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

  // This thread's results in the i-th 8 columns of a strip.
  __device__ TwoPairs<typename Config::Value> results(const Accumulators& accumulators, int strip, int i) const {
    const auto sums = [&](int column) {
      const auto* own = accumulators[strip % Config::kRowBlocks] + column / 2;
      return TwoPairs<typename Config::Accumulator>{own[0], own[1], own[2], own[3]};
    };
    const auto one = [&](auto... values) { return epilogue_of<Config>(at.arguments, typename Config::Scalars(), values...); };
    const auto four = [&](auto... pairs) { return TwoPairs<typename Config::Value>{one(pairs.x...), one(pairs.y...), one(pairs.z...), one(pairs.w...)}; };
    const int column = at.eighth_of(strip, i) * 8;
    if constexpr (Config::kGated) {
      using B = typename Config::Inputs::template B<Config::kTileN, 1>;
      return four(sums(B::row_for(column)), sums(B::row_for(column) + B::kRun), HeldOperand<Config, Operands>::values(at, strip, i)...);
    } else {
      return four(sums(column), HeldOperand<Config, Operands>::values(at, strip, i)...);
    }
  }

  __device__ static int offset_of(int row, int column) { return swizzled<Config::kStoreBytes>(row, column * sizeof(Output)); }

  __device__ void stage_strip(const Accumulators& accumulators, int strip, char* lines) const {
    const int lane = at.lane;
#pragma unroll
    for (int i = 0; i < kWidth / 8; i += sizeof(Output) == 2 ? 2 : 1) {
      const auto p = results(accumulators, strip, i);
      if constexpr (sizeof(Output) == 2) {
        const auto q = results(accumulators, strip, i + 1);
        auto& line = *reinterpret_cast<cute::uint128_t*>(lines + offset_of(lane % 16, (i + lane / 16) * 8));
        cute::SM90_U32x4_STSM_N::copy(pack<Output>(p.x, p.y), pack<Output>(p.z, p.w), pack<Output>(q.x, q.y), pack<Output>(q.z, q.w), line);
      } else {
        using Two = Vector<Output, 2>;
        *reinterpret_cast<Two*>(lines + offset_of(lane / 4, i * 8 + lane % 4 * 2)) = {narrow<Output>(p.x), narrow<Output>(p.y)};
        *reinterpret_cast<Two*>(lines + offset_of(lane / 4 + 8, i * 8 + lane % 4 * 2)) = {narrow<Output>(p.z), narrow<Output>(p.w)};
      }
    }
  }

  // Where TMA cannot address the output, neighbouring lanes store neighbouring elements.
  __device__ void copy_strip(const char* lines, Place first) const {
    constexpr int kLanes = kWidth < 32 ? kWidth : 32, kRowsAtOnce = 32 / kLanes;
    const int top = at.lane / kLanes, left = at.lane % kLanes, rows = at.shape.m - first.row - top, columns = at.shape.n - first.column - left;
    Output* out = at.arguments.out + first.batch * at.shape.batch_stride_d + (first.row + top) * at.shape.ldd + first.column + left;
#pragma unroll
    for (int row = 0; row < 16; row += kRowsAtOnce, out += kRowsAtOnce * at.shape.ldd) {
#pragma unroll
      for (int column = 0; column < kWidth; column += kLanes) {
        const Output value = *reinterpret_cast<const Output*>(lines + offset_of(top + row, left + column));
        if (row < rows && column < columns) out[column] = value;
      }
    }
  }

  __device__ void store_tile(const Accumulators& accumulators) {
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip, buffer ^= 1) {
      if (strip + 1 < kStrips) fetch_strip(strip + 1);
      char* lines = staging + (warp * 2 + buffer) * 16 * Config::kStoreBytes;
      const Place first = at.corner_of(strip);
      if (!Config::kPlainStores && at.lane == 0) cute::tma_store_wait<1>();
      __syncwarp();
      stage_strip(accumulators, strip, lines);
      if constexpr (!Config::kPlainStores) cute::tma_store_fence();
      __syncwarp();
      if constexpr (Config::kPlainStores) {
        copy_strip(lines, first);
      } else if (at.lane == 0) {
        cute::SM90_TMA_STORE_3D::copy(map, lines, first.column, first.row, first.batch);
        cute::tma_store_arrive();
      }
    }
  }
};
#endif

}  // namespace cutlass_gen
