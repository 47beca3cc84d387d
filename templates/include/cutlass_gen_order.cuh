// The order of topk and argsort. NaN is the largest, -0 equals 0, and of equal values the lower index comes first.
#pragma once

#include "cutlass_gen_checks.cuh"
#include "cutlass_gen_graph.cuh"

#include <numeric>

namespace cutlass_gen {

// Keys compare as their values do.
__device__ inline uint32_t key_of(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return value != value ? UINT32_MAX : value < 0 ? ~bits : bits | 1u << 31;
}

__device__ inline float float_of(uint32_t key) {
  const uint32_t bits = key >> 31 ? key ^ 1u << 31 : ~key;
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

template <bool Descending, class Stored>
__device__ inline uint64_t sorting_key(Stored value) {
  uint64_t key;
  if constexpr (std::is_integral_v<Stored>) key = uint64_t(value) ^ uint64_t(1) << 63;
  else key = key_of(float(value));
  return Descending ? ~key : key;
}

// A reduction to a row's first few. Whole numbers have at most 32 bits.
template <class T, int Count, bool Largest>
struct Top {
  // Each is a key above the complement of its place, and the highest comes first. 0 stands for none.
  struct Entries {
    uint64_t at[Count];

    template <class Stored>
    __device__ void store_values(Stored* to) const {
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        const uint32_t key = Largest ? at[i] >> 32 : ~at[i] >> 32;
        if constexpr (std::is_integral_v<T>) to[i] = convert<Stored>(int32_t(key ^ 1u << 31));
        else to[i] = convert<Stored>(float_of(key));
      }
    }

    __device__ void store_places(int64_t* to) const {
#pragma unroll
      for (int i = 0; i < Count; ++i) to[i] = ~uint32_t(at[i]);
    }
  } result = {};

  __device__ void insert(uint64_t entry) {
    if (entry <= result.at[Count - 1]) return;
#pragma unroll
    for (uint64_t& own : result.at) {
      const uint64_t lower = smaller(own, entry);
      own = larger(own, entry), entry = lower;
    }
  }

  __device__ void add(T value, uint32_t place) {
    const uint32_t key = std::is_integral_v<T> ? uint32_t(int64_t(value)) ^ 1u << 31 : key_of(value);
    insert(uint64_t(Largest ? key : ~key) << 32 | ~place);
  }
};

#ifdef __CUDACC__
// Each round takes the best of the threads' first entries, and its owner's others move up.
template <int Group, class T, int Count, bool Largest>
__device__ inline void combine(Top<T, Count, Largest>& own, char* = nullptr) {
  auto left = own.result;
#pragma unroll
  for (int round = 0; round < Count; ++round) {
    uint64_t best = left.at[0];
#pragma unroll
    for (int distance = (Group < 32 ? Group : 32) / 2; distance; distance /= 2) best = larger(best, __shfl_xor_sync(~0u, best, distance));
    own.result.at[round] = best;
    const bool is_taken = best == left.at[0];
#pragma unroll
    for (int i = 0; i + round + 1 < Count; ++i) left.at[i] = is_taken ? left.at[i + 1] : left.at[i];
  }
  if constexpr (Group > 32) {
    __shared__ decltype(left) of_warps[Group / 32];
    __syncthreads();
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = own.result;
    __syncthreads();
    own.result = of_warps[threadIdx.x % (Group / 32)];
    combine<Group / 32>(own);
  }
}
#else
template <class Stored, bool Descending>
int argsort(Untyped values, Untyped indices, int64_t rows, int64_t length, void* /*workspace*/, size_t) {
  for (int64_t row = 0; row < rows; ++row) {
    const Stored* keys = static_cast<const Stored*>(values) + row * length;
    int64_t* order = static_cast<int64_t*>(indices) + row * length;
    std::iota(order, order + length, 0);
    // Unlike std::stable_sort, this never allocates.
    std::sort(order, order + length, [&](int64_t i, int64_t j) { return std::pair(sorting_key<Descending>(keys[i]), i) < std::pair(sorting_key<Descending>(keys[j]), j); });
  }
  return kSuccess;
}
#endif

}  // namespace cutlass_gen
