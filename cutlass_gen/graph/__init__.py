"""Graphs: a whole computation behind one C function. Only the names in `__all__` are public."""

from cutlass_gen.graph import functions
from cutlass_gen.graph.attention_function import attention
from cutlass_gen.graph.functions import *  # noqa: F403
from cutlass_gen.graph.graph import Graph
from cutlass_gen.graph.passes import offload, partition, simplify
from cutlass_gen.graph.value import Value

__all__ = ["Graph", "Value", "attention", "offload", "partition", "simplify"]
__all__ += functions.__all__
