"""Describes a matmul or a convolution as an operation that reads its two factors where they lie."""

import contextlib
import math
from dataclasses import dataclass, field
from typing import Any

from cutlass_gen.core.errors import InputError
from cutlass_gen.graph import shapes
from cutlass_gen.graph.access import Strided, strided
from cutlass_gen.graph.nodes import Convolve, Matmul, Shape
from cutlass_gen.graph.passes.layouts import Ranges, copied, explicit_stride
from cutlass_gen.graph.products import convolution_fields
from cutlass_gen.ops.conv.description import Conv2d
from cutlass_gen.ops.gemm.description import Gemm, GemmBatched


@dataclass
class PlainProduct:
    """The description of a product without its epilogue."""

    description: type[Gemm | GemmBatched | Conv2d]
    ranges: Ranges
    shape: Shape  # Of the output, along the description's axes.
    fields: dict[str, Any]
    views: dict[str, Strided] = field(default_factory=dict)
    origins: dict[str, Strided] = field(default_factory=dict)  # Where a matmul's factors lie before any copy.

    def op(self, **more: Any) -> Gemm | GemmBatched | Conv2d:
        return self.description(**self.ranges.fields | self.fields | more)

    def take(self, name: str, view: Strided) -> bool:
        """Adopts the view as input `a` or `b` if strides and a transposition can describe it."""
        for is_flipped in (name == "b", name == "a"):  # Whether its rows, not its columns, are contiguous.
            seen = view.swapped() if is_flipped else view
            fields = {f"transpose_{name}": is_flipped, f"ld{name}": explicit_stride(seen, -2)}
            if self.description is GemmBatched:
                fields[f"batch_stride_{name}"] = explicit_stride(view, 0)
            with contextlib.suppress(InputError):
                if self.ranges.fits(self.op(**fields).matrices["ab".index(name)], seen):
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


def of_convolution(node: Convolve) -> PlainProduct:
    (x, w), (batch, height, width, channels) = node.inputs, node.shape
    fields = convolution_fields(x, w) | node.details
    product = PlainProduct(Conv2d, Ranges(Conv2d, batch=batch), (batch * height * width, channels), fields)
    for tensor, side in zip(product.op().matrices, node.inputs, strict=False):
        view = strided(side, side.shape)
        product.views[tensor.name] = view if product.ranges.fits(tensor, view) else copied(side, side.shape)
    return product
