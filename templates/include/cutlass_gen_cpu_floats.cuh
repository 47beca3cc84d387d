// The conversions of CUDA's narrow floats, for the CPU. They round to the nearest, and ties to even.
#pragma once

#include "cutlass_gen_types.cuh"

#ifndef __CUDACC__
namespace cutlass_gen {

template <class To, class From>
To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <int FractionBits>
struct SixteenBits {
  static constexpr int kDropped = 23 - FractionBits, kBias = (1 << (14 - FractionBits)) - 1;
  static constexpr uint32_t kInfinity = 0x7FFF >> FractionBits << FractionBits;
};

template <int FractionBits, class Bits>
ShortFloat<FractionBits, Bits>::ShortFloat(float value) {
  using Format = SixteenBits<FractionBits>;
  constexpr int kDropped = Format::kDropped, kBias = Format::kBias;
  const uint32_t all = same_bits<uint32_t>(value), size = all & 0x7FFFFFFF;
  uint32_t rounded = (size - ((127 - kBias) << 23) + (1 << (kDropped - 1)) - 1 + (size >> kDropped & 1)) >> kDropped;
  if (size < (128 - kBias) << 23) rounded = lrint(ldexp(double(fabsf(value)), kBias - 1 + FractionBits));
  bits = (all >> 16 & 0x8000) | (value != value ? 0x7FFF : min(rounded, Format::kInfinity));
}

template <int FractionBits, class Bits>
ShortFloat<FractionBits, Bits>::operator float() const {
  using Format = SixteenBits<FractionBits>;
  const uint32_t size = bits & 0x7FFF, sign = uint32_t(bits & 0x8000) << 16;
  if (size >= Format::kInfinity) return same_bits<float>(sign | 0x7F800000 | size << Format::kDropped);
  return same_bits<float>(sign | size << Format::kDropped) * same_bits<float>(uint32_t(254 - Format::kBias) << 23);
}

// Float8 has no infinity, and saturates at 448.
template <>
inline __nv_fp8_e4m3::ShortFloat(float value) {
  const float size = fminf(fabsf(value), 448);
  const uint32_t all = same_bits<uint32_t>(size);
  const uint32_t rounded = size < 0x1p-6f ? lrintf(size * 0x1p9f) : (all - (120 << 23) + 0x7FFFF + (all >> 20 & 1)) >> 20;
  bits = value != value ? 0x7F : (same_bits<uint32_t>(value) >> 24 & 0x80) | rounded;
}

template <>
inline __nv_fp8_e4m3::operator float() const {
  const float size = (bits & 0x7F) == 0x7F ? NAN : same_bits<float>(uint32_t(bits & 0x7F) << 20) * 0x1p120f;
  return bits & 0x80 ? -size : size;
}

}  // namespace cutlass_gen
#endif
