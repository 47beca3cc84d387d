"""Finds attention where it is spelled out, and fits its description to the memory of its inputs."""

import contextlib
import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from cutlass_gen.core.errors import InputError
from cutlass_gen.core.tensor import FLOAT32, DType
from cutlass_gen.graph import arithmetic, products, shapes
from cutlass_gen.graph.access import Strided, strided
from cutlass_gen.graph.graph import Graph, Users, users_in
from cutlass_gen.graph.nodes import Attend, Broadcast, Cast, Matmul, Node, Softmax
from cutlass_gen.graph.passes.layouts import Ranges, copied, explicit_stride
from cutlass_gen.graph.passes.rules import number_in, operands, scaled
from cutlass_gen.ops.attention.description import Attention

_MOST_STEPS = 8  # Between the first product and the softmax.
_LARGEST_GROUP = 256

_Scores = tuple[Matmul, float, Node | None]  # The product, its scale, and the bias that is added after that.


def _smallest(node: Node) -> Node:
    """What it was before it was broadcast or widened."""
    while isinstance(node, Broadcast) or (
        isinstance(node, Cast) and node.dtype == FLOAT32 and node.inputs[0].dtype.is_float
    ):
        (node,) = node.inputs
    return node


def _scores(node: Node, users: Users, dtype: DType, steps: int = _MOST_STEPS) -> _Scores | None:
    if len(users[node]) > 1 or not steps:
        return None
    if isinstance(node, Matmul):
        return node, 1.0, None
    if isinstance(node, Cast) and node.dtype == FLOAT32:
        return _scores(node.inputs[0], users, dtype, steps - 1)
    if (times := scaled(node)) and (found := _scores(times[0], users, dtype, steps - 1)):
        return found[0], found[1] * times[1], found[2] and arithmetic.apply("multiply", found[2], times[1])
    added = [(scores, _smallest(bias)) for scores, bias in operands(node, "add") if scores is not bias]
    for condition, *choices in operands(node, "where"):
        for hidden, (scores, other) in enumerate((choices, choices[::-1])):
            if number_in(other) == -math.inf:
                mask = [arithmetic.filled(number, (), dtype) for number in (0, -math.inf)]
                added.append((scores, arithmetic.where(_smallest(condition), *(mask[::-1] if hidden else mask))))
    for scores, bias in added:
        if found := _scores(scores, users, dtype, steps - 1):
            return found[0], found[1], arithmetic.apply("add", found[2], bias) if found[2] else bias
    return None


def _by_token(node: Node) -> Node:
    """From [..., heads, tokens, width] to [batch, tokens, heads, width]."""
    *leading, heads, tokens, width = (1, *node.shape)
    return shapes.swap_axes(shapes.reshape(node, (math.prod(leading), heads, tokens, width)), 1, 2)


def _without_repeated_heads(*sides: Node) -> list[Node]:
    """Grouped-query attention is spelled with each head of k and v broadcast to its group."""
    heads = sides[0].shape[2]
    for group in range(min(heads, _LARGEST_GROUP), 1, -1) if isinstance(heads, int) else ():
        if heads % group == 0:
            grouped = [shapes.reshape(side, (*side.shape[:2], heads // group, group, side.shape[3])) for side in sides]
            if all(strided(side, side.shape).strides[3] == 0 for side in grouped):
                return [shapes.squeeze(shapes.first_along(side, [3]), [3]) for side in grouped]
    return list(sides)


def _matched(node: Matmul, users: Users) -> Node | None:
    weights, v = node.inputs
    if isinstance(weights, Cast) and len(users[weights]) == 1:
        (weights,) = weights.inputs
    if not (isinstance(weights, Softmax) and len(users[weights]) == 1 and weights.axis == len(weights.shape) - 1):
        return None
    if v is node.inputs[0] or not (scores := _scores(weights.inputs[0], users, node.dtype)):
        return None
    product, scale, bias = scores
    sides = []
    for side in product.inputs:  # Scaling q or k instead would cost a copy.
        plain, factor = scaled(side) or (side, 1.0)
        sides.append(plain)
        scale *= factor
    q, k = sides[0], shapes.swap_axes(sides[1], -1, -2)
    if len(node.shape) == 3 and not isinstance(node.shape[0], int):  # Only the batch can be a range.
        q, k, v = (shapes.subscript(each, (slice(None), None)) for each in (q, k, v))
    q, k, v = map(_by_token, (q, k, v))
    k, v = _without_repeated_heads(k, v)
    others = {}
    if bias:
        by_head = (q.shape[0], q.shape[2], q.shape[1], k.shape[1])
        others["bias"] = shapes.reshape(shapes.broadcast(bias, product.shape), by_head)
    try:
        attend = products.attend(q, k, v, others, None, scale=scale)
        describe(attend)
    except InputError:  # Such as heads that are too wide, or a bias of another type.
        return None
    return shapes.reshape(shapes.swap_axes(attend, 1, 2), node.shape)


def spelled_out(graph: Graph) -> dict[Node, Node]:
    """A replacement for the second product of each softmax(q k^T * scale + bias) v."""
    users = users_in(graph)
    return {node: found for node in users if isinstance(node, Matmul) and (found := _matched(node, users))}


def describe(node: Attend) -> tuple[Attention, Ranges, dict[str, Node]]:
    """For packed tensors in bshd. Also gives the node of each input."""
    tensors = dict(zip(("q", "k", "v", *node.others), node.inputs, strict=True))
    (batch, seq_q, heads, head_dim), (_, seq_kv, kv_heads, head_dim_v) = tensors["q"].shape, tensors["v"].shape
    if node.longest:
        batch, (seq_q, seq_kv) = tensors["offsets_q"].shape[0] - 1, node.longest
    fields: dict[str, Any] = {"heads": heads, "head_dim": head_dim, "kv_heads": kv_heads, "head_dim_v": head_dim_v}
    if bias := tensors.get("bias"):
        ignored = [axis for axis, stride in enumerate(strided(bias, bias.shape).strides) if stride == 0]
        ignored = ignored[:3] if len(ignored) == 4 else ignored  # A description's bias has at least one axis.
        fields["bias"] = "".join(letter for axis, letter in enumerate("bhqk") if axis not in ignored)
        tensors["bias"] = shapes.first_along(bias, ignored)
    fields |= {"scale": node.scale, "causal": node.causal, "window": node.window, "dtype": node.dtype.name}
    ranges = Ranges(Attention, batch=batch, seq_q=seq_q, seq_kv=seq_kv)
    op = Attention(**ranges.fields, **fields, varlen=node.longest is not None, kv_lengths="lengths_kv" in tensors)
    return op, ranges, tensors


def _in_place(op: Attention, ranges: Ranges, tensors: Mapping[str, Node]) -> tuple[Attention, dict[str, Strided]]:
    """The views that the layout can address, and the description with their token strides."""
    views = {}
    for index, (name, node) in enumerate(tensors.items()):
        view = strided(node, node.shape)
        with contextlib.suppress(InputError):
            trial = op
            if name in op.main_inputs:
                # With one token each, the next token is that of the next sequence.
                stride: dict[str, Any] = {f"ld{name}": explicit_stride(view, int(view.shape[1] != 1))}
                trial, view = dataclasses.replace(op, **stride), view.swapped(1, 2) if op.layout == "bhsd" else view
            if ranges.fits(trial.tensors[index], view):
                op, views[name] = trial, view
    return op, views


def offloaded(node: Node) -> Node:
    if not isinstance(node, Attend):
        return node
    plain, ranges, tensors = describe(node)
    layouts = ("bshd",) if plain.varlen else ("bshd", "bhsd")
    fitted = (_in_place(dataclasses.replace(plain, layout=layout), ranges, tensors) for layout in layouts)
    op, views = max(fitted, key=lambda found: len(found[1]))

    def in_layout(tensor: Node) -> Node:
        return shapes.swap_axes(tensor, 1, 2) if op.layout == "bhsd" else tensor

    for name in tensors.keys() - views.keys():
        tensor = in_layout(tensors[name]) if name in op.main_inputs else tensors[name]
        views[name] = copied(tensor, tensor.shape)
    totals = {"total_q": tensors["q"].shape[1], "total_kv": tensors["k"].shape[1]}
    return in_layout(ranges.node(op, views, in_layout(node).shape, **totals))
