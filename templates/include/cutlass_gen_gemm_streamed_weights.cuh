// How one warp of a streamed product reads weights. A unit is 16 rows of b, or 8 of the gate's and 8 of the up
// projection's. A step is 128 bytes of each.
#pragma once

#include "cutlass_gen_mma.cuh"

namespace cutlass_gen {

template <class Config>
inline constexpr int kUnitColumns = Config::kGated ? 8 : 16;
using StepTile = SharedTile<16, 128>;

// Copies one step after another, from each unit on to the next. It gives L2 no hint, because ptxas 13.0 may turn a
// cp.async that has one into an illegal instruction.
template <class Config, int RowBytes>
struct StepCopier {
  using Copy = TileCopy<StepTile, 32, true>;
  static constexpr int kColumns = kUnitColumns<Config>, kSteps = ceil_div(RowBytes, 128);
  static constexpr int64_t kPitch = int64_t(Config::kLdb) * sizeof(*Config::Arguments::b);
  int column, step;  // The unit's first.
  const char* next;

  __device__ StepCopier(const typename Config::Arguments& arguments, int unit, int step)
      : column(unit * kColumns), step(step), next(reinterpret_cast<const char*>(arguments.b) + (column + Copy::own_line()) * kPitch + step * 128 + Copy::own_byte()) {}

  __device__ void copy(char* stage) {
    Copy::for_each_chunk([&](int offset, int lines, int) {
      const bool is_row = Config::kN % kColumns == 0 || column + Copy::own_line() + lines % kColumns < Config::kN;
      const bool is_in_row = RowBytes % 128 == 0 || step * 128 + Copy::own_byte() < RowBytes;
      copy_chunk({next + (lines % kColumns + lines / kColumns * int64_t(Config::kN)) * kPitch, is_row && is_in_row}, stage + offset);
    });
    next += 128;
    if (++step == kSteps) step = 0, column += kColumns, next += kColumns * kPitch - kSteps * 128;
  }
};

// 32 elements of each row of a, for two instructions. `own` is this lane's part of them.
__device__ inline void read_rows(const char* own, Fragment& to) {
  cute::SM75_U32x4_LDSM_N::copy(*reinterpret_cast<const cute::uint128_t*>(own), to[0], to[1], to[2], to[3]);
}

template <class Config>
struct PlainSteps : StepCopier<Config, 2 * Config::kK> {
  using StepCopier<Config, 2 * Config::kK>::StepCopier;
  static constexpr int kStepK = 64, kStageBytes = StepTile::kBytes;

  __device__ static void multiply(const char* stage, const char* rows, float (&sums)[4]) {
    const FragmentReader<StepTile, true, true> reader(0, 0, threadIdx.x % 32);
    Fragment left[4], right[2];
#pragma unroll
    for (int slice = 0; slice < 4; ++slice) reader.read(stage, 0, slice, left[slice]);
    read_rows(rows, right[0]), read_rows(rows + 64, right[1]);
#pragma unroll
    for (int slice = 0; slice < 4; ++slice) mma<typename Config::Input>(sums, left[slice], right[slice / 2], slice % 2);
  }
};

// In a header of its own.
template <class Config>
struct Int4Steps;

}  // namespace cutlass_gen
