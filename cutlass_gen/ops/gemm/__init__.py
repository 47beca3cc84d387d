"""Matrix products with a fused epilogue."""

from cutlass_gen.ops.config import Family
from cutlass_gen.ops.gemm.classic import ClassicGemm
from cutlass_gen.ops.gemm.collective import CollectiveGemm
from cutlass_gen.ops.gemm.description import Gemm, GemmBatched
from cutlass_gen.ops.gemm.examples import examples
from cutlass_gen.ops.gemm.grouped import GroupedGemm
from cutlass_gen.ops.gemm.grouped_description import GemmGrouped
from cutlass_gen.ops.gemm.mma import MmaGemm
from cutlass_gen.ops.gemm.split import SplitGemm
from cutlass_gen.ops.gemm.swapped import SwappedGemm
from cutlass_gen.ops.gemm.tiled import TiledGemm

FAMILY = Family(
    descriptions=(Gemm, GemmBatched, GemmGrouped),
    kernels=(TiledGemm, SwappedGemm, SplitGemm, GroupedGemm, MmaGemm, CollectiveGemm, ClassicGemm),
    examples=examples,
    cpu_header="gemm_cpu",
)
