"""Joins the weights of `G.gemm`s that meet one input, with their scales, zero points and biases."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from cutlass_gen.graph import shapes
from cutlass_gen.graph.graph import Graph, nodes_of, users_in
from cutlass_gen.graph.nodes import DescribedProduct, Node
from cutlass_gen.graph.passes.folding import is_static, static_nodes
from cutlass_gen.graph.passes.merging import ALIGNED_COLUMNS, Epilogues, to_join
from cutlass_gen.ops.gemm.description import SCALE_BLOCK


def _column_axes(node: DescribedProduct) -> list[int | None]:
    """For each input: the axis that follows the output's columns, if any."""
    axes = {"b": -2, "b_scale": -2 if "a_scale" in node.others else -1, "b_zero": -1, "bias": -1}
    named = zip(("a", "b", *node.others), node.inputs, strict=True)
    return [len(own.shape) + axes[name] if name in axes else None for name, own in named]


def _likeness(node: DescribedProduct, static: set[Node]) -> object:
    """Equal for products that can be joined, and None if it cannot be."""
    parts: list[object] = []
    for own, axis in zip(node.inputs, _column_axes(node), strict=True):
        if axis is None:
            parts.append((own.without_reshapes(), own.shape))
        elif is_static(own, static):
            parts.append((own.dtype, own.shape[:axis], own.shape[axis + 1 :]))
        else:
            return None
    is_aligned = node.shape[1] % (SCALE_BLOCK if "a_scale" in node.others else ALIGNED_COLUMNS) == 0
    return (node.others, node.math, *parts) if is_aligned else None


def _side_by_side(products: Sequence[DescribedProduct]) -> Iterator[tuple[Node, Node]]:
    first, widths = products[0], [own.shape[1] for own in products]
    alike = zip(zip(*(own.inputs for own in products), strict=True), _column_axes(first), strict=True)
    inputs = tuple(parts[0] if axis is None else shapes.concatenate(parts, axis) for parts, axis in alike)
    wide = dataclasses.replace(first, inputs=inputs, shape=(first.shape[0], sum(widths)))
    return zip(products, shapes.split(wide, list(itertools.accumulate(widths[:-1])), 1), strict=True)


def merged_products(graph: Graph, gated: bool) -> Mapping[Node, Node]:
    described = [node for node in nodes_of(graph) if isinstance(node, DescribedProduct)]
    if len(described) < 2:
        return {}
    static, epilogues, replacements = static_nodes(graph), Epilogues(users_in(graph)), dict[Node, Node]()
    alike: dict[object, list[DescribedProduct]] = defaultdict(list)
    for node in described:
        if likeness := _likeness(node, static):
            alike[likeness].append(node)

    def are_gated(gate: DescribedProduct, up: DescribedProduct) -> object:
        has_packed_halves = not {"offsets", "bias"} <= {*gate.others}  # Half of a bias for each group is not packed.
        return gated and gate.shape == up.shape and has_packed_halves and epilogues.end(gate, up)

    for products in alike.values():
        pairs, bare = to_join(products, are_gated, lambda own: epilogues.is_bare(own, own))
        replacements.update(itertools.chain(*map(_side_by_side, filter(None, (*pairs, bare)))))
    return replacements
