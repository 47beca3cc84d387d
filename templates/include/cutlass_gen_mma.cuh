// The machinery of sm_80 and of all later GPUs: cp.async into swizzled tiles, ldmatrix out of them, and mma.sync.
#pragma once

#include "cutlass_gen_fragments.cuh"

#ifdef __CUDACC__
#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm80.hpp>
#include <cute/arch/mma_sm80.hpp>
#include <cute/arch/mma_sm89.hpp>

namespace cutlass_gen {

// A thread's share of 16 rows by 32 bytes of k, on either side of the instruction.
using Fragment = uint32_t[4];

// Adds `left` times the upper or lower 8 rows of `right` to a thread's four sums.
template <class Input, class Sum>
__device__ inline void mma(Sum* d, const Fragment& left, const Fragment& right, int half) {
  const auto issue = [&](auto instruction, auto* c) {
    instruction.fma(c[0], c[1], c[2], c[3], left[0], left[1], left[2], left[3], right[2 * half], right[2 * half + 1], c[0], c[1], c[2], c[3]);
  };
  if constexpr (std::is_same_v<Input, __half>) issue(cute::SM80_16x8x16_F32F16F16F32_TN(), d);
  else if constexpr (std::is_same_v<Input, __nv_bfloat16>) issue(cute::SM80_16x8x16_F32BF16BF16F32_TN(), d);
  else if constexpr (std::is_integral_v<Input>) issue(cute::SM80_16x8x32_S32S8S8S32_TN(), reinterpret_cast<uint32_t*>(d));
  else issue(cute::SM89_16x8x32_F32E4M3E4M3F32_TN(), d);
}

// 16 bytes of global memory. One that does not exist is not read, and its copy is zeros.
struct Chunk {
  const char* address;
  bool exists;
};

__device__ inline void copy_chunk(const Chunk& chunk, char* to) {
  cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<uint4>::copy(*reinterpret_cast<const uint4*>(chunk.address), *reinterpret_cast<uint4*>(to), chunk.exists);
}

// The distance between rows, in chunks, so that one instruction finds a row's address.
struct Pitch {
  uint32_t chunks;

  template <class T>
  __device__ static Pitch of(int64_t stride) { return {uint32_t(stride / (16 / sizeof(T)))}; }

  // In C++, the compiler would keep each product in two registers.
  __device__ const char* down(const char* address, uint32_t rows) const {
    if (rows) asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(address) : "r"(chunks), "r"(16 * rows));
    return address;
  }
};

// Lines of `Bytes` in shared memory, cut into swizzled panels that are `PanelWidth` bytes wide.
template <int Lines, int Bytes, int PanelWidth = (Bytes % 128 == 0 ? 128 : Bytes % 64 == 0 ? 64 : 32)>
struct SharedTile {
  static constexpr int kLines = Lines, kBytes = Lines * Bytes, kPanelWidth = PanelWidth, kPanels = Bytes / PanelWidth;

  __device__ static int offset_of(unsigned line, unsigned byte) { return byte / PanelWidth * Lines * PanelWidth + swizzled<PanelWidth>(line, byte % PanelWidth); }

  // By constants that share no bit with the place's own line among 8, and its byte in a panel. That takes one XOR.
  __device__ static int moved(int offset, int lines, int bytes) {
    return (offset ^ swizzled<PanelWidth>(lines, bytes % PanelWidth) % PanelWidth) + lines * PanelWidth + bytes / PanelWidth * Lines * PanelWidth;
  }
};

// Deals a tile's chunks to the threads of a block, or of a team within one. In each pass they cover some whole lines of every panel.
template <class Tile, int Threads, bool IsTeam = false>
struct TileCopy {
  static constexpr int kLanes = Tile::kPanelWidth / 16, kLinesAPass = Threads / kLanes, kPasses = ceil_div(Tile::kLines, kLinesAPass);

  __device__ static unsigned thread() { return IsTeam ? threadIdx.x % Threads : threadIdx.x; }
  __device__ static int own_line() { return thread() / kLanes; }
  __device__ static int own_byte() { return thread() % kLanes * 16; }

  // Calls visit(offset in the tile, lines, bytes) for one part of this thread's chunks. They count from its first.
  template <class Visit>
  __device__ static void for_each_chunk(Visit visit, int part = 0, int parts = 1) {
    constexpr int kChunks = kPasses * Tile::kPanels;
    const int first = Tile::offset_of(own_line(), own_byte());
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const int lines = i / Tile::kPanels * kLinesAPass, bytes = i % Tile::kPanels * Tile::kPanelWidth;
      const bool is_inside = lines + kLinesAPass <= Tile::kLines || lines + own_line() < Tile::kLines;
      if (i * parts / kChunks == part && is_inside) visit(Tile::moved(first, lines, bytes), lines, bytes);
    }
  }

  // chunk_at(lines, bytes) says where each comes from.
  template <class ChunkAt>
  __device__ static void begin(char* tile, ChunkAt chunk_at, int part = 0, int parts = 1) {
    for_each_chunk([&](int offset, int lines, int bytes) { copy_chunk(chunk_at(lines, bytes), tile + offset); }, part, parts);
  }
};

// The shuffle tells the compiler that all lanes agree, so what follows from it stays in uniform registers.
__device__ inline int warp_index() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

__device__ inline void commit_copies() { cute::cp_async_fence(); }

__device__ inline void await_own_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Afterwards the block sees all but its last `Pending` commits, and has done with what it read before.
template <int Pending>
__device__ inline void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
  __syncthreads();
}

// Reads a warp's fragments. The tile's lines are rows, or else they are positions along k, and are transposed.
template <class Tile, bool IsLeft, bool KContiguous>
struct FragmentReader {
  int first;

  // `slice` counts the instruction's 32 bytes of k.
  __device__ FragmentReader(int row, int slice, int lane) {
    const int line = IsLeft == KContiguous ? lane % 16 : lane / 16 * 8 + lane % 8, byte = IsLeft == KContiguous ? lane / 16 * 16 : lane / 8 % 2 * 16;
    first = KContiguous ? Tile::offset_of(row + line, 32 * slice + byte) : Tile::offset_of(16 * slice + line, 2 * row + byte);
  }

  // `block` counts 16 rows.
  __device__ void read(const char* tile, int block, int slice, Fragment& to) const {
    const int offset = KContiguous ? Tile::moved(first, 16 * block, 32 * slice) : Tile::moved(first, 16 * slice, 32 * block);
    using Load = std::conditional_t<KContiguous, cute::SM75_U32x4_LDSM_N, cute::SM75_U16x8_LDSM_T>;
    Load::copy(*reinterpret_cast<const cute::uint128_t*>(tile + offset), to[0], to[1], to[2], to[3]);
  }
};

}  // namespace cutlass_gen
#endif
