"""Describes a matmul or a convolution as an operation that reads its two factors where they lie."""

import contextlib
import math
from dataclasses import dataclass, field
from typing import Any

from cutlass_gen.core.errors import InputError
from cutlass_gen.core.sizes import Size
from cutlass_gen.core.tensor import INT32
from cutlass_gen.graph import arithmetic, shapes
from cutlass_gen.graph.access import Strided, strided
from cutlass_gen.graph.layouts import Ranges, copied, explicit_stride
from cutlass_gen.graph.nodes import Convolve, DescribedProduct, Matmul, Node, Shape, Take
from cutlass_gen.graph.products import convolution_fields, gemm_fields
from cutlass_gen.ops.conv.description import Conv2d
from cutlass_gen.ops.gemm import direct
from cutlass_gen.ops.gemm.description import Gemm, GemmBatched
from cutlass_gen.ops.gemm.grouped_description import GemmGrouped

Description = Gemm | GemmBatched | GemmGrouped | Conv2d


@dataclass
class PlainProduct:
    """The description of a product without its epilogue."""

    description: type[Description]
    ranges: Ranges
    shape: Shape  # Of the output, along the description's axes.
    fields: dict[str, Any]
    views: dict[str, Strided] = field(default_factory=dict)
    origins: dict[str, Strided] = field(default_factory=dict)  # Where a matmul's factors lie before any copy.
    call_sizes: dict[str, Size] = field(default_factory=dict)

    def op(self, **more: Any) -> Description:
        return self.description(**self.ranges.fields | self.fields | more)

    def take(self, name: str, view: Strided) -> bool:
        """Adopts the view as input `a` or `b` if strides and a transposition can describe it."""
        for is_flipped in (name == "b", name == "a"):  # Whether its rows, not its columns, are contiguous.
            seen = view.swapped() if is_flipped else view
            fields = {f"transpose_{name}": is_flipped, f"ld{name}": explicit_stride(seen, -2)}
            if self.description is GemmBatched:
                fields[f"batch_stride_{name}"] = explicit_stride(view, 0)
            with contextlib.suppress(InputError):
                matrix = (op := self.op(**fields)).matrices["ab".index(name)]
                is_loadable = direct.may_pack(op) or not (
                    direct.stride_rejection(matrix) or (op.input_type.bits != 16 and not op.transpose_b)
                )
                if is_loadable and self.ranges.fits(matrix, seen):
                    self.fields |= fields
                    self.views[name] = view
                    return True
        return False


def of_matmul(node: Matmul) -> PlainProduct:
    (a, b), (*leading, m, n) = node.inputs, node.shape
    batch, k, fields = math.prod(leading), a.shape[-1], {"dtype": a.dtype.name, "math": node.math}
    # Rows that all meet the same matrix are one tall product, which wastes no part of a tile.
    if batch == 1 or strided(b, (batch, k, n)).strides[0] == 0:
        product = PlainProduct(Gemm, Ranges(Gemm, m=batch * m, n=n, k=k), (batch * m, n), fields)
        sides = {"a": (a, (batch * m, k)), "b": (shapes.first_along(b, range(len(leading))), (k, n))}
    else:
        product = PlainProduct(GemmBatched, Ranges(GemmBatched, batch=batch, m=m, n=n, k=k), (batch, m, n), fields)
        sides = {"a": (a, (batch, m, k)), "b": (b, (batch, k, n))}
    for name, (side, shape) in sides.items():
        product.origins[name] = strided(side, shape)
        if not product.take(name, product.origins[name]):
            product.fields[f"transpose_{name}"], product.views[name] = False, copied(side, shape)
    return product


def _gathered(tensors: dict[str, Node]) -> dict[str, Node] | None:
    """If a and its scales are rows that one index takes: what they are taken from, and that index."""
    rows = {name: own for name, own in tensors.items() if name in ("a", "a_scale")}
    takes = {name: own.without_reshapes() for name, own in rows.items()}
    if not all(
        isinstance(own, Take) and own.axis == 0 and own.inputs[0].shape[1:] == rows[name].shape[1:]
        for name, own in takes.items()
    ):
        return None
    if len({(own.inputs[1], own.inputs[0].shape[0]) for own in takes.values()}) > 1:
        return None
    index = takes["a"].inputs[1]
    if index.dtype.bits > INT32.bits:  # So that one outside the axis stays outside it.
        index = arithmetic.apply("min", arithmetic.apply("max", index, -(2**31)), 2**31 - 1)
    index = shapes.reshape(arithmetic.cast(index, INT32), rows["a"].shape[:1])
    return {name: own.inputs[0] for name, own in takes.items()} | {"a_index": index}


def of_described(node: DescribedProduct, fuse: bool) -> PlainProduct:
    """Without its bias, which starts the epilogue."""
    tensors, (m, n) = dict(zip(("a", "b", *node.others), node.inputs, strict=True)), node.shape
    description, fields = gemm_fields(tensors["a"], tensors["b"], tensors)
    ranges = Ranges(description, m=m, n=n, k=tensors["a"].shape[1])
    product = PlainProduct(description, ranges, (m, n), fields | {"math": node.math})
    if fuse and description.is_grouped and (sources := _gathered(tensors)):
        tensors |= sources
        product.fields["gather"], product.call_sizes["a_rows"] = True, tensors["a"].shape[0]
    for tensor in product.op().inputs:
        own = tensors[tensor.name]
        view, copy = strided(own, own.shape), copied(own, own.shape)
        if tensor.name not in ("a", "b"):
            product.views[tensor.name] = view if ranges.fits(tensor, view) else copy
        elif not product.take(tensor.name, view.swapped() if tensor.name == "b" else view):
            product.views[tensor.name] = copy.swapped() if tensor.name == "b" else copy
    return product


def of_convolution(node: Convolve) -> PlainProduct:
    (x, w), (batch, height, width, channels) = node.inputs, node.shape
    fields = convolution_fields(x, w) | node.details
    product = PlainProduct(Conv2d, Ranges(Conv2d, batch=batch), (batch * height * width, channels), fields)
    for tensor, side in zip(product.op().matrices, node.inputs, strict=False):
        view = strided(side, side.shape)
        product.views[tensor.name] = view if product.ranges.fits(tensor, view) else copied(side, side.shape)
    return product
