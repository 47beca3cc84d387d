// Running sums within a fused kernel.
#pragma once

#include "cutlass_gen_graph.cuh"

namespace cutlass_gen {

// Each chunk of a row is added, and then scanned.
template <class T, int Lanes>
struct Cumsum {
  Sum<T> before;  // Of the chunks that have been scanned.
  Vector<T, Lanes> values;

  __device__ void add(T value, int lane) { values.at[lane] = value; }

  // The threads of a group hold neighbouring chunks. A group of several warps is a block.
  template <int Group>
  __device__ Vector<T, Lanes> scan() {
    Sum<T> running = before;
#ifdef __CUDACC__
    constexpr int kWidth = Group < 32 ? Group : 32;
    T through = 0;
    for (const T& value : values.at) through += value;
#pragma unroll
    for (int distance = 1; distance < kWidth; distance *= 2) {
      const T earlier = __shfl_up_sync(~0u, through, distance, kWidth);
      if (threadIdx.x % kWidth >= distance) through += earlier;
    }
    const T earlier = __shfl_up_sync(~0u, through, 1, kWidth);
    if constexpr (Group > 32) {
      __shared__ T of_warps[Group / 32];
      __syncthreads();
      if (threadIdx.x % 32 == 31) of_warps[threadIdx.x / 32] = through;
      __syncthreads();
#pragma unroll
      for (int warp = 0; warp < Group / 32; ++warp) {
        if (warp == threadIdx.x / 32) running = before;
        before.add(of_warps[warp]);
      }
    } else {
      before.add(__shfl_sync(~0u, through, kWidth - 1, kWidth));
    }
    if (threadIdx.x % kWidth) running.add(earlier);
#endif
    for (T& value : values.at) running.add(value), value = running.result;
#ifndef __CUDACC__
    before = running;
#endif
    return values;
  }
};

}  // namespace cutlass_gen
