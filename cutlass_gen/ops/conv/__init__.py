"""Convolutions. Most run on the GEMM kernels: each window of the input is a row of the first matrix."""

from cutlass_gen.ops.config import Family
from cutlass_gen.ops.conv.classic import ClassicConv
from cutlass_gen.ops.conv.depthwise import DepthwiseConv
from cutlass_gen.ops.conv.description import Conv2d
from cutlass_gen.ops.conv.direct import SwappedConv, TiledConv
from cutlass_gen.ops.conv.examples import examples
from cutlass_gen.ops.conv.halo import HaloConv
from cutlass_gen.ops.conv.mma import MmaConv
from cutlass_gen.ops.conv.repacked import RepackedConv

FAMILY = Family(
    descriptions=(Conv2d,),
    kernels=(TiledConv, SwappedConv, RepackedConv, MmaConv, HaloConv, DepthwiseConv, ClassicConv),
    examples=examples,
    cpu_header="gemm_cpu",
)
