// Which rows a grouped product reads and writes. To kernels the groups are a batch whose members share a and the output.
#pragma once

#include "cutlass_gen_types.cuh"

namespace cutlass_gen {

struct Group {
  int start, rows;

  // Offsets are forced into range, so that bad ones never reach outside a tensor.
  template <class Shape>
  __device__ static Group at(const int32_t* offsets, const Shape& shape, int group) {
    const int start = max(0, min(offsets[min(group, shape.batch)], shape.m));
    return {start, max(start, min(offsets[min(group + 1, shape.batch)], shape.m)) - start};
  }
};

// The row of a that a row of the output reads, or -1 if it has none. Negative indices count from the end.
template <class Op>
__device__ inline int gathered_row(const typename Op::Arguments& arguments, const typename Op::Shape& shape, int row, int end_row) {
  if (row >= end_row) return -1;
  const int given = arguments.a_index_data[row], found = given < 0 ? given + shape.a_rows : given;
  return unsigned(found) < unsigned(shape.a_rows) ? found : -1;
}

}  // namespace cutlass_gen
