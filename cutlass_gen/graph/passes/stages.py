"""Decides which values are stored, and when.

Every node gets a stage. Kernels of one stage never depend on one another, so they can be merged without making a cycle.
A node starts a new stage only where it needs something to be in memory first.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from cutlass_gen.core.sizes import Size
from cutlass_gen.graph.access import CHUNK, ROW, Anchor, Domain, Scope, rows_and_columns
from cutlass_gen.graph.indices import variable
from cutlass_gen.graph.nodes import Broadcast, Move, Node, Number, Reduce, Slice, Stored, Transpose

# These bound a kernel's compile time. Work is about the number of statements for one element.
_MOST_WORK = 1024
_MOST_PASSES = 8
MOST_RESULTS = 16
_DIVISION_WORK = 16
_CHEAP_WORK = 2  # Doing this much again is cheaper than storing it.


def _work_of(node: Node, inputs: Sequence[Mapping[Node, int]], is_anchored: bool) -> dict[Node, int]:
    """What one element of the node takes, by the nodes that account for it."""
    if isinstance(node, Move) and not is_anchored:
        # Its inputs are computed at other positions than their other users need, so nothing is shared with those.
        own = 1 if isinstance(node, Broadcast | Transpose | Slice) else _DIVISION_WORK
        return {node: own + sum(sum(each.values()) for each in inputs)}
    return functools.reduce(lambda total, each: {**total, **each}, inputs, {node: int(not isinstance(node, Number))})


class Stages:
    def __init__(self, nodes: Sequence[Node], results: Collection[Node], fuse: bool) -> None:
        self.stage: dict[Node, int] = {}
        self.anchors: dict[Node, Anchor] = {}
        self.in_memory = set(results)  # What more than the kernels of its own stage need.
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
            self.in_memory.update(map(Node.without_reshapes, node.inputs))
            self.stage[node], self._work[node] = stage + bool(node.inputs), {node: 1}
            return
        anchored = [each for each in node.inputs if each in self.anchors and self.stage[each] == stage]
        anchors = list({self.anchors[each] for each in anchored})
        anchor = anchors[0].after(node) if len(anchors) == 1 and anchors[0].admits(node) else None
        passes = max(map(self._passes.__getitem__, anchored), default=0) + isinstance(node, Reduce)
        loaded = {each for each in node.inputs if each in self.in_memory and self.stage[each] < stage}
        inputs_work = [{each: 1} if each in loaded else self._work[each] for each in node.inputs]
        work = _work_of(node, inputs_work, anchor is not None)
        if node in self.in_memory:  # So that a chain of many outputs is cut, and not computed again for each group.
            work[node] += _MOST_WORK // MOST_RESULTS
        is_too_much = not fuse or sum(work.values()) > _MOST_WORK
        if is_too_much:
            self.in_memory.update(each for each in node.inputs if not isinstance(each, Number))
            work = dict.fromkeys((node, *node.inputs), 1)
        if is_too_much or passes > _MOST_PASSES or (anchors and not anchor):
            stage, anchor, passes = stage + 1, None, 1
        if isinstance(node, Reduce) and not anchor:
            anchor = self._domain_of(*rows_and_columns(node)).first_anchor(node)
        if anchor and anchor.scope == Scope.STORE:
            self.in_memory.add(node)
            work = {node: 1}
        self.stage[node], self._work[node], self._passes[node] = stage, work, passes
        if anchor:
            self.anchors[node] = anchor
        elif sum(work.values()) <= _CHEAP_WORK:
            self.cheap.add(node)


@dataclass(frozen=True)
class Lifetime:
    stage: int
    due: int | None  # The stage that first reads it from memory. None for a result, which takes no workspace.


def stores(nodes: Sequence[Node], results: Collection[Node], stages: Stages) -> dict[Node, Lifetime]:
    """Users come before their inputs. All other nodes are computed wherever they are needed."""
    needed_in: dict[Node, set[int]] = defaultdict(set)
    found: dict[Node, Lifetime] = {}
    spread: set[Node] = set()  # Those whose elements a later node needs many times.
    for node in reversed(nodes):
        own, needed = stages.stage[node], needed_in.pop(node, set())
        is_free = isinstance(node, Move) or node in stages.cheap
        is_tied = node in stages.in_memory or (node in stages.anchors and not is_free and bool(needed - {own}))
        if isinstance(node, Stored):
            needed = {own}
        elif is_tied or (len(needed) > 1 and not is_free):
            stage = own if is_tied else max(own, min(needed) - (node in spread))
            found[node] = Lifetime(stage, None if node in results else min(needed - {stage}, default=stage))
            needed = {stage}
        for each in node.inputs:
            needed_in[each] |= needed
            if isinstance(node, Broadcast) or (node in spread and node not in found):
                spread.add(each)
    return found
