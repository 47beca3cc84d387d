// How the mma attention kernel moves tiles between global and shared memory.
#pragma once

#include "cutlass_gen_attention_gather.cuh"

#ifdef __CUDACC__
namespace cutlass_gen::attention {

// Lines of `Width` elements. Zeros pad them, for the instruction and so that no panel is narrow.
template <class Config, int Lines, int Width, int ItemBytes = 2>
struct HeadTile : SharedTile<Lines, round_up(ItemBytes * Width, 64)> {
  using Copy = TileCopy<SharedTile<Lines, round_up(ItemBytes * Width, 64)>, Config::kThreads, Config::kWarpsWorkAlone>;
  static constexpr int kRowBytes = ItemBytes * Width;

  // Whether this thread's chunk is within a head.
  __device__ static bool holds(int bytes) { return bytes + HeadTile::kPanelWidth <= kRowBytes || bytes + Copy::own_byte() < kRowBytes; }
};

template <class Config, bool IsValues>
using CacheTile = HeadTile<Config, Config::kTileKeys, IsValues ? Config::kHeadDimV : Config::kHeadDim, sizeof(typename Config::Cached)>;

// The start of this thread's chunks in a row of the tile, which is null if the tile does not have that row.
template <class Copy, class Config, class AddressOf>
__device__ inline auto row_start(const Problem<Config>& problem, const Tile<Config>& tile, int lines, AddressOf address_of) {
  const int line = lines + Copy::own_line();
  decltype(address_of(0, 0)) start = nullptr;
  problem.tiling.if_exists(tile, line / 16, line % 16, [&](int head, int query) { start = address_of(head, query) + Copy::own_byte() / 2; });
  return start;
}

// The keys or the values of one head. Zeros replace those past the sequence's end, which may be NaN.
template <class Config, bool IsValues, bool Paged = Config::kPaged>
struct KeyStream {
  using Tile = CacheTile<Config, IsValues>;
  const char* next;
  Pitch pitch;

  __device__ KeyStream(const Problem<Config>& problem, const attention::Tile<Config>& tile) {
    const auto& [arguments, shape, tiling, partials] = problem;
    const int head = tiling.key_head_of(tile);
    const auto* first = IsValues ? tile.sequence.v_at(arguments, shape, head, tile.key) : tile.sequence.k_at(arguments, shape, head, tile.key);
    pitch = Pitch::of<typename Config::Cached>(IsValues ? shape.v_token_stride : shape.k_token_stride);
    next = pitch.down(reinterpret_cast<const char*>(first), Tile::Copy::own_line()) + Tile::Copy::own_byte();
  }

  // Copies a step and goes down to the next. is_key(line) tells which lines exist.
  template <class IsKey>
  __device__ void copy(char* tile, IsKey is_key) {
    Tile::Copy::begin(tile, [&](int lines, int bytes) { return Chunk{pitch.down(next, lines) + bytes, is_key(lines + Tile::Copy::own_line()) && Tile::holds(bytes)}; });
    next -= uint64_t(pitch.chunks) * (16 * Config::kTileKeys);
  }
};

template <class Config, bool IsValues>
struct KeyStream<Config, IsValues, true> {
  using Tile = CacheTile<Config, IsValues>;
  const Problem<Config>& problem;
  const Sequence<Config>& sequence;
  GatheredStream<Config, IsValues, Tile, Config::kThreads> stream;

  __device__ KeyStream(const Problem<Config>& problem, const attention::Tile<Config>& tile) : problem(problem), sequence(tile.sequence) { stream.begin(problem, tile); }

  template <class IsKey>
  __device__ void copy(char* tile, IsKey) { stream.copy(problem, sequence, tile, Tile::kRowBytes); }
};

// Reads float8 keys or values as 16-bit fragments. ldmatrix moves pairs of bytes, which reorders each 16 columns: a
// thread gets four neighbours of a key, and the values' even columns come before their odd ones.
template <class Config, bool IsValues>
struct WideningReader {
  using Tile = CacheTile<Config, IsValues>;
  int first;

  __device__ WideningReader(int, int, int lane) : first(Tile::offset_of(lane % 16, 0)) {}

  __device__ void read(const char* tile, int block, int slice, Fragment& to) const {
    using Element = typename Config::Element;
    uint32_t upper, lower;  // Of the 16 keys.
    if constexpr (IsValues) {
      cute::SM75_U16x4_LDSM_T::copy(*reinterpret_cast<const cute::uint128_t*>(tile + Tile::moved(first, 16 * slice, 16 * block)), upper, lower);
      to[0] = widened<__half, 0, 2>(upper), to[1] = widened<__half, 0, 2>(lower), to[2] = widened<__half, 1, 3>(upper), to[3] = widened<__half, 1, 3>(lower);
    } else {
      cute::SM75_U32x2_LDSM_N::copy(*reinterpret_cast<const cute::uint128_t*>(tile + Tile::moved(first, 16 * block, 16 * slice)), upper, lower);
      to[0] = widened<Element, 0, 1>(upper), to[1] = widened<Element, 2, 3>(upper), to[2] = widened<Element, 0, 1>(lower), to[3] = widened<Element, 2, 3>(lower);
    }
  }

  // A strip of queries, in the keys' order of columns.
  template <class Queries>
  __device__ static void read_queries(const char* tile, int strip, int slice, int lane, Fragment& to) {
    const int first = Queries::offset_of(16 * strip + lane / 4, lane % 4 * 8);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint2 four = *reinterpret_cast<const uint2*>(tile + Queries::moved(first, 8 * half, 32 * slice));
      to[half] = four.x, to[2 + half] = four.y;
    }
  }

  // Puts the sums of such values back in order.
  __device__ static void restore_columns(float (&sums)[Config::kWidth / 2], int lane) {
#pragma unroll
    for (int i = 0; i < Config::kWidth / 4; i += 4) {
      float* const block = sums + 2 * i;
      float ordered[8];
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        const int source = j / 4 * 2 + lane % 4 / 2, pair = j % 2 * 4 + j / 2 % 2 * 2;
        const float even = __shfl_sync(~0u, block[pair], source, 4), odd = __shfl_sync(~0u, block[pair + 1], source, 4);
        ordered[j] = lane % 2 ? odd : even;
      }
#pragma unroll
      for (int j = 0; j < 8; ++j) block[j] = ordered[j];
    }
  }
};

template <class Config, bool IsValues>
using CacheReader = std::conditional_t<Config::kFloat8, WideningReader<Config, IsValues>, FragmentReader<CacheTile<Config, IsValues>, false, !IsValues>>;

// A bias with aligned rows comes with the keys. It has a line for each row of the tile, or one for all.
template <class Config>
struct BiasTile : HeadTile<Config, Config::kBiasRows, Config::kTileKeys> {
  __device__ static void copy(const Problem<Config>& problem, const Tile<Config>& tile, int key, bool is_step, char* to) {
    using Copy = typename BiasTile::Copy;
    Copy::begin(to, [&](int lines, int bytes) {
      const auto* row = row_start<Copy>(problem, tile, lines, [&](int head, int query) { return tile.sequence.bias_row(problem.arguments, problem.shape, head, query); });
      const bool is_key = key + (bytes + Copy::own_byte()) / 2 < problem.shape.seq_kv;
      return Chunk{reinterpret_cast<const char*>(row + key) + bytes, is_step && row && is_key};
    });
  }
};

}  // namespace cutlass_gen::attention
#endif
