// Copies keys or values with cp.async, each from its own page.
#pragma once

#include "cutlass_gen_attention_tiles.cuh"
#include "cutlass_gen_mma.cuh"

#ifdef __CUDACC__
namespace cutlass_gen::attention {

// One tile's keys or values, a step at a time. Each of a warp's lines is looked up by one lane, a step before its copy.
// Zeros replace the keys that the tile does not see, which may be NaN, and the pages outside the pool. Without a page
// table, each key counts as a page.
template <class Config, bool IsValues, class Lines, int Threads>
struct GatheredStream : TileCopy<Lines, Threads, true> {
  using Copy = TileCopy<Lines, Threads, true>;
  using Copy::kLanes, Copy::kLinesAPass, Copy::kPasses, Copy::thread, Copy::own_line, Copy::own_byte;
  static constexpr int kLinesAWarp = 32 / kLanes, kHeld = ceil_div(kPasses * kLinesAWarp, 32), kPageSize = Config::kPageSize;
  static constexpr bool kStartsWithAPage = Config::kTileKeys % kPageSize == 0;  // Each step.

  const char* first;  // This thread's first chunk in page 0.
  int key, lowest;
  int pages[kHeld];

  __device__ static int64_t batch_stride(const typename Config::Shape& shape) { return IsValues ? shape.v_batch_stride : shape.k_batch_stride; }
  __device__ static int64_t token_stride(const typename Config::Shape& shape) { return IsValues ? shape.v_token_stride : shape.k_token_stride; }

  __device__ void begin(const Problem<Config>& problem, const Tile<Config>& tile) {
    const auto& [arguments, shape, tiling, partials] = problem;
    const auto* start = IsValues ? Config::v(arguments, shape) : Config::k(arguments, shape);
    start += tiling.key_head_of(tile) * (IsValues ? shape.v_head_stride : shape.k_head_stride);
    if constexpr (!Config::kPaged) start += tile.sequence.batch * batch_stride(shape);
    if constexpr (kStartsWithAPage) start += own_line() % kPageSize * token_stride(shape);
    first = reinterpret_cast<const char*>(start) + own_byte();
    key = tile.key, lowest = max(tile.last_key(), tile.sequence.begin_key(shape, tile.query));
    look_up(problem, tile.sequence);
  }

  __device__ void look_up(const Problem<Config>& problem, const Sequence<Config>& sequence) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const int slot = 32 * i + threadIdx.x % 32, line = slot / kLinesAWarp * kLinesAPass + thread() / 32 * kLinesAWarp + slot % kLinesAWarp;
      const bool is_seen = line < Lines::kLines && key + line >= lowest && key + line < sequence.keys;
      if constexpr (Config::kPaged) pages[i] = is_seen ? sequence.page_of(problem.arguments, problem.shape, key + line) : -1;
      else pages[i] = is_seen ? sequence.token_of(key + line) : -1;
    }
  }

  // Calls visit(chunk, offset in the tile) for this thread's chunks of the next step.
  template <class Visit>
  __device__ void for_each_chunk(const typename Config::Shape& shape, int row_bytes, Visit visit) const {
    const int offset = Lines::offset_of(own_line(), own_byte());
    const uint32_t page_bytes = (Config::kPaged ? batch_stride(shape) : token_stride(shape)) * sizeof(typename Config::Cached);
    unsigned page_count = INT32_MAX;
    if constexpr (Config::kPaged) page_count = shape.pages;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int lines = pass * kLinesAPass, slot = pass * kLinesAWarp;
      const unsigned page = __shfl_sync(~0u, pages[slot / 32], slot % 32 + threadIdx.x % 32 / kLanes);
      if (lines + kLinesAPass > Lines::kLines && lines + own_line() >= Lines::kLines) continue;
      const unsigned token = unsigned(kStartsWithAPage ? lines : key + lines + own_line()) % kPageSize;
      const char* row = Pitch::of<typename Config::Cached>(token_stride(shape)).down(first + uint64_t(page) * page_bytes, token);
#pragma unroll
      for (int bytes = 0; bytes < Lines::kPanels * Lines::kPanelWidth; bytes += Lines::kPanelWidth) {
        const bool is_in_row = bytes + Lines::kPanelWidth <= row_bytes || bytes + own_byte() < row_bytes;
        visit(Chunk{row + bytes, page < page_count && is_in_row}, Lines::moved(offset, lines, bytes));
      }
    }
  }

  // Copies a step and goes down to the next.
  __device__ void copy(const Problem<Config>& problem, const Sequence<Config>& sequence, char* to, int row_bytes) {
    for_each_chunk(problem.shape, row_bytes, [&](const Chunk& chunk, int offset) { copy_chunk(chunk, to + offset); });
    key -= Config::kTileKeys;
    look_up(problem, sequence);
  }
};

}  // namespace cutlass_gen::attention
#endif
