// How keys and values reach the tiled attention kernel's shared memory. A source is told of a tile by begin(), and then
// loads its steps in order. With teams, each warp is `member` 0 or 1 of the one for keys or the one for values.
#pragma once

#include "cutlass_gen_attention_gather.cuh"
#include "cutlass_gen_attention_pipeline.cuh"

#ifdef __CUDACC__

namespace cutlass_gen::attention {

// One of the threads that run the loader.
template <class Config>
__device__ inline bool leads() { return Config::kLoaderThreads == 1 || cute::elect_one_sync(); }

// What is read once should not push anything else out of L2.
template <int Panels, int PanelBytes>
__device__ inline void copy_panels(const CUtensorMap& map, bool read_once, uint64_t* barrier, char* to, int column, int head, int token, int batch) {
  using Hint = cute::TMA::CacheHintSm90;
  const auto hint = uint64_t(read_once ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL);
#pragma unroll
  for (int panel = 0; panel < Panels; ++panel) {
    cute::SM90_TMA_LOAD_4D::copy(&map, barrier, hint, to + panel * PanelBytes, column + panel * kPanel, head, token, batch);
  }
}

// A step is boxes of kBoxKeys, none of which crosses a page. TMA gives zeros for a box outside the tensor.
template <class Config, bool LoadsKeys, bool LoadsValues>
struct TmaSource {
  static constexpr int kBoxKeys = Config::kBoxKeys, kBoxes = Config::kTileKeys / kBoxKeys, kMembers = Config::kTeams ? 2 : 1;
  int member, head;
  bool read_once;

  // A lane finds the pages of one of its warp's boxes, each a step before it is needed. It keeps the sequence's row of
  // the table, which takes fewer instructions than Sequence::page_of().
  struct Finder {
    const int32_t* table;
    int lowest, span;  // Of the keys at which a box that the tile sees may start.

    __device__ static int own_key(int member) { return (threadIdx.x % 32 * kMembers + member) * kBoxKeys; }

    __device__ void aim(const TmaProblem<Config>& problem, const Tile<Config>& tile, int member) {
      const int first = max(0, tile.sequence.begin_key(problem.shape, tile.query)) / kBoxKeys * kBoxKeys;
      table = problem.arguments.page_table_data + tile.sequence.batch * problem.shape.table_stride;
      lowest = first, span = own_key(member) < Config::kTileKeys ? max(0, tile.sequence.keys - first) : 0;
    }

    __device__ int page_at(int key, int member) const {
      const unsigned own = key + own_key(member);
      return own - lowest < unsigned(span) ? table[own / Config::kPageSize] : -1;
    }
  } finder;
  int key_page, value_page, first_page;

  // For the warp that chooses tiles. Any others then find their entries in L1.
  __device__ void expect(const TmaProblem<Config>& problem, const Tile<Config>& next) {
    if constexpr (Config::kPaged) {
      Finder ahead;
      ahead.aim(problem, next, member);
      first_page = ahead.page_at(next.key, member);
    }
  }

  __device__ void begin(const TmaProblem<Config>& problem, const Tile<Config>& tile, bool was_expected) {
    head = problem.tiling.key_head_of(tile), read_once = problem.tiling.reads_keys_once(tile);
    if constexpr (Config::kPaged) {
      finder.aim(problem, tile, member);
      key_page = value_page = was_expected ? first_page : finder.page_at(tile.key, member);
    }
  }

  template <int Panels>
  __device__ void copy(const CUtensorMap& map, uint64_t* barrier, char* to, const Tile<Config>& tile, int key, int& own_page) const {
    if constexpr (Config::kPaged) {
#pragma unroll
      for (int i = 0; i < ceil_div(kBoxes, kMembers); ++i) {
        if ((i + 1) * kMembers > kBoxes && member) break;
        const int line = (i * kMembers + member) * kBoxKeys, page = __shfl_sync(~0u, own_page, i), token = kBoxKeys == Config::kPageSize ? 0 : tile.sequence.token_of(key + line);
        if (leads<Config>()) copy_panels<Panels, Config::kKeyPanelBytes>(map, read_once, barrier, to + line * kLineBytes, 0, head, token, page);
      }
      own_page = finder.page_at(key - Config::kTileKeys, member);
    } else {
      const int token = tile.sequence.keys ? tile.sequence.token_of(key) : -Config::kTileKeys;
      if (leads<Config>()) copy_panels<Panels, Config::kKeyPanelBytes>(map, read_once, barrier, to, 0, head, token, tile.tma_batch());
    }
  }

  __device__ void load_keys(const TmaProblem<Config>& problem, Shared<Config>& shared, const Tile<Config>& tile, int key) {
    if (!LoadsKeys) return;
    shared.keys.wait_until_empty();
    if (!member && leads<Config>()) {
      const int bias_bytes = Config::kBiasRows ? Config::kBiasPanels * problem.bias_box.heads * problem.bias_box.queries * kLineBytes : 0;
      [[maybe_unused]] uint64_t* barrier = shared.keys.expect(Config::kDepthPanels * Config::kKeyPanelBytes + bias_bytes);
      if constexpr (Config::kBiasRows > 0) {
        const typename Config::Shape& shape = problem.shape;
        constexpr bool kReadOnce = Config::kBiasAlongB && Config::kBiasAlongH && Config::kBiasAlongQ;
        copy_panels<Config::kBiasPanels, Config::kBiasPanelBytes>(problem.bias, kReadOnce, barrier, shared.bias_tile(), key, shape.bias_head_stride ? tile.head : 0,
            shape.bias_query_stride ? tile.query : 0, shape.bias_batch_stride ? tile.sequence.batch : 0);
      }
    }
    copy<Config::kDepthPanels>(problem.k, shared.keys.full_barrier(), shared.key_tile(), tile, key, key_page);
    shared.keys.advance();
  }

  __device__ void load_values(const TmaProblem<Config>& problem, Shared<Config>& shared, const Tile<Config>& tile, int key) {
    if (!LoadsValues) return;
    shared.values.wait_until_empty();
    if (!member && leads<Config>()) shared.values.expect(Config::kWidthPanels * Config::kKeyPanelBytes);
    copy<Config::kWidthPanels>(problem.v, shared.values.full_barrier(), shared.value_tile(), tile, key, value_page);
    shared.values.advance();
  }
};

// A team's source for pages that are too small for TMA, and for float8, which lands in the stage and is widened there.
template <class Config, bool IsValues>
struct GatheringSource {
  static constexpr int kPanels = IsValues ? Config::kWidthPanels : Config::kDepthPanels, kLandingPanels = Config::kFloat8 ? ceil_div(kPanels, 2) : kPanels;
  static constexpr int kRowBytes = (IsValues ? Config::kHeadDimV : Config::kHeadDim) * sizeof(typename Config::Cached);
  using Lines = SharedTile<Config::kTileKeys, kLandingPanels * kLineBytes>;
  using Stream = GatheredStream<Config, IsValues, Lines, kTeamThreads>;
  using Wide = std::conditional_t<IsValues, __half, typename Config::Element>;
  Stream stream;

  __device__ GatheringSource(int /* member */) : stream{} {}
  __device__ void expect(const TmaProblem<Config>&, const Tile<Config>&) {}
  __device__ void begin(const TmaProblem<Config>& problem, const Tile<Config>& tile, bool) { stream.begin(problem, tile); }

  __device__ static uint4 widened_chunk(uint32_t low, uint32_t high) {
    return {widened<Wide, 0, 1>(low), widened<Wide, 2, 3>(low), widened<Wide, 0, 1>(high), widened<Wide, 2, 3>(high)};
  }

  // A line stays with the 8 lanes that copied it. The last panel goes first, since each spreads over later ones.
  __device__ static void widen(char* stage) {
    constexpr int kAtOnce = Config::kLoaderRegisters == 32 || Stream::kPasses % 4 ? 2 : 4;
    const int byte = Stream::own_byte(), from = Lines::offset_of(Stream::own_line(), byte);
    const bool is_upper = byte >= kLineBytes / 2;  // Those lanes store their second chunk first, which keeps to other banks.
    const int to = Lines::offset_of(Stream::own_line(), 2 * byte + 16 * is_upper);
#pragma unroll
    for (int panel = kLandingPanels - 1; panel >= 0; --panel) {
#pragma unroll 1
      for (int pass = 0; pass < Stream::kPasses; pass += kAtOnce) {
        char* const lines = stage + pass * Stream::kLinesAPass * kLineBytes;
        uint4 chunks[kAtOnce];
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) chunks[i] = *reinterpret_cast<const uint4*>(lines + Lines::moved(from, i * Stream::kLinesAPass, panel * kLineBytes));
        __syncwarp();
        if (2 * panel + 1 == kPanels && is_upper) continue;
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          const uint4 chunk = is_upper ? uint4{chunks[i].z, chunks[i].w, chunks[i].x, chunks[i].y} : chunks[i];
          *reinterpret_cast<uint4*>(lines + Lines::moved(to, i * Stream::kLinesAPass, 2 * panel * kLineBytes)) = widened_chunk(chunk.x, chunk.y);
          *reinterpret_cast<uint4*>(lines + Lines::moved(to ^ 16, i * Stream::kLinesAPass, 2 * panel * kLineBytes)) = widened_chunk(chunk.z, chunk.w);
        }
      }
    }
  }

  template <class Ring>
  __device__ void load(const TmaProblem<Config>& problem, Ring& ring, char* stage, const Tile<Config>& tile) {
    ring.wait_until_empty();
    stream.copy(problem, tile.sequence, stage, kRowBytes);
    if constexpr (Config::kFloat8) {
      // The team waits for its own copies, so those from memory are asked for a step earlier.
      if (problem.tiling.reads_keys_once(tile)) stream.for_each_chunk(problem.shape, kRowBytes, [](const Chunk& chunk, int) { if (chunk.exists) prefetch_line(chunk.address); });
      await_own_copies();
      widen(stage);
      cutlass::arch::fence_view_async_shared();
      ring.full[ring.stage].arrive();
    } else {
      cutlass::arch::cpasync_barrier_arrive_noinc(ring.full_barrier());
    }
    ring.advance();
  }

  __device__ void load_keys(const TmaProblem<Config>& problem, Shared<Config>& shared, const Tile<Config>& tile, int) {
    if constexpr (!IsValues) load(problem, shared.keys, shared.key_tile(), tile);
  }
  __device__ void load_values(const TmaProblem<Config>& problem, Shared<Config>& shared, const Tile<Config>& tile, int) {
    if constexpr (IsValues) load(problem, shared.values, shared.value_tile(), tile);
  }
};

}  // namespace cutlass_gen::attention
#endif
