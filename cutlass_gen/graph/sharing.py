"""Lets the graphs of one module read the weights that others among them write."""

import dataclasses
from collections.abc import Sequence

from cutlass_gen.core.errors import InputError
from cutlass_gen.graph.graph import Graph, replaced
from cutlass_gen.graph.nodes import Node


def _with_writable(graph: Graph, names: set[str]) -> Graph:
    if copied := sorted(names & graph._copied_buffers):
        raise InputError(
            f"{copied[0]}: another graph writes it, but {graph.name} holds a copy, since it is not in the state_dict; "
            "register it as a persistent buffer"
        )
    changed = {
        name: dataclasses.replace(own, writable=True)
        for name, own in graph._weights.items()
        if name in names and not own.writable
    }
    if not changed:
        return graph
    replacements: dict[Node, Node] = {graph._weights[name]: own for name, own in changed.items()}
    other = replaced(graph, replacements)
    other._weights |= changed
    return other


def with_shared_writes(graphs: Sequence[Graph]) -> list[Graph]:
    """A weight that is writable in one is so in all, so that none folds it."""
    weights = (own for graph in graphs for own in graph._weights.values())
    names = {name for own in weights if own.writable for name in own.source.names}
    return [_with_writable(graph, names) for graph in graphs]
