// Whole numbers in graphs, as in NumPy: quotients are rounded down, and nothing traps.
#pragma once

#include "cutlass_gen_types.cuh"

namespace cutlass_gen {

// Negative indices count from the end. Those outside the axis give `extent`.
template <class Index>
__device__ inline Index locate(int64_t index, int64_t extent) {
  return Index(index < -extent || index >= extent ? extent : index < 0 ? index + extent : index);
}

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

}  // namespace cutlass_gen
