"""Convolutions, which run on the GEMM kernels: each window of the input is a row of the first matrix."""

from cutlass_gen.ops.config import Family
from cutlass_gen.ops.conv.classic import ClassicConv
from cutlass_gen.ops.conv.description import Conv2d
from cutlass_gen.ops.conv.direct import SwappedConv, TiledConv
from cutlass_gen.ops.conv.examples import examples

FAMILY = Family(
    descriptions=(Conv2d,), kernels=(TiledConv, SwappedConv, ClassicConv), examples=examples, cpu_header="gemm_cpu"
)
