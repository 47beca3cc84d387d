"""Runs the passes for some architectures, and lists what is left to tune."""

import dataclasses
import functools
import operator
from collections import Counter
from collections.abc import Sequence

from cutlass_gen.core.errors import InputError
from cutlass_gen.core.names import module_name_from
from cutlass_gen.core.target import Arch, Feature
from cutlass_gen.graph import passes
from cutlass_gen.graph.graph import Graph, nodes_of, rewritten
from cutlass_gen.graph.kernels.streaming import can_stream
from cutlass_gen.graph.nodes import Folded, Node, Offloaded, Streamed, Weight
from cutlass_gen.ops.gemm.description import Gemm
from cutlass_gen.ops.operation import Operation


def common_arch(archs: Sequence[Arch]) -> Arch:
    """What all of them have. A graph's generated kernels are the same on every GPU."""
    first = min(archs, key=lambda own: own.capability).on_any_later_gpu
    features = functools.reduce(operator.and_, (own.features for own in archs))
    least = min(own.on_any_later_gpu.shared_memory for own in archs)
    return dataclasses.replace(first, features=features, shared_memory=least)


def _is_constant(node: Node) -> bool:
    root = node.without_reshapes()
    return isinstance(root, Folded) or (isinstance(root, Weight) and not root.writable)


def _streamed(node: Node, arch: Arch) -> Node:
    if type(node) is not Offloaded or not can_stream(node.op, arch):
        return node
    assert isinstance(node.op, Gemm)
    inputs = {tensor.name: own for tensor, own in zip(node.op.inputs, node.inputs, strict=True)}
    if not all(_is_constant(inputs[name]) for name in ("b", *(tensor.name for tensor in node.op.side_inputs))):
        return node
    return Streamed(node.inputs, node.shape, node.dtype, **node.details)


def lowered(
    graph: Graph, fuse: bool, archs: Sequence[Arch] = (), backend: str | None = None, is_plain: bool = False
) -> Graph:
    """`archs` are all that its source is compiled for."""
    if not graph._results:
        raise InputError(f"what: the graph {graph.name} has no output")
    # `collective` has no gated kernels, and nothing else is fast where tensor cores take tcgen05.
    gated = backend != "collective" and (backend is not None or not any(arch.has(Feature.TCGEN05) for arch in archs))
    graph = passes.offloaded(passes.simplify(graph), fuse, gated, is_plain)
    if fuse and archs and graph._weights and backend in (None, "direct"):
        arch = common_arch(archs)
        graph = rewritten(graph, lambda node: _streamed(node, arch))
    return passes.partition(graph, fuse)


def operations(*graphs: Graph) -> dict[Operation, Operation]:
    """Each distinct operation of lowered graphs, and the same with a name of its own."""
    named: dict[Operation, Operation] = {}
    counts = Counter[str]()
    for graph in graphs:
        for node in nodes_of(graph):
            if type(node) is Offloaded and node.size != 0 and node.op not in named:
                counts[stem := f"{graph.name[:50]}_{node.op.kind}"] += 1
                named[node.op] = dataclasses.replace(node.op, name=module_name_from(f"{stem}{counts[stem]}"))
    return named
