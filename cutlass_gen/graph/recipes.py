"""Turns nodes into the steps of recipes, which NumPy runs."""

import base64
import json
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from cutlass_gen.core.errors import InputError
from cutlass_gen.core.sizes import Symbolic, evaluate
from cutlass_gen.core.storage import digest
from cutlass_gen.graph import nodes
from cutlass_gen.graph.graph import Graph
from cutlass_gen.graph.nodes import Node, in_order, made_from
from cutlass_gen.graph.printing import weights_in
from cutlass_gen.weights.layout import OWN_PREFIX, WeightsLayout
from cutlass_gen.weights.recipes import Recipe, RecipeStep
from cutlass_gen.weights.sources import Checkpoint


def action_of(node: Node) -> tuple[str, Any] | None:
    """With its detail, if a recipe can hold the node."""
    match node:
        case nodes.Weight():
            return "weight", node.name
        case nodes.Number() if not isinstance(node.value, Symbolic):
            return "number", repr(node.value) if node.dtype.is_float else node.value  # JSON has no infinity.
        case nodes.Constant():
            return "constant", base64.b64encode(node.data).decode()
        case nodes.Apply():
            return "apply", node.function.name
        case nodes.Cast() | nodes.Folded():
            return "cast", None
        case nodes.Arange() | nodes.Reshape() | nodes.Broadcast():
            return type(node).__name__.lower(), None
        case nodes.Transpose():
            return "transpose", node.axes
        case nodes.Slice() if not any(isinstance(start, Symbolic) for start in node.starts):
            return "slice", (node.starts, node.steps)
        case nodes.Concatenate() | nodes.Take():
            return type(node).__name__.lower(), node.axis
        case nodes.Reduce() if node.name in ("sum", "max", "min", "cumsum"):
            return node.name, node.axes
        case nodes.Matmul() if node.inputs[0].dtype.is_float:
            return "matmul", None
    return None


def step_of(node: Node, inputs: tuple[int, ...] = (), sizes: Mapping[str, int] | None = None) -> RecipeStep:
    found = action_of(node)
    assert found
    return RecipeStep(found[0], inputs, node.dtype, tuple(evaluate(own, sizes or {}) for own in node.shape), found[1])


def _recipe(stored: Node) -> Recipe:
    ordered = in_order([stored], made_from)
    positions = {node: position for position, node in enumerate(ordered)}
    return tuple(step_of(node, tuple(map(positions.__getitem__, made_from(node)))) for node in ordered)


def stored_name(node: nodes.Folded) -> str:
    """In the file. Graphs that fold the same work arrive at the same name, and so share the tensor."""
    recipe = json.dumps([step.to_json() for step in _recipe(node)])
    return f"{OWN_PREFIX}folded {digest(recipe)[:12]}) {', '.join(weights_in(node)[:3])}"


def _shared_weights(graphs: Sequence[Graph]) -> dict[str, nodes.Weight]:
    shared: dict[str, nodes.Weight] = {}
    for graph in graphs:
        for name, own in graph._weights.items():
            if (first := shared.setdefault(name, own)) is own:
                continue
            if first.source != own.source:
                raise InputError(f"{name}: {graph.name} gives it another shape or type than an earlier graph")
            contents = (digest(own.source.converted(each.array).tobytes()) for each in (first, own))
            if first.array is not own.array and len(set(contents)) > 1:
                raise InputError(f"{name}: graphs share a weight by its name, but {graph.name} gives it other values")
    return shared


def weights_of(graphs: Sequence[Graph], stored: Mapping[str, Node]) -> tuple[WeightsLayout, Checkpoint]:
    """For lowered graphs, and the tensors that their plans need."""
    weights, recipes = _shared_weights(graphs), {name: _recipe(node) for name, node in stored.items()}
    is_written = any(graph._updates_weights for graph in graphs)
    sources = tuple(weight.source for weight in weights.values())
    layout = WeightsLayout(digest(*map(str, graphs)), sources, recipes, is_written)
    return layout, {name: partial(getattr, weight, "array") for name, weight in weights.items()}
