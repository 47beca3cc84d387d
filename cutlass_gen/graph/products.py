"""Builds the nodes of matrix products, convolutions and attention."""

from collections.abc import Mapping
from math import prod
from typing import Any

import numpy as np

from cutlass_gen.core.checks import reading
from cutlass_gen.core.errors import InputError
from cutlass_gen.core.sizes import Size, Symbolic, dims_in, evaluate
from cutlass_gen.core.tensor import FLOAT8, FLOAT32, INT32, OPERAND_DTYPES, UINT8, dtype_named
from cutlass_gen.graph import arithmetic, shapes
from cutlass_gen.graph.layouts import Ranges
from cutlass_gen.graph.nodes import Attend, Constant, Convolve, DescribedProduct, Matmul, Node, Number, Shape
from cutlass_gen.graph.shapes import text
from cutlass_gen.ops.conv.description import Conv2d
from cutlass_gen.ops.gemm.description import Gemm
from cutlass_gen.ops.gemm.grouped_description import GemmGrouped


def matmul(a: Node, b: Node, *, math: str | None = None) -> Node:
    if not (a.shape and b.shape):
        raise InputError("matmul: both sides need at least one axis")
    if a.dtype != b.dtype:
        raise InputError(f"matmul: the types {a.dtype.name} and {b.dtype.name} differ; use astype")
    left = a if len(a.shape) > 1 else shapes.reshape(a, (1, *a.shape))
    right = b if len(b.shape) > 1 else shapes.reshape(b, (*b.shape, 1))
    if left.shape[-1] != right.shape[-2]:
        raise InputError(f"matmul: shapes {text(a.shape)} and {text(b.shape)} differ along the summed axis")
    dtype_named("matmul: dtype", a.dtype.name, Gemm.input_types)
    like = Gemm(m=1, n=1, k=1, dtype=a.dtype.name, math=math)  # Checks `math`.
    batch = shapes.common_shape("matmul", (left.shape[:-2], right.shape[:-2]))
    inputs = tuple(shapes.broadcast(side, (*batch, *side.shape[-2:])) for side in (left, right))
    product = Matmul(inputs, (*batch, left.shape[-2], right.shape[-1]), like.output_type, like.math)
    return shapes.squeeze(product, [len(batch) + axis for axis, side in enumerate((a, b)) if len(side.shape) == 1])


def gemm_fields(a: Node, b: Node, others: Mapping[str, Node]) -> tuple[type[Gemm | GemmGrouped], dict[str, Any]]:
    """What the inputs decide of a description, apart from its sizes."""
    fields: dict[str, Any] = {"dtype": a.dtype.name}
    if b.dtype == UINT8:
        if (
            "b_scale" not in others
            or len(others["b_scale"].shape) < 2
            or dims_in(*others["b_scale"].shape, a.shape[-1])
        ):
            raise InputError("b_scale: 4-bit weights need one of [k / group_size, n], with fixed sizes")
        group_size = a.shape[-1] // max(1, others["b_scale"].shape[-2])
        fields |= {"b_dtype": "int4", "group_size": group_size, "zero_points": "b_zero" in others}
    elif b.dtype != a.dtype:
        raise InputError(f"the types {a.dtype.name} and {b.dtype.name} differ; use astype")
    elif others.keys() & {"a_scale", "b_scale"}:
        fields["scaling"] = "block"
    if "offsets" in others and isinstance(b.shape[0], Symbolic):
        raise InputError(f"b: the count of groups must be a number, not a range; got {text(b.shape)}")
    return (GemmGrouped, fields | {"groups": b.shape[0]}) if "offsets" in others else (Gemm, fields)


def gemm(a: Node, b: Node, others: Mapping[str, Node], math: str | None) -> Node:
    """`a` and its scales may have any leading axes."""
    if not a.shape or len(b.shape) != 2 + ("offsets" in others):
        wanted = "[groups, n, k] with offsets" if "offsets" in others else "[n, k], or offsets"
        raise InputError(f"gemm: a needs an axis and b needs {wanted}; got {text(a.shape)} and {text(b.shape)}")
    (*leading, k), n, given = a.shape, b.shape[-2], {"a": a, "b": b, **others}
    with reading("gemm"):
        description, fields = gemm_fields(a, b, others)
        if "bias" in others:
            operand = f"{'gn' if description.is_grouped else 'n'}:{others['bias'].dtype.name}"
            fields |= {"epilogue": "acc + bias", "operands": {"bias": operand}}
        ranges = Ranges(description, n=n, k=k)
        like = description(m=1, math=math, **ranges.fields, **fields)
        if extra := given.keys() - {tensor.name for tensor in like.inputs}:
            raise InputError(f"{min(extra)}: is not read with b of {b.dtype.name}")
        for tensor in like.inputs:
            if (node := given.get(tensor.name)) is None:
                raise InputError(f"{tensor.name}: is needed with the other scale")
            by_row = tensor.name in ("a", "a_scale")
            shape = tuple(evaluate(extent, ranges.meanings) for extent in tensor.shape)
            shape = (*leading, shape[-1]) if by_row else shape
            if (node.dtype, node.shape) != (tensor.dtype, shape):
                found = f"{node.dtype.name} {text(node.shape)}"
                raise InputError(f"{tensor.name}: expected {tensor.dtype.name} {text(shape)}, got {found}")
            given[tensor.name] = shapes.reshape(node, (prod(leading), shape[-1])) if by_row else node
    product = DescribedProduct(
        tuple(given.values()), (given["a"].shape[0], n), like.output_type, tuple(others), like.math
    )
    return shapes.reshape(product, (*leading, n))


def convolution_fields(x: Node, w: Node) -> dict[str, Any]:
    """What the inputs decide of a Conv2d, apart from its batch."""
    sizes = dict(zip(("height", "width", "in_channels"), x.shape[1:], strict=True))
    return sizes | {"out_channels": w.shape[0], "kernel": w.shape[1:3], "dtype": x.dtype.name}


def convolve(x: Node, w: Node, **options: Any) -> Node:
    if len(x.shape) != 4 or len(w.shape) != 4:
        raise InputError(f"conv2d: expected NHWC and OHWI, got {text(x.shape)} and {text(w.shape)}")
    if x.dtype != w.dtype:
        raise InputError(f"conv2d: the types {x.dtype.name} and {w.dtype.name} differ; use astype")
    if dims := dims_in(*x.shape[1:], *w.shape):
        raise InputError(f"conv2d: only the batch may be a range, and {dims[0].name} is in another axis")
    with reading("conv2d"):
        like = Conv2d(batch=1, **convolution_fields(x, w), **options)
    if w.shape[3] != like.group_channels:
        raise InputError(
            f"conv2d: with groups={like.groups}, w needs the same last axis as a group of x, {like.group_channels}; "
            f"got {text(x.shape)} and {text(w.shape)}"
        )
    shape = (x.shape[0], *like.out.shape[1:])
    return Convolve((x, w), shape, x.dtype, like.stride, like.padding, like.dilation, like.groups, like.math)


def _in_float32(node: Node) -> Node:
    """A number becomes a constant, which no launch has to write."""
    if isinstance(node, Number) and node.size == 1 and not isinstance(node.value, Symbolic):
        with np.errstate(over="ignore"):
            return Constant((), node.shape, FLOAT32, np.float32(node.value).tobytes())
    return arithmetic.cast(node, FLOAT32)


def _score_operand(name: str, node: Node, shape: Shape) -> Node:
    """As [batch, heads]. It may also be shaped to broadcast to the scores, as a bias is."""
    own = node.shape[:-2] if len(node.shape) > 2 and node.shape[-2:] == (1, 1) else node.shape
    if len(own) > 2 or any(extent not in (1, wanted) for extent, wanted in zip(own[::-1], shape[::-1], strict=False)):
        raise InputError(
            f"attention: operands: {name} has shape {text(node.shape)}; expected one element, [heads], [batch, 1] "
            f"or [batch, heads], which is {text(shape)}"
        )
    is_readable = node.dtype in OPERAND_DTYPES and not isinstance(node, Number)
    return shapes.broadcast(shapes.reshape(node if is_readable else _in_float32(node), own), shape)


def _other_tensor(name: str, node: Node, q: Node, scores: Shape) -> Node:
    """With the type and the shape that the description takes."""
    batch, heads, *_ = scores
    if name in ("k_scale", "v_scale", "sinks"):
        node = _in_float32(shapes.reshape(node, ()) if node.size == 1 and name != "sinks" else node)
    elif node.dtype != (dtype := q.dtype if name == "bias" else INT32):
        raise InputError(f"attention: {name} must be {dtype.name}, not {node.dtype.name}")
    if name == "bias":
        if shapes.common_shape("attention: bias", (node.shape, scores)) != scores:
            raise InputError(f"attention: bias {text(node.shape)} does not broadcast to {text(scores)}")
        return shapes.broadcast(node, scores)
    expected = {"lengths_kv": (batch,), "offsets_q": (batch + 1,), "offsets_kv": (batch + 1,), "sinks": (heads,)}
    expected_shape = (batch, *node.shape[1:]) if name == "page_table" else expected.get(name, ())
    if node.shape != expected_shape:
        raise InputError(f"attention: {name} must have shape {text(expected_shape)}, not {text(node.shape)}")
    return node


def _check_cache(q: Node, k: Node, v: Node, others: Mapping[str, Node]) -> None:
    batch = k.shape[0] if "page_table" in others else q.shape[0]
    if (k.shape[0], k.shape[3], k.shape[:3]) != (batch, q.shape[3], v.shape[:3]):
        raise InputError(
            f"attention: the shapes of q, k and v do not fit: {', '.join(text(x.shape) for x in (q, k, v))}"
        )
    dtype = FLOAT8 if k.dtype == FLOAT8 else q.dtype
    for name, node in {"k": k, "v": v}.items():
        if node.dtype != dtype:
            raise InputError(f"attention: {name} must be {dtype.name}, not {node.dtype.name}")
        if q.dtype != FLOAT8 and (f"{name}_scale" in others) != (dtype == FLOAT8):
            raise InputError(f"attention: {name}_scale is needed with {FLOAT8.name} k and v, and only then")


def attend(
    q: Node,
    k: Node,
    v: Node,
    others: Mapping[str, Node],
    operands: Mapping[str, Node],
    longest: tuple[Size, Size] | None,
    **options: Any,
) -> Attend:
    """Takes [batch, tokens, heads, width]. Packed sequences are one batch. They and paged ones have `longest`."""
    _check_cache(q, k, v, others)
    batch, queries, heads, _ = q.shape
    if offsets := others.get("offsets_q"):
        if len(offsets.shape) != 1:
            raise InputError("attention: offsets_q must have one axis")
        batch = shapes.read_extent("attention: batch", offsets.shape[0] - 1)
    scores = (batch, heads, *(longest or (queries, k.shape[1])))
    inputs = [q, k, v, *(_other_tensor(name, node, q, scores) for name, node in others.items())]
    inputs += (_score_operand(name, node, scores[:2]) for name, node in operands.items())
    shape = (*q.shape[:3], v.shape[3])
    return Attend(tuple(inputs), shape, q.dtype, tuple(others), tuple(operands), longest=longest, **options)
