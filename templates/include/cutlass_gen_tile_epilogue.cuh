// An epilogue in the layout that WGMMA and mma.sync both leave in registers. A warp holds kRowBlocks blocks of 16 rows,
// kRowStride apart. Of every 8 columns, a thread holds a pair in row lane / 4 and a pair 8 rows below.
// The warp stores strips of 16 rows through its own buffers, so it never waits for another warp.
#pragma once

#include "cutlass_gen_epilogue.cuh"
#include "cutlass_gen_fragments.cuh"
#include "cutlass_gen_launch.cuh"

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

// Where a warp's strips lie. Places outside the output are moved inside it or skipped, and are never stored.
template <class Config>
struct Strips {
  static constexpr int kWidth = Config::kStoreBytes / sizeof(typename Config::Output), kRowBlocks = Config::kRowBlocks;
  const typename Config::Arguments& arguments;
  const typename Config::Shape& shape;
  int lane;
  Place corner;
  int end_of_group;

  __device__ int end_row() const { return Config::kGrouped ? end_of_group : shape.m; }
  __device__ Place corner_of(int strip) const { return {corner.batch, corner.row + strip % kRowBlocks * Config::kRowStride, corner.column + strip / kRowBlocks * kWidth}; }
  __device__ static int eighth_of(int strip, int i) { return strip / kRowBlocks * kWidth / 8 + i; }
};

// What a thread keeps of an operand that is the same along a row. values() are those for the i-th 8 columns of a strip.
template <class Config, class Operand, bool = Operand::kHasColumns, bool = Operand::kIsMatrix>
struct HeldOperand {
  static_assert(!Operand::kIsMatrix, "a matrix needs cutlass_gen_tile_epilogue_matrix.cuh");
  typename Operand::Element rows[Config::kRowBlocks][2];

  __device__ void begin_tile(const Strips<Config>& at) {
#pragma unroll
    for (int i = 0; i < Config::kRowBlocks * 2; ++i) {
      const Place place{at.corner.batch, min(at.corner.row + i / 2 * Config::kRowStride + i % 2 * 8 + at.lane / 4, at.shape.m - 1), 0};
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
      columns[i] = Elements::template read<Config::kAlignedPairs>(Operand::address(at.arguments, at.shape, place), place.column + 1 < at.shape.n);
    }
  }
  __device__ void fetch_strip(const Strips<Config>&, int) {}
  __device__ TwoPairs<typename Operand::Element> values(const Strips<Config>& at, int strip, int i) const {
    const int eighth = at.eighth_of(strip, i);
    const Elements pair = columns[eighth / 8].from_lane(eighth % 8 * 4 + at.lane % 4);
    return {pair[0], pair[1], pair[0], pair[1]};
  }
};

// In a gated product, runs of `Run` gates and of as many ups take turns.
template <class Config, int Run, class = typename Config::Operands>
struct TileEpilogue;

template <class Config, int Run, class... Operands>
struct TileEpilogue<Config, Run, List<Operands...>> : HeldOperand<Config, Operands>... {
  using Output = typename Config::Output;
  using Accumulators = typename Config::Accumulator[Config::kRowBlocks][Config::kTileN / 2];
  static constexpr int kWidth = Strips<Config>::kWidth, kStrips = kOutputColumns<Config> / kWidth * Config::kRowBlocks;

  Strips<Config> at;

  template <class Problem>
  __device__ TileEpilogue(const Problem& problem, int lane) : at{problem.arguments, problem.shape, lane} {}

  // Operands are requested before the products, which then hide the latency.
  __device__ void begin_at(Place corner, int end_row) {
    at.corner = corner, at.end_of_group = end_row;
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
    const int column = at.eighth_of(strip, i) * 8, gate = column + column / Run * Run;
    if constexpr (Config::kGated) return four(sums(gate), sums(gate + Run), HeldOperand<Config, Operands>::values(at, strip, i)...);
    else return four(sums(column), HeldOperand<Config, Operands>::values(at, strip, i)...);
  }

  __device__ static int offset_of(int row, int column) { return swizzled<Config::kStoreBytes>(row, column * sizeof(Output)); }

  __device__ void stage_strip(const Accumulators& accumulators, int strip, char* lines) const {
#pragma unroll
    for (int i = 0; i < kWidth / 8; ++i) {
      const auto stage = [&](int row, auto first, auto second) {
        char* to = lines + offset_of(row, i * 8 + at.lane % 4 * 2);
        if constexpr (sizeof(Output) == 2) *reinterpret_cast<uint32_t*>(to) = pack<Output>(first, second);
        else *reinterpret_cast<Vector<Output, 2>*>(to) = {narrow<Output>(first), narrow<Output>(second)};
      };
      const auto p = results(accumulators, strip, i);
      stage(at.lane / 4, p.x, p.y), stage(at.lane / 4 + 8, p.z, p.w);
    }
  }

  // Neighbouring lanes store neighbouring vectors of `Count` elements.
  template <int Count>
  __device__ void copy_strip(const char* lines, Place first) const {
    constexpr int kLanes = kWidth / Count < 32 ? kWidth / Count : 32, kRowsAtOnce = 32 / kLanes;
    const int top = at.lane / kLanes, left = at.lane % kLanes * Count, rows = at.end_row() - first.row - top, columns = at.shape.n - first.column - left;
    Output* out = at.arguments.out + first.batch * at.shape.batch_stride_d + (first.row + top) * at.shape.ldd + first.column + left;
#pragma unroll
    for (int row = 0; row < 16; row += kRowsAtOnce, out += kRowsAtOnce * at.shape.ldd) {
#pragma unroll
      for (int column = 0; column < kWidth; column += kLanes * Count) {
        const auto values = load<Count>(reinterpret_cast<const Output*>(lines + offset_of(top + row, left + column)));
        if (row < rows && column < columns) *reinterpret_cast<Vector<Output, Count>*>(out + column) = values;
      }
    }
  }
};
#endif

}  // namespace cutlass_gen
