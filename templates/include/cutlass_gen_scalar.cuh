// What the scalar functions of epilogues and graphs are made of.
#pragma once

#include "cutlass_gen_types.cuh"

namespace cutlass_gen {

// Unlike fmaxf and fminf, these pass a NaN on. They put -0 below 0.
template <class Value>
__device__ inline Value larger(Value x, Value y) {
  if constexpr (std::is_integral_v<Value>) {
    return x > y ? x : y;
  } else {
#if __CUDA_ARCH__ >= 800
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
    return x;
#else
    return x > y || x != x || (x == y && copysignf(1.f, x) > 0) ? x : y;
#endif
  }
}

template <class Value>
__device__ inline Value smaller(Value x, Value y) {
  if constexpr (std::is_integral_v<Value>) {
    return x < y ? x : y;
  } else {
#if __CUDA_ARCH__ >= 800
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
    return x;
#else
    return x < y || x != x || (x == y && copysignf(1.f, x) < 0) ? x : y;
#endif
  }
}

__device__ inline long long magnitude(long long x) { return x < 0 ? -x : x; }
__device__ inline float magnitude(float x) { return fabsf(x); }

__device__ inline float power_of_two(float x) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return exp2f(x);
#endif
}

__device__ inline float logistic_base2(float x) {
  float result = 1.f + power_of_two(-x);
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(result));
  return result;
#else
  return 1.f / result;
#endif
}

__device__ inline float logistic(float x) { return logistic_base2(x * 1.44269504f); }

// t times the normal distribution's mass beyond t, from a minimax fit of the mass's logarithm. The error is under
// 4e-7, as with erff, at half the instructions and without erff's cancellation for negative inputs.
__device__ inline float weighted_normal_tail(float t) {
  t = fminf(t, 16.f);
  float exponent = fmaf(t, 3.02277531e-5f, -7.32686429e-4f);
  exponent = fmaf(t, exponent, 7.92794582e-3f);
  exponent = fmaf(t, exponent, -5.3135436e-2f);
  exponent = fmaf(t, exponent, -0.458996296f);
  exponent = fmaf(t, exponent, -1.15112746f);
  return t * power_of_two(fmaf(t, exponent, -1.f));
}

}  // namespace cutlass_gen
