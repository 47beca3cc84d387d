// Describes tensors to TMA.
#pragma once

#include "cutlass_gen_launch.cuh"

namespace cutlass_gen {

struct Axis {
  int extent;
  int64_t stride;
  int box;
};

// Describes a tensor to TMA, which moves one box at a time. The first axis is the contiguous one, and
// its box sets the swizzle. An axis with a stride of 0 has the one coordinate 0.
template <class T, int Rank>
bool describe_tensor(CUtensorMap* map, const T* data, const Axis (&axes)[Rank]) {
  static const auto encode = driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  cuuint64_t extents[Rank], strides[Rank];
  cuuint32_t box[Rank], dense[Rank];
  for (int i = 0; i < Rank; ++i) {
    extents[i] = axes[i].stride ? axes[i].extent : 1;
    strides[i] = axes[i].stride ? axes[i].stride * sizeof(T) : i > 1 ? strides[i - 1] : 16;
    box[i] = axes[i].box;
    dense[i] = 1;
  }
  const int line_bytes = box[0] * sizeof(T);
  const auto swizzle = line_bytes == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : line_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_32B;
  const auto type = sizeof(T) == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : sizeof(T) == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT32;
  return encode && encode(map, type, Rank, const_cast<T*>(data), extents, strides + 1, box, dense, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                          CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

}  // namespace cutlass_gen
