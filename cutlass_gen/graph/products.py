"""Builds the nodes of matrix products, convolutions and attention."""

from collections.abc import Mapping
from typing import Any

from cutlass_gen.core.checks import reading
from cutlass_gen.core.errors import InputError
from cutlass_gen.core.sizes import Size, dims_in
from cutlass_gen.core.tensor import GRAPH_DTYPES, INT32, dtype_named
from cutlass_gen.graph import shapes
from cutlass_gen.graph.nodes import Attend, Convolve, Matmul, Node
from cutlass_gen.graph.shapes import text
from cutlass_gen.ops.conv.description import Conv2d
from cutlass_gen.ops.gemm.description import Gemm


def matmul(a: Node, b: Node, *, math: str | None = None) -> Node:
    if not (a.shape and b.shape):
        raise InputError("matmul: both sides need at least one axis")
    if a.dtype != b.dtype:
        raise InputError(f"matmul: the types {a.dtype.name} and {b.dtype.name} differ; use astype")
    left = a if len(a.shape) > 1 else shapes.reshape(a, (1, *a.shape))
    right = b if len(b.shape) > 1 else shapes.reshape(b, (*b.shape, 1))
    if left.shape[-1] != right.shape[-2]:
        raise InputError(f"matmul: shapes {text(a.shape)} and {text(b.shape)} differ along the summed axis")
    dtype_named("matmul: dtype", a.dtype.name, tuple(dtype for dtype in Gemm.input_types if dtype in GRAPH_DTYPES))
    like = Gemm(m=1, n=1, k=1, dtype=a.dtype.name, math=math)  # Checks `math`.
    batch = shapes.common_shape("matmul", (left.shape[:-2], right.shape[:-2]))
    inputs = tuple(shapes.broadcast(side, (*batch, *side.shape[-2:])) for side in (left, right))
    product = Matmul(inputs, (*batch, left.shape[-2], right.shape[-1]), like.output_type, like.math)
    return shapes.squeeze(product, [len(batch) + axis for axis, side in enumerate((a, b)) if len(side.shape) == 1])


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


def attend(
    q: Node, k: Node, v: Node, others: Mapping[str, Node], longest: tuple[Size, Size] | None, **options: Any
) -> Attend:
    """Takes [batch, tokens, heads, width]. Packed sequences are one batch, and have `longest`."""
    batch, queries, heads, width = q.shape
    if (k.shape[0], k.shape[3], k.shape[:3]) != (batch, width, v.shape[:3]):
        raise InputError(
            f"attention: the shapes of q, k and v do not fit: {', '.join(text(x.shape) for x in (q, k, v))}"
        )
    if longest:
        if len(others["offsets_q"].shape) != 1:
            raise InputError("attention: offsets_q must have one axis")
        batch = shapes.read_extent("attention: batch", others["offsets_q"].shape[0] - 1)
    scores = (batch, heads, *(longest or (queries, k.shape[1])))
    expected = {"lengths_kv": (batch,), "offsets_q": (batch + 1,), "offsets_kv": (batch + 1,)}
    for name, node in {"k": k, "v": v, **others}.items():
        if node.dtype != (dtype := INT32 if name in expected else q.dtype):
            raise InputError(f"attention: {name} must be {dtype.name}, not {node.dtype.name}")
        if node.shape != expected.get(name, node.shape):
            raise InputError(f"attention: {name} must have shape {text(expected[name])}, not {text(node.shape)}")
    if "bias" in others and shapes.common_shape("attention: bias", (others["bias"].shape, scores)) != scores:
        raise InputError(f"attention: bias {text(others['bias'].shape)} does not broadcast to {text(scores)}")
    rest = (shapes.broadcast(node, scores) if name == "bias" else node for name, node in others.items())
    return Attend((q, k, v, *rest), (*q.shape[:3], v.shape[3]), q.dtype, tuple(others), longest=longest, **options)
