// How the direct attention kernels divide their work.
#pragma once

#include "cutlass_gen_attention.cuh"
#include "cutlass_gen_launch.cuh"

namespace cutlass_gen::attention {

// A tile's kTileRows are boxes of kBoxRows. Those are `pack` heads of the box's first query, then of its second, and so on.
template <class Config>
struct Tile {
  Sequence<Config> sequence;
  int head, heads, query;  // The last pack of a group may have fewer heads.
  int partial;  // The sequence's first row among this split's Partials, or -1 if its keys are not split.
  int key, steps;  // Steps go down from the one that starts at `key`, so the masked ones come first. With none, work ends.

  __device__ int tma_batch() const { return Config::kVarlen ? 0 : sequence.batch; }
  __device__ int last_key() const { return key - (steps - 1) * Config::kTileKeys; }
};

template <class Config>
struct Tiling {
  int pack, pack_reciprocal, box_queries, tile_queries;
  int group, rows, packs, streams;  // Heads in a group, tiles in a sequence, packs in a group, packs that are ordered together.
  // With Config::kBalanced the device decides: `splits` is then the most parts in the whole batch, and `count` a bound.
  int section, splits, count;
  int workers;  // Blocks that run at once.
  Divisor by_tile_queries;

  template <class Schedule>
  static bool can_count(const typename Config::Shape& shape, const Schedule& schedule) {
    const double rows = ceil_div(shape.seq_q, Config::kTileRows / Config::kBoxRows * (Config::kBoxRows / schedule.pack));
    return rows * shape.batch * shape.kv_heads * ceil_div(shape.heads / shape.kv_heads, schedule.pack) * (Config::kBalanced ? 1 : schedule.splits) <= INT32_MAX / 2;
  }

  template <class Schedule>
  Tiling(const typename Config::Shape& shape, const Schedule& schedule, int workers)
      : pack(schedule.pack), pack_reciprocal(65536 / pack + 1), box_queries(Config::kBoxRows / pack), tile_queries(Config::kTileRows / Config::kBoxRows * box_queries),
        group(shape.heads / shape.kv_heads), rows(ceil_div(shape.seq_q, tile_queries)), packs(ceil_div(group, pack)),
        streams((Config::kBalanced ? 1 : shape.batch) * shape.kv_heads * packs), section(min(schedule.section, streams)), splits(schedule.splits),
        workers(min(workers, splits)), by_tile_queries(tile_queries) {
    if constexpr (Config::kBalanced) {
      int all_rows = shape.batch * rows;
      if constexpr (Config::kVarlen) all_rows = min(all_rows, shape.total_q / tile_queries + shape.batch);
      count = streams * all_rows + (splits > 1 ? splits : 0);
    } else {
      count = streams * rows * splits;
    }
  }

  // Of Partials, for all splits together.
  int partial_rows(const typename Config::Shape& shape) const {
    return splits == 1 ? 0 : splits * (Config::kBalanced ? pack * min(tile_queries, shape.seq_q) : shape.batch * shape.seq_q * shape.heads);
  }

#ifdef __CUDACC__
  struct Place {
    unsigned key_head;  // Counted through all `streams`.
    int in_group, query;
  };

  // Within a section the last queries come first, because under a causal mask they take longest.
  __device__ Place place_of(unsigned index, unsigned rows) const {
    const unsigned first = index / (section * rows) * section, size = min(section, streams - first), in_section = index - first * rows;
    const unsigned stream = first + in_section % size;
    return {stream / packs, int(stream % packs * pack), int(rows - 1 - in_section / size) * tile_queries};
  }

  __device__ Tile<Config> tile_at(const typename Config::Shape& shape, const Sequence<Config>& sequence, const Place& place, unsigned split, unsigned splits, int partial) const {
    Tile<Config> tile{sequence, int(place.key_head * group) + place.in_group, min(pack, group - place.in_group), place.query, splits > 1 ? partial : -1};
    if (tile.query >= sequence.queries) return tile;

    const int first_step = max(0, sequence.begin_key(shape, tile.query)) / Config::kTileKeys;
    const int end_key = max(0, sequence.end_key(min(tile.query + tile_queries, sequence.queries) - 1));
    const unsigned steps = max(0, ceil_div(end_key, Config::kTileKeys) - first_step), each = steps / splits, extra = steps % splits;
    tile.steps = each + (split < extra);
    tile.key = (first_step + split * each + min(split, extra) + tile.steps - 1) * Config::kTileKeys;
    // A tile that sees nothing must still be written, so it takes one step that is wholly masked.
    if (tile.steps == 0) tile.sequence.keys = tile.key = 0, tile.steps = 1;
    return tile;
  }

  // Where every sequence has the same tiles and splits.
  __device__ Tile<Config> at(const typename Config::Arguments& arguments, const typename Config::Shape& shape, unsigned index) const {
    Place place = place_of(index / splits, rows);
    const unsigned split = index % splits, batch = place.key_head / shape.kv_heads;
    place.key_head %= shape.kv_heads;
    return tile_at(shape, Sequence<Config>::at(arguments, shape, batch), place, split, splits, (batch * splits + split) * shape.seq_q * shape.heads);
  }

  __device__ bool has_box(const Tile<Config>& tile, int box) const { return tile.query + box * box_queries < tile.sequence.queries; }
  __device__ int key_head_of(const Tile<Config>& tile) const { return unsigned(tile.head) / group; }
  __device__ bool reads_keys_once(const Tile<Config>& tile) const { return (Config::kVarlen ? tile.sequence.queries <= tile_queries : rows == 1) && pack == group; }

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

// What the splits of the keys leave in the workspace, in rows that are ordered by sequence, split, query and head.
struct Partials {
  float* accumulators;
  float2* tops_and_totals;
};

template <class Config>
struct Problem {
  typename Config::Arguments arguments;
  typename Config::Shape shape;
  Tiling<Config> tiling;
  Partials partials;

  template <class Schedule>
  static Problem of(const typename Config::Arguments& arguments, const typename Config::Shape& shape, const Schedule& schedule, int workers, void* workspace) {
    const Tiling<Config> tiling(shape, schedule, workers);
    float* const accumulators = static_cast<float*>(workspace);
    return {arguments, shape, tiling, {accumulators, reinterpret_cast<float2*>(accumulators + tiling.partial_rows(shape) * shape.head_dim_v)}};
  }
};

}  // namespace cutlass_gen::attention
