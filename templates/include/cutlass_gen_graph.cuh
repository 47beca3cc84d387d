// What a graph's fused kernels are made of. They compute in float, int64_t and bool, whatever is stored.
#pragma once

#include "cutlass_gen_scalar.cuh"

#include <algorithm>
#include <limits>

namespace cutlass_gen {

template <class T>
__device__ inline T zero() {
  T value;
  memset(&value, 0, sizeof value);
  return value;
}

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

// Negative indices count from the end. Those outside the axis give `extent`.
template <class Index>
__device__ inline Index locate(int64_t index, int64_t extent) {
  return Index(index < -extent || index >= extent ? extent : index < 0 ? index + extent : index);
}

template <class Index>
__device__ inline Index at_least_one(Index size) {
  return size ? size : 1;
}

// ---- Whole numbers, as in NumPy: quotients are rounded down, and nothing traps ----

__device__ inline long long floored_remainder(long long x, long long y) {
  if (y == 0 || y == -1) return 0;
  const long long rest = x % y;
  return rest && (rest ^ y) < 0 ? rest + y : rest;
}

__device__ inline long long floored_quotient(long long x, long long y) {
  if (y == 0 || y == -1) return uint64_t(x) * y;
  return x / y - (x % y && (x ^ y) < 0);
}

__device__ inline long long shifted_left(long long x, long long count) { return uint64_t(count) < 64 ? uint64_t(x) << count : 0; }
__device__ inline long long shifted_right(long long x, long long count) { return x >> (uint64_t(count) < 64 ? count : 63); }

// ---- Reductions ----
// Each gives the same result whichever of two parts is merged into the other. NaN counts as the extreme, as in NumPy.

template <class T>
inline constexpr T kHighest = std::is_same_v<T, float> ? std::numeric_limits<T>::infinity() : std::numeric_limits<T>::max();
template <class T>
inline constexpr T kLowest = -kHighest<T> - 1;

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

template <class T>
struct Max {
  T result = kLowest<T>;
  __device__ void add(T value) { result = value > result || value != value ? value : result; }
  __device__ void merge(Max other) { add(other.result); }
};

template <class T>
struct Min {
  T result = kHighest<T>;
  __device__ void add(T value) { result = value < result || value != value ? value : result; }
  __device__ void merge(Min other) { add(other.result); }
};

template <class T>
struct Argmax {
  T best = kLowest<T>;
  int64_t result = INT64_MAX;

  __device__ void add(T value, int64_t place) {
    const bool ties = value == best || (value != value && best != best);
    if (ties ? place < result : value > best || value != value) best = value, result = place;
  }
  __device__ void merge(Argmax other) { add(other.best, other.result); }
};

#ifdef __CUDACC__
// Leaves every thread of a group with the whole result. A group of several warps is a block, and needs `partials`.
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
    own = of_warps[threadIdx.x % (Group / 32)];
    combine<Group / 32>(own);
  }
}
#endif

}  // namespace cutlass_gen
