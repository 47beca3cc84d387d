"""Decides which values are stored, and which kernel computes each.

Every node gets a stage. Kernels of one stage never depend on one another, so they can be merged without making a cycle.
A node starts a new stage only where it needs something to be in memory first.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from cutlass_gen.graph.access import (
    CHUNK,
    ROW,
    Anchor,
    Domain,
    first_anchor,
    keeps_anchor,
    next_anchor,
    rows_and_columns,
)
from cutlass_gen.graph.graph import Graph, nodes_of, replaced
from cutlass_gen.graph.indices import variable
from cutlass_gen.graph.nodes import (
    Broadcast,
    Fused,
    Input,
    Move,
    Node,
    Number,
    Reduce,
    Result,
    Slice,
    Stored,
    Transpose,
    in_order,
    without_reshapes,
)
from cutlass_gen.sizes import Size
from cutlass_gen.tensor import BOOL

# These bound a kernel's compile time. Work is about the number of statements for one element.
_MOST_WORK = 1024
_MOST_PASSES = 8
_MOST_RESULTS = 16
_DIVISION_WORK = 16
_CHEAP_WORK = 2  # Doing this much again is cheaper than storing it.


def _work_of(node: Node, inputs: Sequence[Mapping[Node, int]], is_anchored: bool) -> dict[Node, int]:
    """What one element of the node takes, by the nodes that account for it."""
    if isinstance(node, Move) and not is_anchored:
        # Its inputs are computed at other positions than their other users need, so nothing is shared with those.
        own = 1 if isinstance(node, Broadcast | Transpose | Slice) else _DIVISION_WORK
        return {node: own + sum(sum(each.values()) for each in inputs)}
    return functools.reduce(lambda total, each: {**total, **each}, inputs, {node: int(not isinstance(node, Number))})


class _Stages:
    def __init__(self, nodes: Sequence[Node], results: Iterable[Node], fuse: bool) -> None:
        self.stage: dict[Node, int] = {}
        self.anchors: dict[Node, Anchor] = {}
        self.in_memory = set(
            map(without_reshapes, results)
        )  # What something other than a fused kernel of its own stage needs.
        self.cheap: set[Node] = set()
        self._passes: dict[Node, int] = {}
        self._work: dict[Node, dict[Node, int]] = {}
        self._domain_of = functools.cache(self._new_domain)
        uses = Counter(each for node in nodes for each in node.inputs)
        for node in nodes:
            self._place(node, fuse)
            for each in node.inputs:
                uses[each] -= 1
                if not uses[each]:
                    del self._work[each]

    @staticmethod
    def _new_domain(rows: Size, columns: Size) -> Domain:
        return Domain(rows, columns, variable("row", ROW, rows), variable("column", CHUNK, columns))

    def _place(self, node: Node, fuse: bool) -> None:
        stage = max((self.stage[each] for each in node.inputs), default=0)
        if isinstance(node, Stored):
            self.in_memory.update(map(without_reshapes, node.inputs))
            self.stage[node], self._work[node] = stage + bool(node.inputs), {node: 1}
            return
        anchored = [each for each in node.inputs if each in self.anchors and self.stage[each] == stage]
        anchors = list({self.anchors[each] for each in anchored})
        anchor = next_anchor(node, anchors[0]) if len(anchors) == 1 and keeps_anchor(node, anchors[0]) else None
        passes = max(map(self._passes.__getitem__, anchored), default=0) + isinstance(node, Reduce)
        loaded = {each for each in node.inputs if each in self.in_memory and self.stage[each] < stage}
        inputs_work = [{each: 1} if each in loaded else self._work[each] for each in node.inputs]
        work = _work_of(node, inputs_work, anchor is not None)
        if node in self.in_memory:  # So that a chain of many outputs is cut, and not computed again for each group.
            work[node] += _MOST_WORK // _MOST_RESULTS
        is_too_much = not fuse or sum(work.values()) > _MOST_WORK
        if is_too_much:
            self.in_memory.update(each for each in node.inputs if not isinstance(each, Number))
            work = dict.fromkeys((node, *node.inputs), 1)
        if is_too_much or passes > _MOST_PASSES or (anchors and not anchor):
            stage, anchor, passes = stage + 1, None, 1
        if isinstance(node, Reduce) and not anchor:
            anchor = first_anchor(node, self._domain_of(*rows_and_columns(node)))
        self.stage[node], self._work[node], self._passes[node] = stage, work, passes
        if anchor:
            self.anchors[node] = anchor
        elif sum(work.values()) <= _CHEAP_WORK:
            self.cheap.add(node)


def _stores(nodes: Sequence[Node], stages: _Stages) -> dict[Node, int]:
    """The stage in which each stored node is computed. The rest are computed wherever they are needed."""
    needed_in: dict[Node, set[int]] = defaultdict(set)
    stores: dict[Node, int] = {}
    for node in reversed(nodes):
        if isinstance(node, Stored):
            continue
        own, needed = stages.stage[node], needed_in.pop(node, set())
        is_free = isinstance(node, Move) or node in stages.cheap
        if node in stages.in_memory or (node in stages.anchors and not is_free and needed - {own}):
            stores[node] = own
        elif len(needed) > 1 and not is_free:
            stores[node] = min(needed)
        for each in node.inputs:
            needed_in[each] |= {stores[node]} if node in stores else needed
    return {node: stores[node] for node in nodes if node in stores}


@dataclass(eq=False)
class _Group:
    elements: Size
    domain: Domain | None
    results: list[Node] = field(default_factory=list)

    def takes(self, node: Node, anchor: Anchor | None) -> bool:
        fits = self.domain is anchor.domain if anchor else self.elements == node.size
        return fits and len(self.results) < _MOST_RESULTS


class _Grouping:
    def __init__(self, stages: _Stages, stores: Mapping[Node, int]) -> None:
        self._stages, self._stores = stages, stores

    def _is_loaded(self, node: Node, stage: int) -> bool:
        return isinstance(node, Stored) or self._stores.get(node, stage) < stage

    def _body(self, results: Sequence[Node]) -> list[Node]:
        stage = self._stores[results[0]]
        return in_order(results, lambda node: () if self._is_loaded(node, stage) else node.inputs)

    def groups(self, merge: bool) -> list[_Group]:
        """Results share a kernel if they share some work or an input, and loop over the same elements."""
        groups: list[_Group] = []
        touching: dict[tuple[int, Node], list[_Group]] = defaultdict(list)
        for node in sorted(self._stores, key=lambda node: node not in self._stages.anchors):
            anchor = self._stages.anchors.get(node)
            keys = [(self._stores[node], each) for each in self._body([node]) if merge and not isinstance(each, Number)]
            near = (group for key in reversed(keys) for group in reversed(touching[key]))
            if (group := next((group for group in near if group.takes(node, anchor)), None)) is None:
                domain = anchor.domain if anchor else None
                groups.append(group := _Group(domain.rows * domain.columns if domain else node.size, domain))
            group.results.append(node)
            for key in keys:
                touching[key] = [*(other for other in touching[key][-3:] if other is not group), group]
        return groups

    def kernel(self, results: Sequence[Node]) -> Fused:
        copies: dict[Node, Node] = {}
        parameters: dict[Node, Input] = {}
        for node in self._body(results):
            if self._is_loaded(node, self._stores[results[0]]):
                copies[node] = parameters[node] = Input((), node.shape, node.dtype, f"in{len(parameters)}")
            else:
                copies[node] = node.with_inputs(copies[each] for each in node.inputs)
        return Fused(tuple(parameters), (), BOOL, tuple(parameters.values()), tuple(copies[node] for node in results))


def copy_kernel(source: Node) -> Fused:
    flat = Input((), (source.size,), source.dtype, "in0")
    return Fused((source,), (), BOOL, (flat,), (flat,))


def fused(graph: Graph, fuse: bool) -> Graph:
    nodes = nodes_of(graph)
    stages = _Stages(nodes, graph._results.values(), fuse)
    grouping, replacements = _Grouping(stages, _stores(nodes, stages)), dict[Node, Node]()
    for group in grouping.groups(merge=fuse):
        kernel = grouping.kernel(group.results)
        replacements |= {node: Result((kernel,), node.shape, node.dtype, i) for i, node in enumerate(group.results)}
    return replaced(graph, replacements)
