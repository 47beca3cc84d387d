// What a graph's fused kernels are made of. They compute in float, int64_t and bool, whatever is stored.
#pragma once

#include "cutlass_gen_scalar.cuh"

#include <algorithm>

namespace cutlass_gen {

template <class Stored, class Value>
__device__ inline Stored convert(Value value) {
  if constexpr (std::is_same_v<Stored, bool>) {
    return value != 0;
  } else if constexpr (!std::is_integral_v<Stored>) {
    return Stored(float(value));
  } else if constexpr (std::is_same_v<Value, float>) {
    return Stored(fabsf(value) < 0x1p63f ? int64_t(value) : 0);  // C++ leaves the rest undefined.
  } else {
    return Stored(value);
  }
}

// A reducer gives the same result whichever of two parts is merged into the other.
template <class T>
struct Sum {
#ifndef __CUDACC__
  std::conditional_t<std::is_same_v<T, float>, double, T> result = 0;  // One thread adds a whole row.
#else
  T result = 0;
#endif
  __device__ void add(T value) { result += value; }
  __device__ void merge(Sum other) { result += other.result; }
};

#ifdef __CUDACC__
// Leaves every thread of a group with the whole result. Groups of several warps keep in step, and need `partials`.
template <int Group, class Reducer>
__device__ inline void combine(Reducer& own, char* partials = nullptr) {
#pragma unroll
  for (int distance = (Group < 32 ? Group : 32) / 2; distance; distance /= 2) {
    uint32_t words[sizeof own / 4];
    memcpy(words, &own, sizeof own);
    for (uint32_t& word : words) word = __shfl_xor_sync(~0u, word, distance);
    Reducer other;
    memcpy(&other, words, sizeof other);
    own.merge(other);
  }
  if constexpr (Group > 32) {
    auto* of_warps = reinterpret_cast<Reducer*>(partials);
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = own;
    __syncthreads();
    own = of_warps[threadIdx.x / Group * (Group / 32) + threadIdx.x % (Group / 32)];
    combine<Group / 32>(own);
  }
}
#endif

}  // namespace cutlass_gen
