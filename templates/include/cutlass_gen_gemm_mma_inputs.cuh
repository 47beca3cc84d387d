// How the mma kernel copies a GEMM's inputs into shared memory. Another family may bring its own `Inputs`.
#pragma once

#include "cutlass_gen_gemm_pack.cuh"
#include "cutlass_gen_mma.cuh"

namespace cutlass_gen {

// In a gated tile, runs of the gate's rows and of the up projection's take turns, so that one thread gets both sums.
inline constexpr int kGateRun = 8;

#ifdef __CUDACC__
// What a block reads of one input. Nothing exists past `rows` and `end_k`.
struct Span {
  int batch, row, rows, k, end_k;
};

// One step of `Rows` rows, of which each warp reads `WarpRows`.
template <class Config, int Rows, int WarpRows, bool KContiguous, bool Gated = false>
struct CopiedMatrix {
  using Input = typename Config::Input;
  static constexpr bool kKContiguous = KContiguous;
  static constexpr int kStepK = Config::kStepBytes / sizeof(Input), kHalves = Gated ? 2 : 1;
  // A warp's rows must not straddle panels.
  using Transposed = std::conditional_t<(WarpRows & (WarpRows - 1)) == 0, SharedTile<kStepK, 2 * Rows>, SharedTile<kStepK, 2 * Rows, 2 * (WarpRows & -WarpRows)>>;
  using Tile = std::conditional_t<KContiguous, SharedTile<Rows, Config::kStepBytes>, Transposed>;
  using Copy = TileCopy<Tile, Config::kThreads>;
  using RightReader = FragmentReader<Tile, false, KContiguous>;

  const char* next;  // This thread's first chunk, from which the other two count.
  int rows_left, k_left;
  Pitch pitch;

  // The up projection's rows start at `second_half`.
  __device__ CopiedMatrix(const Input* data, int64_t stride, int64_t batch_stride, const Span& span, int second_half = 0) : pitch(Pitch::of<Input>(stride)) {
    const int along = Copy::own_byte() / sizeof(Input), in_tile = KContiguous ? Copy::own_line() : along, k = span.k + (KContiguous ? along : Copy::own_line());
    const int row = span.row + in_tile / (kHalves * kGateRun) * kGateRun + in_tile % kGateRun;
    const int64_t own = row + in_tile / kGateRun % kHalves * second_half;
    next = reinterpret_cast<const char*>(data + span.batch * batch_stride + (KContiguous ? own * stride + k : k * stride + own));
    rows_left = span.rows - row, k_left = span.end_k - k;
  }

  __device__ void copy(char* tile, int part, int parts) const {
    Copy::begin(tile, [&](int lines, int bytes) {
      const int along = bytes / sizeof(Input);
      if constexpr (KContiguous) return Chunk{pitch.down(next, lines / kHalves) + bytes, lines / kHalves < rows_left && along < k_left};
      else return Chunk{pitch.down(next, lines) + bytes / kHalves, along / kHalves < rows_left && lines < k_left};
    }, part, parts);
  }

  __device__ void advance() {
    next = KContiguous ? next + Config::kStepBytes : pitch.down(next, kStepK);
    k_left -= kStepK;
  }
};
#endif

template <class Op, bool PacksA = false, bool PacksB = false>
struct CopiedInputs : Packings<Op, PacksA, PacksB> {
#ifdef __CUDACC__
  template <class Config, class Matrix = CopiedMatrix<Config, Config::kTileM, Config::kWarpM, PacksA || !Op::kTransposeA>>
  struct A : Matrix {
    template <class Problem>
    __device__ A(const Problem& problem, const Span& span) : Matrix(problem.arguments.a, problem.shape.lda, problem.shape.batch_stride_a, span) {}
  };

  template <class Config, class Matrix = CopiedMatrix<Config, Config::kTileN, Config::kWarpN, PacksB || Op::kTransposeB, Op::kGated>>
  struct B : Matrix {
    template <class Problem>
    __device__ B(const Problem& problem, const Span& span)
        : Matrix(problem.arguments.b, problem.shape.ldb, problem.shape.batch_stride_b, span, PacksB ? round_up(span.rows, kGateRun) : span.rows) {}
  };
#endif

  // What the host works out for these.
  struct Prepared {
    explicit Prepared(const typename Op::Shape&) {}
  };
};

}  // namespace cutlass_gen
