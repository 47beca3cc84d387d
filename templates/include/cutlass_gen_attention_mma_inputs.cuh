// How the mma attention kernel moves tiles between global and shared memory.
#pragma once

#include "cutlass_gen_attention_tiles.cuh"
#include "cutlass_gen_mma.cuh"

#ifdef __CUDACC__
namespace cutlass_gen::attention {

// Lines of `Width` elements. Zeros pad them, for the instruction and so that no panel is narrow.
template <class Config, int Lines, int Width>
struct HeadTile : SharedTile<Lines, 2 * round_up(Width, 32)> {
  using Copy = TileCopy<SharedTile<Lines, 2 * round_up(Width, 32)>, Config::kThreads>;

  // Whether this thread's chunk is within a head.
  __device__ static bool holds(int bytes) { return bytes + HeadTile::kPanelWidth <= 2 * Width || bytes + Copy::own_byte() < 2 * Width; }
};

// The start of this thread's chunks in a row of the tile, which is null if the tile does not have that row.
template <class Copy, class Config, class AddressOf>
__device__ inline auto row_start(const Problem<Config>& problem, const Tile<Config>& tile, int lines, AddressOf address_of) {
  const int line = lines + Copy::own_line();
  decltype(address_of(0, 0)) start = nullptr;
  problem.tiling.if_exists(tile, line / 16, line % 16, [&](int head, int query) { start = address_of(head, query) + Copy::own_byte() / 2; });
  return start;
}

// The keys or the values of one head. Zeros replace those past the sequence's end, which may be NaN.
template <class Config, int Width>
struct KeyStream {
  using Tile = HeadTile<Config, Config::kTileKeys, Width>;
  const char* next;
  Pitch pitch;

  __device__ KeyStream(const typename Config::Element* first, int64_t stride) : pitch(Pitch::of<typename Config::Element>(stride)) {
    next = pitch.down(reinterpret_cast<const char*>(first), Tile::Copy::own_line()) + Tile::Copy::own_byte();
  }

  // Copies a step and goes down to the next. is_key(line) tells which lines exist.
  template <class IsKey>
  __device__ void copy(char* tile, IsKey is_key) {
    Tile::Copy::begin(tile, [&](int lines, int bytes) { return Chunk{pitch.down(next, lines) + bytes, is_key(lines + Tile::Copy::own_line()) && Tile::holds(bytes)}; });
    next -= uint64_t(pitch.chunks) * (16 * Config::kTileKeys);
  }
};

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
