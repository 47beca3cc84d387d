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

// Their conversions are in cutlass_gen_cpu_floats.cuh.
template <int FractionBits, class Bits = uint16_t>
struct ShortFloat {
  Bits bits;
  ShortFloat() = default;
  explicit ShortFloat(float value);
  operator float() const;
};

using __half = ShortFloat<10>;
using __nv_bfloat16 = ShortFloat<7>;
using __nv_fp8_e4m3 = ShortFloat<3, uint8_t>;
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
