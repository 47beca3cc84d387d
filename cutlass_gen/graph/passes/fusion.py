"""Gathers the stored values of each stage into kernels."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from cutlass_gen.core.sizes import Size, bounds
from cutlass_gen.core.tensor import BOOL
from cutlass_gen.graph.access import Anchor, Domain, Scope
from cutlass_gen.graph.graph import Graph, nodes_of, replaced
from cutlass_gen.graph.nodes import (
    Broadcast,
    Fused,
    IndexCopy,
    Input,
    LaunchOutput,
    Move,
    Node,
    Number,
    Stored,
    Streamed,
    Written,
    in_order,
    underlying,
)
from cutlass_gen.graph.passes.stages import MOST_RESULTS, Lifetime, Stages, stores

_GROUPS_TRIED = 4  # For each node that they share.
_LONGEST_FOLLOWING_ROW = 256  # One vector for each thread of a warp.


@dataclass(eq=False)
class _Group:
    elements: Size
    domain: Domain | None
    results: list[Node] = field(default_factory=list)
    due: int | None = None
    touched: set[Node] = field(default_factory=set)
    overwritten: set[Node] = field(default_factory=set)

    def has_room(self, other: "_Group") -> bool:
        fits = self.domain is other.domain if other.domain else self.elements == other.elements
        is_safe = self.overwritten.isdisjoint(other.touched) and other.overwritten.isdisjoint(self.touched)
        return fits and is_safe and len(self.results) < MOST_RESULTS

    def is_timely(self, store: Lifetime) -> bool:
        """A value that is made long before its use holds on to workspace meanwhile."""
        return self.due is None or store.due is None or abs(self.due - store.due) <= 1


class _Grouping:
    def __init__(self, anchors: Mapping[Node, Anchor], stored: Mapping[Node, Lifetime]) -> None:
        self._anchors, self._stored = anchors, stored

    def _is_loaded(self, node: Node, stage: int) -> bool:
        return isinstance(node, Stored) or (node in self._stored and self._stored[node].stage < stage)

    def _body(self, results: Sequence[Node]) -> list[Node]:
        stage = self._stored[results[0]].stage
        return in_order(results, lambda node: () if self._is_loaded(node, stage) else node.inputs)

    def _is_worth_sharing(self, node: Node, result: Node, alone: _Group) -> bool:
        """Writes to caches, and work on parts of a streamed product, stay apart: each can follow its own columns."""
        if isinstance(result, IndexCopy):
            is_free = isinstance(node, Move | Number) or self._is_loaded(node, self._stored[result].stage)
            return not is_free and node.size == math.prod(result.computed_shape)
        is_short = not alone.domain or bounds(alone.domain.columns)[1] <= _LONGEST_FOLLOWING_ROW
        if is_short and any(isinstance(each, Streamed) for each in alone.touched):
            return not isinstance(node, Broadcast | Number) and node.size == alone.elements
        return not isinstance(node, Number)

    def groups(self, merge: bool) -> list[_Group]:
        """A value joins a kernel that computes it anyway, or else one with which it shares some work or an input."""
        groups: list[_Group] = []
        touching: dict[tuple[int, Node], list[_Group]] = defaultdict(list)
        for node in sorted(self._stored, key=lambda node: node not in self._anchors):
            store, anchor = self._stored[node], self._anchors.get(node)
            body, domain = self._body([node]), anchor.domain if anchor else None
            alone = _Group(domain.rows * domain.columns if domain else math.prod(node.computed_shape), domain)
            alone.touched = {underlying(each) for each in body if self._is_loaded(each, store.stage)}
            alone.overwritten = {underlying(node.inputs[0])} if isinstance(node, IndexCopy) else set()
            keys = [(store.stage, each) for each in body if merge and self._is_worth_sharing(each, node, alone)]
            is_costly = anchor is not None and anchor.scope == Scope.STORE  # Too much to compute twice.
            near = (g for key in keys[::-1] for g in touching[key] if key[1] is node or is_costly or g.is_timely(store))
            if (group := next((group for group in near if group.has_room(alone)), None)) is None:
                groups.append(group := alone)
            group.touched |= alone.touched
            group.overwritten |= alone.overwritten
            group.results.insert(0, node)
            group.due = store.due if group.due is None else group.due
            for key in keys:
                touching[key] = list(dict.fromkeys((group, *touching[key])))[:_GROUPS_TRIED]
        return groups

    def kernel(self, results: Sequence[Node]) -> Fused:
        copies: dict[Node, Node] = {}
        parameters: dict[Node, Input] = {}
        for node in self._body(results):
            if self._is_loaded(node, self._stored[results[0]].stage):
                copies[node] = parameters[node] = Input((), node.shape, node.dtype, f"in{len(parameters)}")
            else:
                copies[node] = node.with_inputs(copies[each] for each in node.inputs)
        return Fused(tuple(parameters), (), BOOL, tuple(parameters.values()), tuple(copies[node] for node in results))


def copy_kernel(source: Node) -> Fused:
    flat = Input((), (source.size,), source.dtype, "in0")
    return Fused((source,), (), BOOL, (flat,), (flat,))


def fused(graph: Graph, fuse: bool) -> Graph:
    nodes, results = nodes_of(graph), set(map(Node.without_reshapes, graph._results.values()))
    stages = Stages(nodes, results, fuse)
    grouping = _Grouping(stages.anchors, stores(nodes, results, stages))
    replacements: dict[Node, Node] = {node: node.inputs[0] for node in nodes if isinstance(node, Written)}
    for group in grouping.groups(merge=fuse):
        kernel = grouping.kernel(group.results)
        for position, node in enumerate(group.results):
            replacements[node] = LaunchOutput((kernel,), node.shape, node.dtype, position)
    partitioned = replaced(graph, replacements)
    partitioned._joins_launches = fuse
    return partitioned
