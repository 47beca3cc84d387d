"""Holds the memory of a graph's values against what an operation's description can address."""

import math
from collections.abc import Mapping
from typing import Any

from cutlass_gen.core.signature import TENSOR_ALIGNMENT
from cutlass_gen.core.sizes import Dim, Size, Symbolic, bounds, evaluate, exact_quotient
from cutlass_gen.core.tensor import Tensor
from cutlass_gen.graph.access import Strided, strided
from cutlass_gen.graph.nodes import Node, Offloaded, Shape
from cutlass_gen.ops.operation import Operation


def standing_in(name: str, size: Size, largest: int) -> Dim:
    low, high = bounds(size)
    return Dim(name, max(0, low), None if high == math.inf else max(1, min(high, largest)))


class Ranges:
    """A description takes a Dim where a graph may have any expression, so one stands in for each."""

    def __init__(self, description: type[Operation], **sizes: Size) -> None:
        self.sizes = sizes
        dims: dict[Size, Dim] = {}
        for field, size in sizes.items():
            if isinstance(size, Symbolic):
                dims.setdefault(size, standing_in(field, size, description.largest_size))
        self.fields: dict[str, Any] = {field: dims.get(size, size) for field, size in sizes.items()}
        self.meanings = {dim.name: size for size, dim in dims.items()}

    def fits(self, tensor: Tensor, view: Strided) -> bool:
        """Whether the tensor, starting where the view does, has the view's elements. It may lack leading axes."""
        strides = [0] * (len(view.shape) - len(tensor.shape)) + [evaluate(s, self.meanings) for s in tensor.strides]
        axes = zip(view.shape, view.strides, strides, strict=True)
        return is_aligned(view) and all(extent == 1 or found == wanted for extent, found, wanted in axes)

    def node(self, op: Operation, views: Mapping[str, Strided], shape: Shape, **call_sizes: Size) -> Offloaded:
        ordered = [views[tensor.name] for tensor in op.inputs]
        sizes = tuple((self.meanings | call_sizes)[name] for name in op.size_parameters)
        roots, offsets = tuple(view.root for view in ordered), tuple(view.offset for view in ordered)
        return Offloaded(roots, shape, op.outputs[0].dtype, op, offsets, sizes)


def is_aligned(view: Strided) -> bool:
    return exact_quotient(view.root.dtype.bytes_for(view.offset), TENSOR_ALIGNMENT) is not None


def copied(node: Node, shape: Shape) -> Strided:
    """The node stored by itself, which suits every operation."""
    return strided(node, shape, follow_views=False)


def explicit_stride(view: Strided, axis: int) -> int | None:
    """What a description's field can say of it. Otherwise only the packed default may fit."""
    stride = view.strides[axis]
    return stride if isinstance(stride, int) and view.shape[axis] != 1 else None
