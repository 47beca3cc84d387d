"""Fits the description of attention to the memory of its inputs."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from cutlass_gen.core.errors import InputError
from cutlass_gen.core.signature import MAX_CALL_SIZE
from cutlass_gen.core.sizes import Symbolic
from cutlass_gen.core.tensor import FLOAT8
from cutlass_gen.graph import shapes
from cutlass_gen.graph.access import Strided, strided
from cutlass_gen.graph.graph import Graph, nodes_of
from cutlass_gen.graph.layouts import Ranges, copied, explicit_stride, standing_in
from cutlass_gen.graph.nodes import Attend, LaunchOutput, Node, Offloaded, Stored, View
from cutlass_gen.ops.attention.description import Attention

_MISFIT = "k and v must start at multiples of 16 bytes, with one fixed stride from page to page, as bshd or bhsd"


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
                trial, view = dataclasses.replace(op, **stride), view.swapped(1, 2) if op.is_by_head(name) else view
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
        return shapes.swap_axes(tensor, 1, 2) if op.is_by_head(name) else tensor

    for name in tensors.keys() - views.keys():
        tensor = in_layout(name, tensors[name])
        views[name] = copied(tensor, tensor.shape)
    counts = {"total_q": tensors["q"].shape[1], "total_kv": tensors["k"].shape[1], "pages": tensors["k"].shape[0]}
    return in_layout("out", ranges.node(op, views, in_layout("out", node).shape, **counts))


def copied_pools(graph: Graph) -> Iterator[str]:
    """A warning for each paged cache of an offloaded graph that is stored only for attention to read."""
    results = set(map(Node.without_reshapes, graph._results.values()))
    for node in nodes_of(graph):
        if isinstance(node, Offloaded) and isinstance(node.op, Attention) and node.op.is_paged and node.op.pages != 0:
            pools = dict(zip("kv", map(Node.without_reshapes, node.inputs[1:]), strict=False))
            if names := [name for name, pool in pools.items() if not isinstance(pool, Stored) and pool not in results]:
                is_view = isinstance(pools[names[0]], View)
                reason = _MISFIT if is_view else "it is computed, and is neither an update nor an output"
                yield f"attention copies the whole pool of {' and '.join(names)} at each call: {reason}"
