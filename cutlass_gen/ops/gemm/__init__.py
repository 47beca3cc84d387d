"""Matrix products with a fused epilogue."""

from cutlass_gen.ops.family import Family
from cutlass_gen.ops.gemm.classic import Classic
from cutlass_gen.ops.gemm.collective import Collective
from cutlass_gen.ops.gemm.description import Gemm, GemmBatched
from cutlass_gen.ops.gemm.examples import examples
from cutlass_gen.ops.gemm.swapped import Swapped
from cutlass_gen.ops.gemm.tiled import Tiled

FAMILY = Family(descriptions=(Gemm, GemmBatched), forms=(Tiled, Swapped, Collective, Classic), examples=examples)
