// How the direct attention kernels divide their work.
#pragma once

#include "cutlass_gen_attention.cuh"
#include "cutlass_gen_launch.cuh"

namespace cutlass_gen::attention {

// A tile's kTileRows are boxes of kBoxRows. Those are `pack` heads of the box's first query, then of its second, and so on.
template <class Config>
struct Tile {
  Sequence<Config> sequence;
  int head, heads, query, split;  // The last pack of a group may have fewer heads.
  int key, steps;  // Steps go down from the one that starts at `key`, so the masked ones come first. With none, work ends.

  __device__ int tma_batch() const { return Config::kVarlen ? 0 : sequence.batch; }
};

template <class Config>
struct Tiling {
  int pack, pack_reciprocal, box_queries, tile_queries;
  int group, rows, packs, streams;  // Heads in a group, tiles in a sequence, packs in a group, packs in the batch.
  int section, splits, count;

  template <class Schedule>
  static bool can_count(const typename Config::Shape& shape, const Schedule& schedule) {
    const double rows = ceil_div(shape.seq_q, Config::kTileRows / Config::kBoxRows * (Config::kBoxRows / schedule.pack));
    return rows * shape.batch * shape.kv_heads * ceil_div(shape.heads / shape.kv_heads, schedule.pack) * schedule.splits <= INT32_MAX / 2;
  }

  template <class Schedule>
  Tiling(const typename Config::Shape& shape, const Schedule& schedule)
      : pack(schedule.pack), pack_reciprocal(65536 / pack + 1), box_queries(Config::kBoxRows / pack), tile_queries(Config::kTileRows / Config::kBoxRows * box_queries),
        group(shape.heads / shape.kv_heads), rows(ceil_div(shape.seq_q, tile_queries)), packs(ceil_div(group, pack)),
        streams(shape.batch * shape.kv_heads * packs), section(min(schedule.section, streams)), splits(schedule.splits), count(streams * rows * splits) {}

#ifdef __CUDACC__
  // Within a section the last queries come first, because under a causal mask they take longest.
  __device__ Tile<Config> at(const typename Config::Arguments& arguments, const typename Config::Shape& shape, unsigned index) const {
    const unsigned split = index % splits, whole = index / splits;
    const unsigned first = whole / (section * rows) * section, size = min(section, streams - first), in_section = whole - first * rows;
    const unsigned stream = first + in_section % size, key_head = stream / packs;
    const int in_group = stream % packs * pack, query = (rows - 1 - in_section / size) * tile_queries;
    Tile<Config> tile{Sequence<Config>::at(arguments, shape, key_head / shape.kv_heads), int(key_head % shape.kv_heads * group) + in_group,
              min(pack, group - in_group), query, int(split)};
    Sequence<Config>& sequence = tile.sequence;
    if (tile.query >= sequence.queries) return tile;

    const int first_step = max(0, sequence.begin_key(shape, tile.query)) / Config::kTileKeys;
    const int end_key = max(0, sequence.end_key(min(tile.query + tile_queries, sequence.queries) - 1));
    const unsigned steps = max(0, ceil_div(end_key, Config::kTileKeys) - first_step), each = steps / splits, extra = steps % splits;
    tile.steps = each + (split < extra);
    tile.key = (first_step + split * each + min(split, extra) + tile.steps - 1) * Config::kTileKeys;
    // A tile that sees nothing must still be written, so it takes one step that is wholly masked.
    if (tile.steps == 0) sequence.keys = tile.key = 0, tile.steps = 1;
    return tile;
  }

  // Counted from the tile's first.
  struct Row {
    int head, query;
    bool used;
  };
  // A strip is 16 rows.
  __device__ Row row(int strip, int in_strip) const {
    constexpr int kStrips = Config::kBoxRows / 16;
    const int index = strip % kStrips * 16 + in_strip, query = index * pack_reciprocal >> 16;
    return {index - query * pack, strip / kStrips * box_queries + min(query, box_queries - 1), query < box_queries};
  }

  // Calls visit(head, query) if the tile has that row.
  template <class Visit>
  __device__ void if_exists(const Tile<Config>& tile, int strip, int in_strip, Visit visit) const {
    const Row own = row(strip, in_strip);
    if (own.used && own.head < tile.heads && tile.query + own.query < tile.sequence.queries) visit(tile.head + own.head, tile.query + own.query);
  }
#endif
};

// What each split of the keys leaves in the workspace, as [split, batch, seq_q, heads].
struct Partials {
  int splits, rows;
  float* accumulators;
  float2* tops_and_totals;

  template <class Shape>
  Partials(const Shape& shape, int splits, char* memory)
      : splits(splits), rows(splits > 1 ? shape.batch * shape.seq_q * shape.heads : 0), accumulators(reinterpret_cast<float*>(memory)),
        tops_and_totals(reinterpret_cast<float2*>(accumulators + splits * rows * shape.head_dim_v)) {}
};

template <class Config>
struct Problem {
  typename Config::Arguments arguments;
  typename Config::Shape shape;
  Tiling<Config> tiling;
  Partials partials;
};

}  // namespace cutlass_gen::attention
