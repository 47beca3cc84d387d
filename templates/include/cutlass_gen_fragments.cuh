// What tensor cores read and write: swizzled tiles, and pairs of 16-bit floats.
#pragma once

#include "cutlass_gen_types.cuh"

#ifdef __CUDACC__
namespace cutlass_gen {

// Where TMA puts a byte of a tile. The pattern also keeps a warp's accesses in different banks.
template <int LineBytes>
__device__ inline int swizzled(int line, int byte) {
  const int offset = line * LineBytes + byte;
  return offset ^ (offset >> 7 & (LineBytes / 16 - 1)) << 4;
}

// Two floats, rounded to a 16-bit type.
template <class T>
__device__ inline uint32_t pack(float first, float second) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, __half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  }
  return pair;
}

template <class T>
__device__ inline float2 unpack(uint32_t pair) {
  if constexpr (std::is_same_v<T, __half>) {
    return __half22float2(reinterpret_cast<const __half2&>(pair));
  } else {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)};
  }
}

}  // namespace cutlass_gen
#endif
