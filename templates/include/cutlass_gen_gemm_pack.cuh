// Where a kernel's copies or its instruction cannot read an input as it is, a launch before the product packs it into the
// workspace: with k contiguous, and each row at a multiple of 128 bytes.
#pragma once

#include "cutlass_gen_launch.cuh"

namespace cutlass_gen {

// One input on its way. The rows of a gated one are two halves, and each is filled up to a multiple of 8.
template <class T, bool Packs, bool KContiguous, bool Gated, bool InParts>
struct Packing {
  static constexpr int kThreads = 256, kWarps = kThreads / 32;
  // Lanes lie along the input's contiguous axis. A thread writes words if that is k, and otherwise whole sectors.
  static constexpr int kWidth = (KContiguous ? 4 : 32) / (InParts ? 2 : sizeof(T)), kRepeats = KContiguous ? 8 : 1;
  static constexpr int kTileRows = KContiguous ? kWarps : 32, kTileK = kWidth * (KContiguous ? 32 * kRepeats : kWarps);

  const T* from;
  T* to;
  int64_t stride, batch_stride, packed_stride;
  int rows, half_lines, lines, depth, padded_depth, down, across;
  int64_t blocks = 0;

  Packing() = default;

  // Points its first three arguments at the copy, and moves `workspace` past it.
  Packing(const T*& data, int64_t& stride, int64_t& batch_stride, int batch, int rows, int depth, T*& workspace)
      : from(data), to(workspace), stride(stride), batch_stride(batch_stride), rows(rows), depth(depth) {
    if constexpr (Packs) {
      constexpr int kLine = 128 / sizeof(T);
      half_lines = Gated ? round_up(rows, 8) : rows, lines = Gated ? 2 * half_lines : rows;
      padded_depth = round_up(depth, kLine), down = ceil_div(lines, kTileRows), across = ceil_div(padded_depth, kTileK);
      packed_stride = InParts ? (padded_depth / kLine * 3 + 1) / 2 * kLine : padded_depth;
      const int64_t matrices = batch_stride ? batch : 1;
      blocks = matrices * down * across;
      data = to, stride = packed_stride, batch_stride = batch_stride ? lines * packed_stride : 0;
      workspace += matrices * lines * packed_stride;
    }
  }

#ifdef __CUDACC__
  template <class Parts>
  __device__ static void store(T* line, int k, const Vector<T, kWidth>& values) {
    if constexpr (InParts) {
      Vector<uint32_t, kWidth / 2> parts[3];
#pragma unroll
      for (int i = 0; i < kWidth / 2; ++i) Parts::cut({values.at[2 * i], values.at[2 * i + 1]}, parts[0].at[i], parts[1].at[i], parts[2].at[i]);
      // The three parts of a step follow one another, each in 16 words.
#pragma unroll
      for (int part = 0; part < 3; ++part) *reinterpret_cast<Vector<uint32_t, kWidth / 2>*>(line + (k / 32 * 3 + part) * 16 + k % 32 / 2) = parts[part];
    } else {
      *reinterpret_cast<Vector<T, kWidth>*>(line + k) = values;
    }
  }

  template <class Parts>
  __device__ void copy(unsigned block) const {
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const unsigned fast = KContiguous ? across : down, slow = KContiguous ? down : across, along = block % fast, over = block / fast % slow;
    const int64_t batch = block / fast / slow;
    const int line = KContiguous ? over * kTileRows + warp : along * kTileRows + lane;
    const int first = KContiguous ? along * kTileK + lane * kWidth : over * kTileK + warp * kWidth;
    const int row = line < half_lines ? min(line, rows - 1) : rows + min(line - half_lines, rows - 1);
    const T* source = from + batch * batch_stride + row * (KContiguous ? stride : 1);
    wait_for_previous_kernel();
    let_next_kernel_start();
    if (line >= lines) return;
    Vector<T, kWidth> values[kRepeats] = {};
#pragma unroll
    for (int i = 0; i < kRepeats * kWidth; ++i) {
      const int k = first + i / kWidth * 32 * kWidth + i % kWidth;
      if (k < depth) values[i / kWidth].at[i % kWidth] = source[k * (KContiguous ? 1 : stride)];
    }
#pragma unroll
    for (int i = 0; i < kRepeats; ++i) {
      if (const int k = first + i * 32 * kWidth; k < padded_depth) store<Parts>(to + (batch * lines + line) * packed_stride, k, values[i]);
    }
  }
#endif
};

template <class Op, bool PacksA, bool PacksB, bool AInParts = false, bool BInParts = false>
struct Packings {
  static constexpr bool kPacksA = PacksA, kPacksB = PacksB;
  using PackingA = Packing<typename Op::Input, PacksA, !Op::kTransposeA, false, AInParts>;
  using PackingB = Packing<typename Op::Input, PacksB, Op::kTransposeB, Op::kGated, BInParts>;
};

// The Config's Inputs are Packings.
template <class Config>
struct PackInputs {
  using Inputs = typename Config::Inputs;
  static constexpr int kThreads = Inputs::PackingA::kThreads, kBlocksAtOnce = 0;

  struct Problem {
    typename Inputs::PackingA a;
    typename Inputs::PackingB b;
  };

  // Points `data` and `shape` at the copies that the problem will make.
  static Problem redirect(typename Config::Arguments& data, typename Config::Shape& shape, void* workspace) {
    auto* free = static_cast<typename Config::Input*>(workspace);
    return {{data.a, shape.lda, shape.batch_stride_a, shape.batch, shape.m, shape.k, free}, {data.b, shape.ldb, shape.batch_stride_b, shape.batch, shape.n, shape.k, free}};
  }

  static int launch(const Problem& problem, Start start, cudaStream_t stream) {
    return enqueue<PackInputs>(problem, {problem.a.blocks + problem.b.blocks, 0, 1, start}, stream);
  }

#ifdef __CUDACC__
  __device__ static void run(const Problem& problem) {
    if (Inputs::kPacksA && (!Inputs::kPacksB || blockIdx.x < problem.a.blocks)) problem.a.template copy<Inputs>(blockIdx.x);
    else if (Inputs::kPacksB) problem.b.template copy<Inputs>(blockIdx.x - problem.a.blocks);
  }
#endif
};

}  // namespace cutlass_gen
