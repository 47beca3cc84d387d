// How the direct GEMM kernels divide their work.
#pragma once

#include "cutlass_gen_epilogue.cuh"
#include "cutlass_gen_launch.cuh"

namespace cutlass_gen {

// Tiles snake through raster groups of rows, column by column, so that neighbours in time share operands in L2.
struct TileOrder {
  int rows, columns, count;
  Divisor of_matrix, of_group, height, last_height;

  static TileOrder of(int matrices, int rows, int columns, int group) {
    return {rows, columns, matrices * rows * columns, rows * columns, group * columns, group, (rows - 1) % group + 1};
  }

  // In tiles.
  __device__ Place at(unsigned index) const {
    const unsigned batch = index / of_matrix, in_batch = index % of_matrix;
    const unsigned group_index = in_batch / of_group, in_group = in_batch % of_group, first_row = group_index * height.value;
    const Divisor whole = height, last = last_height, own_height = first_row + whole.value < rows ? whole : last;
    const int row = first_row + in_group % own_height, across = in_group / own_height, back = columns - 1 - across;
    return {int(batch), row, group_index % 2 ? back : across};
  }
};

// For TileOrder. Where rows are grouped it is a bound, since each group may end within a tile.
template <class Op>
int most_tile_rows(const typename Op::Shape& shape, int tile_rows) {
  return Op::kGrouped ? shape.m / tile_rows + min(shape.batch, shape.m) : ceil_div(shape.m, tile_rows);
}

// Where a tile lies in the output.
struct OutputTile : Place {
  int end_row;      // Of the matrix, or of the tile's share of its group.
  bool is_only_row;  // Then no other tile reads its part of b.
};

// In a header of its own, which only grouped products include.
template <class Op, int TileM, int Unit>
struct GroupOrder;

// The steps of one product that a block takes.
struct Share {
  int batch, first_step, steps;
};

// `index` counts the splits of all products, or of all tiles. The first splits take what is left over.
__device__ inline Share split_share(unsigned steps, const Divisor& splits, unsigned index) {
  const unsigned split = index % splits, each = steps / splits, left_over = steps % splits;
  return {int(index / splits), int(split * each + min(split, left_over)), int(each + (split < left_over))};
}

}  // namespace cutlass_gen
