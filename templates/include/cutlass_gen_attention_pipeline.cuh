// What the tiled attention kernel's loader and its warpgroups share.
#pragma once

#include "cutlass_gen_attention_tiles.cuh"
#include "cutlass_gen_hopper.cuh"

namespace cutlass_gen::attention {

// In shared memory, a tile is cut into panels that are one swizzled line wide.
// A Config's kDepth and kWidth are the widths of K and V, padded with zeros by TMA.
inline constexpr int kPanel = 64, kLineBytes = 128, kQueryPanelBytes = 64 * kLineBytes;

// With Config::kTeams, two warps load the keys and two the values.
inline constexpr int kTeamThreads = 64;

// Named barriers. Of the first two kinds, each of up to three warpgroups has its own.
inline constexpr int kTurnBarriers = 0, kClearingBarriers = 3, kTeamsBarrier = 6;

struct Schedule {
  int pack, splits, section, counter, pdl;
};

template <class Config>
struct TmaProblem : Problem<Config> {
  Schedule schedule;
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
