"""Fused attention, forward only."""

from cutlass_gen.ops.attention.classic import ClassicAttention
from cutlass_gen.ops.attention.clustered import ClusteredAttention
from cutlass_gen.ops.attention.description import Attention
from cutlass_gen.ops.attention.examples import examples
from cutlass_gen.ops.attention.mma import MmaAttention
from cutlass_gen.ops.attention.tiled import TiledAttention
from cutlass_gen.ops.config import Family

FAMILY = Family(
    descriptions=(Attention,),
    kernels=(TiledAttention, MmaAttention, ClusteredAttention, ClassicAttention),
    examples=examples,
    cpu_header="attention_cpu",
)
