// Copies keys or values with cp.async, each from its own page.
#pragma once

#include "cutlass_gen_attention_tiles.cuh"
#include "cutlass_gen_mma.cuh"

#ifdef __CUDACC__
namespace cutlass_gen::attention {

// One tile's keys or values, a step at a time. Each of a warp's lines is looked up by one lane, a step before its copy.
// Zeros replace the keys that the tile does not see, which may be NaN, and the pages outside the pool.
template <class Config, bool IsValues, class Lines, int Threads>
struct GatheredStream {
  using Tile = Lines;
  static constexpr int kLanes = Lines::kPanelWidth / 16, kLinesAWarp = 32 / kLanes, kLinesAPass = Threads / kLanes;
  static constexpr int kPasses = ceil_div(Lines::kLines, kLinesAPass), kHeld = ceil_div(kPasses * kLinesAWarp, 32);

  const typename Config::Cached* head;
  int key, lowest;
  int pages[kHeld];

  __device__ static int thread() { return threadIdx.x % Threads; }
  __device__ static int own_line() { return thread() / kLanes; }
  __device__ static int own_byte() { return thread() % kLanes * 16; }

  __device__ static int line_held(int i) {
    const int slot = 32 * i + threadIdx.x % 32;
    return slot / kLinesAWarp * kLinesAPass + thread() / 32 * kLinesAWarp + slot % kLinesAWarp;
  }

  __device__ void begin(const Problem<Config>& problem, const attention::Tile<Config>& tile) {
    const auto& [arguments, shape, tiling, partials] = problem;
    head = IsValues ? Config::v(arguments, shape) : Config::k(arguments, shape);
    head += tiling.key_head_of(tile) * (IsValues ? shape.v_head_stride : shape.k_head_stride);
    key = tile.key, lowest = max(tile.last_key(), tile.sequence.begin_key(shape, tile.query));
    look_up(problem, tile.sequence);
  }

  __device__ void look_up(const Problem<Config>& problem, const Sequence<Config>& sequence) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const int own = key + line_held(i);
      pages[i] = line_held(i) < Lines::kLines && own >= lowest && own < sequence.keys ? sequence.page_of(problem.arguments, problem.shape, own) : -1;
    }
  }

  // Null if it is to be zeros.
  __device__ const char* row_held(const typename Config::Shape& shape, const Sequence<Config>& sequence, int i) const {
    bool exists = pages[i] >= 0;
    if constexpr (Config::kPaged) exists = unsigned(pages[i]) < unsigned(shape.pages);
    const auto* row = head + pages[i] * (IsValues ? shape.v_batch_stride : shape.k_batch_stride) + sequence.token_of(key + line_held(i)) * (IsValues ? shape.v_token_stride : shape.k_token_stride);
    return exists ? reinterpret_cast<const char*>(row) : nullptr;
  }

  // Copies a step and goes down to the next.
  __device__ void copy(const Problem<Config>& problem, const Sequence<Config>& sequence, char* to, int row_bytes) {
    const int first = Lines::offset_of(own_line(), own_byte());
    const char* held;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int lines = pass * kLinesAPass, slot = pass * kLinesAWarp;
      if (slot % 32 == 0) held = row_held(problem.shape, sequence, slot / 32);
      const auto* row = reinterpret_cast<const char*>(__shfl_sync(~0u, reinterpret_cast<uintptr_t>(held), slot % 32 + threadIdx.x % 32 / kLanes));
      if (lines + kLinesAPass > Lines::kLines && lines + own_line() >= Lines::kLines) continue;
#pragma unroll
      for (int bytes = 0; bytes < Lines::kPanels * Lines::kPanelWidth; bytes += Lines::kPanelWidth) {
        const bool is_in_row = bytes + Lines::kPanelWidth <= row_bytes || bytes + own_byte() < row_bytes;
        copy_chunk({row + own_byte() + bytes, row && is_in_row}, to + Lines::moved(first, lines, bytes));
      }
    }
    key -= Config::kTileKeys;
    look_up(problem, sequence);
  }
};

}  // namespace cutlass_gen::attention
#endif
