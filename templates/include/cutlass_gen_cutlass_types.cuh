// CUTLASS's names for CUDA's element types.
#pragma once

#include "cutlass_gen_types.cuh"

#include <cuda_fp8.h>
#include <cutlass/cutlass.h>
#include <cutlass/layout/matrix.h>
#include <cutlass/numeric_types.h>

namespace cutlass_gen {

template <class T>
using CutlassType = std::conditional_t<std::is_same_v<T, __half>, cutlass::half_t,
                    std::conditional_t<std::is_same_v<T, __nv_bfloat16>, cutlass::bfloat16_t,
                    std::conditional_t<std::is_same_v<T, __nv_fp8_e4m3>, cutlass::float_e4m3_t, T>>>;

template <class T>
__host__ __device__ CutlassType<T>* for_cutlass(const T* data) {
  return reinterpret_cast<CutlassType<T>*>(const_cast<T*>(data));
}

template <bool Transposed>
using Layout = std::conditional_t<Transposed, cutlass::layout::ColumnMajor, cutlass::layout::RowMajor>;

}  // namespace cutlass_gen
