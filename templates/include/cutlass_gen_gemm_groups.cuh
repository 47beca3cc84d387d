// Finds the tiles of a grouped product from the offsets on the device. Each warp does so for itself, a group to a lane.
#pragma once

#include "cutlass_gen_gemm_tiles.cuh"
#include "cutlass_gen_groups.cuh"

namespace cutlass_gen {

#ifdef __CUDACC__
// A group's rows are shared evenly among the fewest tiles, in multiples of `Unit`.
template <class Op, int TileM, int Unit>
struct GroupOrder {
  const int32_t* offsets;
  const typename Op::Shape& shape;
  const TileOrder& most;
  int count;
  // The 32 groups that at() has reached, and the rows of tiles before them.
  int first_group = 0, first_row = 0;

  __device__ static int tile_rows(const Group& group) { return (unsigned(group.rows) + TileM - 1) / TileM; }

  // Only bad offsets make more tiles than `most`. These loads also bring the offsets into L1 for at().
  __device__ GroupOrder(const typename Op::Arguments& arguments, const typename Op::Shape& shape, const TileOrder& most) : offsets(arguments.offsets_data), shape(shape), most(most) {
    int rows = 0;
#pragma unroll 4
    for (int first = 0; first < shape.batch; first += 32) rows = min(most.rows, rows + tile_rows(Group::at(offsets, shape, first + threadIdx.x % 32)));
    count = min(most.rows, __reduce_add_sync(~0u, rows)) * most.columns;
  }

  // Its column counts tiles. Indices must be below `count`, and never go down.
  __device__ OutputTile at(unsigned index) {
    const int lane = threadIdx.x % 32, wanted = index / most.columns;
    Group own;
    for (;; first_group += 32) {
      own = Group::at(offsets, shape, first_group + lane);
      const int all = __reduce_add_sync(~0u, tile_rows(own));
      if (wanted - first_row < all) break;
      first_row += all;
    }
    int end = tile_rows(own);
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const int earlier = __shfl_up_sync(~0u, end, distance);
      end += lane >= distance ? earlier : 0;
    }
    const int owner = __popc(__ballot_sync(~0u, end <= wanted - first_row));
    const Group group{__shfl_sync(~0u, own.start, owner), __shfl_sync(~0u, own.rows, owner)};
    const unsigned rows = tile_rows(group), in_group = index - (first_row + __shfl_sync(~0u, end, owner) - rows) * most.columns;

    // Column by column within raster groups, so that the tiles that read the same weights are neighbours.
    const unsigned top = in_group / most.of_group * most.height.value, height = min(most.height.value, rows - top), in_raster = in_group % most.of_group;
    const int each = round_up((group.rows + rows - 1) / rows, Unit), row = group.start + (top + in_raster % height) * each;
    return {{first_group + owner, row, int(in_raster / height)}, min(row + each, group.start + group.rows), rows == 1};
  }
};

#endif

}  // namespace cutlass_gen
