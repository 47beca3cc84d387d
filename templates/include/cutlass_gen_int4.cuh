// 4-bit weights, as every kernel reads them. In each row, 32 neighbours along k take four words. Word t has the pairs
// that start at 2t, 2t + 8, 2t + 16 and 2t + 24, with their first members in its lower half. So ldmatrix gives a thread
// just what it needs for two instructions, and one mask leaves a pair in place.
#pragma once

#include "cutlass_gen_fragments.cuh"

#ifdef __CUDACC__
#include <cute/arch/copy_sm75.hpp>
#endif

namespace cutlass_gen {

inline constexpr int kInt4Run = 32;

// An operation whose input is the packed bytes.
template <class Op>
struct PackedBytes : Op {
  using Input = uint8_t;
};

// The i-th value of a run.
inline int int4_at(const uint8_t* run, int i) { return run[i % 8 / 2 * 4 + i % 2 * 2 + i / 16] >> i / 8 % 2 * 4 & 15; }

__host__ __device__ constexpr int packed_bytes(int k) { return round_up(k, kInt4Run) / 2; }

template <class Op>
__host__ __device__ constexpr int scale_group_of(int k) { return Op::kGroupSize ? k / (Op::kGroupSize ? Op::kGroupSize : 1) : 0; }

template <class Op>
__host__ __device__ constexpr int scale_groups(int k) { return Op::kGroupSize ? scale_group_of<Op>(k) : 1; }

// One stage's scales in shared memory, as [group, half, column], and then its zero points.
template <class Op, int Rows, int StepK>
struct ScaleTile {
  static constexpr int kHalves = Op::kGated ? 2 : 1, kColumns = Rows / kHalves, kGroups = scale_group_of<Op>(StepK - 1) + 1;
  static constexpr int kKinds = 1 + Op::kZeroPoints, kGroupBytes = 2 * Rows, kKindBytes = kGroups * kGroupBytes, kBytes = kKinds * kKindBytes;

  // What a lane gives ldmatrix for the 16 rows of the weights' tile from `row` on. Transposed, each thread then has the
  // values of its two rows.
  __device__ static int offset_of(int row, int lane) { return 2 * (row / kHalves + lane % 2 * (Op::kGated ? kColumns : 8)) + (Op::kZeroPoints ? lane / 8 % 2 * kKindBytes : 0); }
};

#ifdef __CUDACC__
template <class Op>
struct Int4Pairs {
  static constexpr bool kIsHalf = std::is_same_v<typename Op::Input, __half>;
  using Pair = std::conditional_t<kIsHalf, __half2, __nv_bfloat162>;

  __device__ static Pair pair_of(uint32_t bits) { return reinterpret_cast<const Pair&>(bits); }
  __device__ static uint32_t bits_of(Pair pair) { return reinterpret_cast<const uint32_t&>(pair); }
  __device__ static Pair twice(Pair pair, int lower) { return lower ? Pair(pair.y, pair.y) : Pair(pair.x, pair.x); }

  // Of one group, for a thread's upper and lower row.
  __device__ static void read_group(const char* address, Pair& scales, Pair& zeros) {
    uint32_t scale_bits, zero_bits = kIsHalf ? 0x48004800 : 0x41004100;  // 8
    if constexpr (Op::kZeroPoints) cute::SM75_U16x4_LDSM_T::copy(*reinterpret_cast<const cute::uint128_t*>(address), scale_bits, zero_bits);
    else cute::SM75_U16x2_LDSM_T::copy(*reinterpret_cast<const cute::uint128_t*>(address), scale_bits);
    scales = pair_of(scale_bits), zeros = pair_of(zero_bits);
  }
};

// Turns one group's values of a thread's two rows into weights, each rounded once.
template <class Op, class Pairs = Int4Pairs<Op>>
struct Dequantiser {
  // 1024 or 128: the last bit of those counts 1, so a value is added by setting bits.
  static constexpr uint32_t kBase = Pairs::kIsHalf ? 0x64006400 : 0x43004300;
  typename Pairs::Pair scales, shifts, rests;

  __device__ void read(const char* address) {
    typename Pairs::Pair base = Pairs::pair_of(kBase), zeros;
    Pairs::read_group(address, scales, zeros);
    // The sum rounds a zero point to a whole number. Any fraction is subtracted after the scaling.
    shifts = Op::kZeroPoints ? __hadd2(base, zeros) : Pairs::pair_of(kBase | 0x00080008);
    if constexpr (Op::kZeroPoints) rests = __hmul2(__hsub2(__hsub2(shifts, base), zeros), scales);
  }

  // The word's i-th pair.
  __device__ uint32_t weights(uint32_t word, int lower, int i) const {
    asm("lop3.b32 %0, %1, 0x000F000F, %2, 0xEA;" : "=r"(word) : "r"(word >> 4 * i), "n"(kBase));  // (a & b) | c
    const auto whole = __hsub2(Pairs::pair_of(word), Pairs::twice(shifts, lower)), scale = Pairs::twice(scales, lower);
    return Pairs::bits_of(Op::kZeroPoints ? __hfma2(whole, scale, Pairs::twice(rests, lower)) : __hmul2(whole, scale));
  }
};

// The same, but it only subtracts the zero point, and the group's sums are scaled instead. That halves the 16-bit
// arithmetic, whose time adds to that of the tensor cores. A masked value is a denormal, which one multiply-add turns
// into (value - zero) / kShrink.
template <class Op, class Pairs = Int4Pairs<Op>>
struct Recentrer {
  static constexpr float kShrink = Pairs::kIsHalf ? 512 : 64;
  // The largest power of two, and a sixteenth of it for the upper half of a byte.
  static constexpr uint32_t kLift = Pairs::kIsHalf ? 0x78007800 : 0x7F007F00, kUpperLift = Pairs::kIsHalf ? 0x68006800 : 0x7D007D00;
  static constexpr uint32_t kMinusInverse = Pairs::kIsHalf ? 0x98009800 : 0xBC80BC80, kMinusMiddle = Pairs::kIsHalf ? 0xA400A400 : 0xBE00BE00;
  typename Pairs::Pair scales, shifts;

  __device__ void read(const char* address) {
    Pairs::read_group(address, scales, shifts);
    shifts = Op::kZeroPoints ? __hmul2(shifts, Pairs::pair_of(kMinusInverse)) : Pairs::pair_of(kMinusMiddle);
  }

  __device__ uint32_t weights(uint32_t word, int lower, int i) const {
    const uint32_t masked = word >> i / 2 * 8 & (i % 2 ? 0x00F000F0 : 0x000F000F);
    return Pairs::bits_of(__hfma2(Pairs::pair_of(masked), Pairs::pair_of(i % 2 ? kUpperLift : kLift), Pairs::twice(shifts, lower)));
  }

  // Without kShrink.
  __device__ float2 factors() const { return unpack<typename Op::Input>(Pairs::bits_of(scales)); }
};
#endif

}  // namespace cutlass_gen
