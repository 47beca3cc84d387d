// Elements and vectors. Without nvcc it also stands in for CUDA, so that launchers and CPU graphs are plain C++.
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>
#include <type_traits>
#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#elif !defined(__device__)
#define __host__
#define __device__
#endif

namespace cutlass_gen {

#ifdef __CUDACC__
#define CUTLASS_GEN_ALIGNED(bytes) alignas(bytes < 16 ? bytes : 16)
#else
#define CUTLASS_GEN_ALIGNED(bytes)

template <class T>
constexpr T min(T x, T y) { return y < x ? y : x; }
template <class T>
constexpr T max(T x, T y) { return x < y ? y : x; }

inline float __fmul_rn(float x, float y) { return x * y; }
inline long long __float2ll_rn(float x) { return llrintf(fminf(fmaxf(x, -0x1p62f), 0x1p62f)); }

// A 16-bit float. Conversions round to the nearest, and ties to even.
template <int FractionBits>
struct ShortFloat {
  static constexpr int kDropped = 23 - FractionBits, kBias = (1 << (14 - FractionBits)) - 1;
  static constexpr uint32_t kInfinity = 0x7FFF >> FractionBits << FractionBits;
  uint16_t bits;

  template <class To, class From>
  static To same_bits(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
  }

  ShortFloat() = default;

  explicit ShortFloat(float value) {
    const uint32_t all = same_bits<uint32_t>(value), size = all & 0x7FFFFFFF;
    uint32_t rounded = (size - ((127 - kBias) << 23) + (1 << (kDropped - 1)) - 1 + (size >> kDropped & 1)) >> kDropped;
    if (size < (128 - kBias) << 23) rounded = lrint(ldexp(double(fabsf(value)), kBias - 1 + FractionBits));
    bits = (all >> 16 & 0x8000) | (value != value ? 0x7FFF : min(rounded, kInfinity));
  }

  operator float() const {
    const uint32_t size = bits & 0x7FFF, sign = uint32_t(bits & 0x8000) << 16;
    if (size >= kInfinity) return same_bits<float>(sign | 0x7F800000 | size << kDropped);
    return same_bits<float>(sign | size << kDropped) * same_bits<float>(uint32_t(254 - kBias) << 23);
  }
};

using __half = ShortFloat<10>;
using __nv_bfloat16 = ShortFloat<7>;

// Its conversions are in cutlass_gen_float8.cuh.
struct __nv_fp8_e4m3 {
  uint8_t bits;
  __nv_fp8_e4m3() = default;
  explicit __nv_fp8_e4m3(float value);
  explicit operator float() const;
};
#endif

template <class... Items>
struct List {};

template <class T, int Count>
struct CUTLASS_GEN_ALIGNED(sizeof(T) * Count) Vector {
  T at[Count];
};

template <int Count, class T>
__device__ inline Vector<T, Count> load(const T* address) {
  return *reinterpret_cast<const Vector<T, Count>*>(address);
}

__host__ __device__ constexpr int ceil_div(int size, int part) { return size / part + (size % part != 0); }
__host__ __device__ constexpr int round_up(int size, int part) { return ceil_div(size, part) * part; }

}  // namespace cutlass_gen
