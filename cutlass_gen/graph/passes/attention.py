"""Finds attention where it is spelled out, and fits its description to the memory of its inputs."""

import contextlib
import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from cutlass_gen.core.errors import InputError
from cutlass_gen.core.signature import MAX_CALL_SIZE
from cutlass_gen.core.sizes import Symbolic
from cutlass_gen.core.tensor import FLOAT8, FLOAT32, DType
from cutlass_gen.graph import arithmetic, products, shapes
from cutlass_gen.graph.access import Strided, strided
from cutlass_gen.graph.graph import Graph, Users, users_in
from cutlass_gen.graph.nodes import Attend, Broadcast, Cast, LaunchOutput, Matmul, Node, Softmax, View
from cutlass_gen.graph.passes.layouts import Ranges, copied, explicit_stride, standing_in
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
        attend = products.attend(q, k, v, others, {}, None, scale=scale)
        describe(attend)
    except InputError:  # Such as heads that are too wide, or a bias of another type.
        return None
    return shapes.reshape(shapes.swap_axes(attend, 1, 2), node.shape)


def spelled_out(graph: Graph) -> dict[Node, Node]:
    """A replacement for the second product of each softmax(q k^T * scale + bias) v."""
    users = users_in(graph)
    return {node: found for node in users if isinstance(node, Matmul) and (found := _matched(node, users))}


def _varying(node: Node, letters: str, at_least_one: bool = False) -> tuple[str, Node]:
    """The axes along which it varies, and the node cut down to those."""
    ignored = [axis for axis, stride in enumerate(strided(node, node.shape).strides) if stride == 0]
    ignored = ignored[: len(letters) - at_least_one]
    return "".join(own for axis, own in enumerate(letters) if axis not in ignored), shapes.first_along(node, ignored)


def describe(node: Attend) -> tuple[Attention, Ranges, dict[str, Node]]:
    """For packed tensors in bshd. Also gives the node of each input."""
    tensors = dict(zip(("q", "k", "v", *node.others), node.inputs, strict=False))
    operands = {name: _varying(own, "bh") for name, own in zip(node.operands, node.inputs[len(tensors) :], strict=True)}
    (batch, seq_q, heads, head_dim), (pages, tokens, kv_heads, head_dim_v) = tensors["q"].shape, tensors["v"].shape
    batch = tensors["offsets_q"].shape[0] - 1 if "offsets_q" in tensors else batch
    seq_q, seq_kv = node.longest or (seq_q, tokens)
    fields: dict[str, Any] = {"heads": heads, "head_dim": head_dim, "kv_heads": kv_heads, "head_dim_v": head_dim_v}
    fields |= {name: getattr(node, name) for name in ("scale", "causal", "window", "score", "lse")}
    fields |= {"dtype": node.dtype.name, "kv_dtype": FLOAT8.name if "k_scale" in tensors else None}
    fields |= {"varlen": "offsets_q" in tensors, "kv_lengths": "lengths_kv" in tensors, "sinks": "sinks" in tensors}
    fields["operands"] = {name: f"{axes}:{own.dtype.name}" for name, (axes, own) in operands.items()}
    if "bias" in tensors:
        fields["bias"], tensors["bias"] = _varying(tensors["bias"], "bhqk", at_least_one=True)
    if "page_table" in tensors:
        count = standing_in("pages", pages, MAX_CALL_SIZE) if isinstance(pages, Symbolic) else pages
        fields |= {"page_size": tokens, "pages": count, "kv_lengths": False}
    ranges = Ranges(Attention, batch=batch, seq_q=seq_q, seq_kv=seq_kv)
    return Attention(**ranges.fields, **fields), ranges, tensors | {name: own for name, (_, own) in operands.items()}


def _is_by_head(op: Attention, name: str) -> bool:
    return op.layout == "bhsd" and name in (("k", "v") if op.varlen else ("q", "k", "v", "out"))


def _in_place(op: Attention, ranges: Ranges, found: Mapping[str, Strided]) -> tuple[Attention, dict[str, Strided]]:
    """The views that the description can address, and the same with their token strides."""
    views = {}
    for name, view in found.items():
        with contextlib.suppress(InputError):
            trial = op
            if name in op.main_inputs:
                # With one token each, the next token is that of the next sequence.
                is_apart = view.shape[1] != 1 or (op.is_paged and name != "q")
                stride: dict[str, Any] = {f"ld{name}": explicit_stride(view, int(is_apart))}
                trial, view = dataclasses.replace(op, **stride), view.swapped(1, 2) if _is_by_head(op, name) else view
            elif op.operands and op.operands.get(name, "").startswith("b:"):
                view = view.swapped()  # Its tensor has no axis of heads.
            if ranges.fits(next(own for own in trial.inputs if own.name == name), view):
                op, views[name] = trial, view
    return op, views


def _fitted(plain: Attention, ranges: Ranges, tensors: Mapping[str, Node]) -> tuple[Attention, dict[str, Strided]]:
    """The description that leaves the most where it lies, and above all a pool."""
    found = {name: strided(node, node.shape) for name, node in tensors.items()}
    pools = {"k", "v"} if plain.is_paged else set()
    choices = []
    for page_stride in (None, *[explicit_stride(found["k"], 0)] * plain.is_paged):
        for layout in ("bshd",) if plain.packs_keys else ("bshd", "bhsd"):
            with contextlib.suppress(InputError):
                op, views = _in_place(dataclasses.replace(plain, layout=layout, page_stride=page_stride), ranges, found)
                if page_stride is None or pools <= views.keys():  # A copy would have another.
                    choices.append((op, views))
    return max(choices, key=lambda choice: (len(pools & choice[1].keys()), len(choice[1])))


def offloaded(node: Node) -> Node:
    if isinstance(node, LaunchOutput) and isinstance(node.inputs[0], View):  # lse, behind the layout of out.
        return node.with_inputs(node.inputs[0].inputs)
    if not isinstance(node, Attend):
        return node
    plain, ranges, tensors = describe(node)
    op, views = _fitted(plain, ranges, tensors)

    def in_layout(name: str, tensor: Node) -> Node:
        return shapes.swap_axes(tensor, 1, 2) if _is_by_head(op, name) else tensor

    for name in tensors.keys() - views.keys():
        tensor = in_layout(name, tensors[name])
        views[name] = copied(tensor, tensor.shape)
    counts = {"total_q": tensors["q"].shape[1], "total_kv": tensors["k"].shape[1], "pages": tensors["k"].shape[0]}
    return in_layout("out", ranges.node(op, views, in_layout("out", node).shape, **counts))
