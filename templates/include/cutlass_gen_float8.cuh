// Conversions of float8_e4m3: CUDA's, and a quick one to 16 bits.
#pragma once

#include "cutlass_gen_types.cuh"

#ifdef __CUDACC__
#include <cuda_fp8.h>
#endif

namespace cutlass_gen {

#ifdef __CUDACC__
// Two bytes of the word, exactly. Without an instruction for it, NaN becomes 480.
template <class T, int First, int Second>
__device__ inline uint32_t widened(uint32_t word) {
  constexpr bool kIsHalf = std::is_same_v<T, __half>;
  uint32_t pair;
#if __CUDA_ARCH__ >= 890
  if constexpr (kIsHalf) {
    // Both pairs of a word share the one permutation.
    const uint32_t sorted = Second == First + 1 ? word : __byte_perm(word, 0, 0x3120);
    uint16_t halves[2];
    asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(sorted));
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(halves[First != 0]));
    return pair;
  }
#endif
  // Each byte with its sign extended, then moved to the wider type's fields. A product corrects the exponent's bias.
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pair) : "r"(word), "n"(0x8080 + 0x11 * First + 0x1100 * Second));
  if constexpr (kIsHalf) asm("mul.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(pair << 7 & 0xBF80BF80), "r"(0x5C005C00));
  else asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(pair << 4 & 0x87F087F0), "r"(0x7B807B80), "r"(0x80008000));
  return pair;
}
#endif

}  // namespace cutlass_gen
