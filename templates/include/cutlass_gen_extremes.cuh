// The reducers that find a largest or a smallest element. NaN counts as that, as in NumPy.
#pragma once

#include "cutlass_gen_types.cuh"

#include <limits>

namespace cutlass_gen {

template <class T>
inline constexpr T kHighest = std::is_same_v<T, float> ? std::numeric_limits<T>::infinity() : std::numeric_limits<T>::max();
template <class T>
inline constexpr T kLowest = -kHighest<T> - 1;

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

}  // namespace cutlass_gen
