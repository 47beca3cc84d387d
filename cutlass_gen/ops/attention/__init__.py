"""Fused attention, forward only."""

from cutlass_gen.ops.attention.classic import Classic
from cutlass_gen.ops.attention.description import Attention
from cutlass_gen.ops.attention.examples import examples
from cutlass_gen.ops.attention.tiled import Tiled
from cutlass_gen.ops.family import Family

FAMILY = Family(descriptions=(Attention,), forms=(Tiled, Classic), examples=examples)
