"""Cuts a traced graph into the parts that become models, and what is left to PyTorch."""

import operator
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import fx

from cutlass_gen.core.errors import InputError
from cutlass_gen.runtime.library import MOST_PARAMETERS
from cutlass_gen.torch.symbols import SYMBOLIC, Symbols
from cutlass_gen.torch.translation import Translation, example, is_check

IS_NUMBER = "is_number"


def _tensors(node: Any) -> list[Any]:
    """Of several results only the first, since others may be seeds on another device."""
    return [own for own in torch.utils._pytree.tree_leaves(example(node)) if isinstance(own, torch.Tensor)][:1]


def symbols_in(graph: Any) -> dict[Any, Any]:
    """The placeholder of each symbol."""
    sizes = (node for node in graph.find_nodes(op="placeholder") if isinstance(example(node), torch.SymInt))
    return {example(node).node.expr: node for node in sizes if example(node).node.expr.is_Symbol}


def _numbers(graph: Any) -> set[Any]:
    """With dynamic shapes, Python's floats arrive as tensors. A part is built for their values."""
    found: set[Any] = set()
    for node in graph.nodes:
        if isinstance(own := example(node), torch.Tensor) and own.is_cpu and not own.ndim:
            tensors = [each for each in node.all_input_nodes if _tensors(each)]
            found |= {node} if found.issuperset(tensors) and (tensors or own.dtype == torch.float64) else set()
    return found


def _problems(graph: Any, numbers: set[Any]) -> dict[Any, str]:
    """Why each node that cannot be taken is so, tried by itself at the sizes of the example."""
    symbols = Symbols({symbol: example(node).node.hint for symbol, node in symbols_in(graph).items()})
    devices = [own.device for node in graph.nodes for own in _tensors(node)]
    device = next((own for own in devices if own.type == "cuda"), torch.device("cpu"))
    translation = Translation(symbols)
    for node in graph.nodes:
        if node.op != "call_function" or node in numbers or not _tensors(node):
            continue
        try:
            tensors = [own for each in (node, *node.all_input_nodes) if each not in numbers for own in _tensors(each)]
            if other := {own.device for own in tensors} - {device}:
                raise InputError(f"it has a tensor on {other.pop()}, and the rest runs on {device}")
            if any(own.dtype == torch.float64 for own in tensors):
                raise InputError("a graph has no float64 tensors")
            for each in node.all_input_nodes:
                if isinstance(example(each), torch.Tensor):
                    translation.values[each] = translation.stand_in(example(each))
            translation.add(node)
        except InputError as error:
            translation.problems[node] = str(error)
    return translation.problems


def _is_view(node: Any) -> bool:
    if node.target is operator.getitem:
        return _is_view(node.args[0])
    return bool(getattr(node.target, "is_view", False)) or node.target == torch.ops.aten._unsafe_view.default


def _copied(graph: Any, copies: dict[Any, Any], node: Any) -> Any:
    """Into the graph, after any inputs that have no copy yet."""
    if node not in copies:
        copies[node] = graph.node_copy(node, partial(_copied, graph, copies))
    return copies[node]


class Partition:
    """Each node gets a level, which is odd in PyTorch. Nodes of one even level make one part, so there is no cycle.

    Views and sizes have no side: each takes them for itself, so a result that PyTorch expects to be a view is one.
    """

    def __init__(self, module: Any) -> None:
        self._module, self._numbers = module, _numbers(module.graph)
        self.problems = _problems(module.graph, self._numbers)
        self._levels: dict[Any, int] = {}
        self._parts: dict[int, list[Any]] = defaultdict(list)
        self._inputs: dict[int, set[Any]] = defaultdict(set)
        self._views: set[Any] = set()
        self._last_in_pytorch = -1  # Its nodes keep their order, and so do their random numbers.
        failed = {node.args[0] if node.target is operator.getitem else node for node in self.problems}
        for node in module.graph.nodes:
            if node.target is operator.getitem and node.args[0] in failed:
                failed.add(node)
            self._place(node, node.op == "call_function" and node not in failed and node not in self._numbers)

    def _place(self, node: Any, may_be_taken: bool) -> None:
        level = max((self._levels[own] for own in node.all_input_nodes), default=-1)
        if may_be_taken and (_is_view(node) or isinstance(example(node), SYMBOLIC)):
            self._views.add(node)
        elif may_be_taken and _tensors(node):
            level += level % 2
            while node.target is not operator.getitem and len(self._inputs[level]) > MOST_PARAMETERS // 2:
                level += 2
            self._parts[level].append(node)
            self._inputs[level].update(own for own in self._roots(node) if self._levels[own] != level)
        else:
            level += 1 - level % 2
            if node.op == "call_function" and _tensors(node) and node not in self._numbers:
                level = self._last_in_pytorch = max(level, self._last_in_pytorch)
        self._levels[node] = level

    def _roots(self, node: Any) -> list[Any]:
        """What it reads, through views."""
        return [root for own in node.all_input_nodes for root in (self._roots(own) if own in self._views else [own])]

    def _is_needed_outside(self, node: Any, members: set[Any]) -> bool:
        users = (user for user in node.users if not is_check(user))
        return any(self._is_needed_outside(own, members) if own in self._views else own not in members for own in users)

    def _part(self, nodes: list[Any]) -> tuple[Any, list[Any], list[Any]]:
        """As a module, with its inputs and its outputs."""
        members, graph = set(nodes), fx.Graph()
        roots = (root for node in nodes for root in self._roots(node) if root not in members)
        inputs = list(dict.fromkeys([*symbols_in(self._module.graph).values(), *roots]))
        copies = {node: graph.placeholder(f"in{place}") for place, node in enumerate(inputs)}
        for node in inputs:
            copies[node].meta |= {"val": example(node), IS_NUMBER: node in self._numbers}
        copy = partial(_copied, graph, copies)
        for node in nodes:
            copy(node)
        outputs = [node for node in nodes if self._is_needed_outside(node, members)]
        graph.output(tuple(map(copy, outputs)))
        return fx.GraphModule(torch.nn.Module(), graph), inputs, outputs

    def with_parts(self, compiled: Callable[[Any], Callable[..., Any]]) -> Any:
        """The module, in which each part is one call of what `compiled` makes of it."""
        graph, copies = fx.Graph(), dict[Any, Any]()
        copy = partial(_copied, graph, copies)
        members = {node for nodes in self._parts.values() for node in nodes}
        left = [node for node in self._levels if node not in members and node not in self._views and not is_check(node)]
        steps: Mapping[Any, int] = {node: self._levels[node] for node in left if node.op != "output"} | {
            level: level for level in self._parts
        }
        for step in sorted(steps, key=lambda own: (getattr(own, "op", None) != "placeholder", steps[own])):
            if isinstance(step, int):
                part, inputs, outputs = self._part(self._parts[step])
                results = graph.call_function(compiled(part), tuple(map(copy, inputs))) if outputs else None
                copies |= {
                    own: graph.call_function(operator.getitem, (results, place)) for place, own in enumerate(outputs)
                }
            else:
                copy(step)
        copy(self._module.graph.output_node())
        return fx.GraphModule(self._module, graph)
