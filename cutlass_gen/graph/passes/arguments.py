"""Lets kernels that differ only in whole numbers, such as each layer's place in a cache, be one kernel."""

import dataclasses
from collections import defaultdict

from cutlass_gen.graph.graph import Graph, nodes_of
from cutlass_gen.graph.nodes import Argument, Fused, Node, Number

_FEWEST_KERNELS = 3  # A compiler makes better code of numbers that it knows, above all of divisors.


def _is_whole(node: Node) -> bool:
    return isinstance(node, Number) and node.dtype.is_integer and isinstance(node.value, int)


def _with_arguments(kernel: Fused, places: list[int]) -> Fused:
    new: dict[Node, Node] = {}
    for place, node in enumerate(kernel.body):
        if isinstance(node, Number) and place in places:
            new[node] = Argument((), node.shape, node.dtype, node.value, f"argument{places.index(place)}")
        else:
            new[node] = node.with_inputs(new[each] for each in node.inputs)
    return dataclasses.replace(kernel, results=tuple(new[node] for node in kernel.results))


def numbers_as_arguments(graph: Graph) -> dict[Node, Node]:
    alike: dict[object, list[Fused]] = defaultdict(list)
    for kernel in (node for node in nodes_of(graph) if isinstance(node, Fused)):
        alike[kernel.structure(lambda node: (node.shape, node.dtype) if _is_whole(node) else node.key)].append(kernel)
    replacements: dict[Node, Node] = {}
    for kernels in (own for own in alike.values() if len(own) >= _FEWEST_KERNELS):
        columns = zip(*(kernel.body for kernel in kernels), strict=True)
        if places := [place for place, nodes in enumerate(columns) if len({node.key for node in nodes}) > 1]:
            replacements |= {kernel: _with_arguments(kernel, places) for kernel in kernels}
    return replacements
