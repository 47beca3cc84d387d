// How the direct attention kernel divides its work, and what its loader and its warpgroups share.
#pragma once

#include "cutlass_gen_attention.cuh"
#include "cutlass_gen_hopper.cuh"

namespace cutlass_gen::attention {

// In shared memory, a tile is cut into panels that are one swizzled line wide.
// A Config's kDepth and kWidth are the widths of K and V, padded with zeros by TMA.
inline constexpr int kPanel = 64, kLineBytes = 128, kQueryPanelBytes = 64 * kLineBytes;

struct Schedule {
  int pack, splits, section, counter, pdl;
};

// A warpgroup's 64 rows are `pack` heads of its first query, then of its second, and so on.
template <class Config>
struct Tile {
  Sequence<Config> sequence;
  int head, heads, query, split;  // The last pack of a group may have fewer heads.
  int key, steps;  // Steps go down from the one that starts at `key`, so the masked ones come first. With none, work ends.

  __device__ int tma_batch() const { return Config::kVarlen ? 0 : sequence.batch; }
};

template <class Config>
struct Tiling {
  int pack, pack_reciprocal, warpgroup_queries, tile_queries;
  int group, rows, packs, streams;  // Heads in a group, tiles in a sequence, packs in a group, packs in the batch.
  int section, splits, count;

  Tiling(const typename Config::Shape& shape, const Schedule& schedule)
      : pack(schedule.pack), pack_reciprocal(65536 / pack + 1), warpgroup_queries(64 / pack), tile_queries(Config::kWarpgroups * warpgroup_queries),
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

  // Of one of a warpgroup's rows, counted from the tile's first.
  struct Row {
    int head, query;
    bool used;
  };
  __device__ Row row(int warpgroup, int index) const {
    const int query = index * pack_reciprocal >> 16;
    return {index - query * pack, warpgroup * warpgroup_queries + min(query, warpgroup_queries - 1), query < warpgroup_queries};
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
  Schedule schedule;
  Tiling<Config> tiling;
  Partials partials;
  int* counter;
  CUtensorMap q, k, v, out, bias;
  struct { int heads, queries; } bias_box;  // 1 along an axis that the bias does not have.
};

#ifdef __CUDACC__
// Each user holds its own copy, with its own positions in the rings. Warpgroups take the query slots in turn.
template <class Config>
struct Shared {
  static constexpr int kQuerySlots = Config::kWarpgroups * Config::kQueryStages, kBarriers = Config::kBarriersOffset;
  char* bytes;
  Pipeline<kQuerySlots> queries;
  Pipeline<Config::kStages> keys, values;

  __device__ explicit Shared(char* bytes)
      : bytes(bytes), queries(bytes + kBarriers), keys(bytes + kBarriers + 16 * kQuerySlots), values(bytes + kBarriers + 16 * (kQuerySlots + Config::kStages)) {}

  __device__ char* query_tile() const { return bytes + Config::kQueriesOffset + queries.stage * Config::kDepthPanels * kQueryPanelBytes; }
  __device__ char* key_tile() const { return bytes + Config::kKeysOffset + keys.stage * Config::kDepthPanels * Config::kKeyPanelBytes; }
  __device__ char* value_tile() const { return bytes + Config::kValuesOffset + values.stage * Config::kWidthPanels * Config::kKeyPanelBytes; }
  __device__ char* bias_tile() const { return bytes + Config::kBiasOffset + keys.stage * Config::kBiasPanels * Config::kBiasPanelBytes; }
  __device__ char* staging() const { return bytes + Config::kStagingOffset; }

  // The loader announces a block's n-th tile here, before it signals its queries. The ring is longer than the loader
  // can be ahead: it needs a free query slot for each tile.
  __device__ Tile<Config>& notice(int n) const { return reinterpret_cast<Tile<Config>*>(bytes + Config::kNoticesOffset)[n & (Config::kNotices - 1)]; }
  static_assert(Config::kNotices >= Config::kQueryStages + 4 && sizeof(Tile<Config>) <= Config::kNoticeBytes);
};
#endif

}  // namespace cutlass_gen::attention
