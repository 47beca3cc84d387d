"""Turns each matmul or convolution, and the elementwise work after it, into one operation."""

import contextlib
import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from cutlass_gen.core.errors import InputError
from cutlass_gen.core.tensor import FLOAT32, OPERAND_DTYPES
from cutlass_gen.expression import syntax
from cutlass_gen.graph import shapes
from cutlass_gen.graph.access import Strided, strided
from cutlass_gen.graph.graph import Graph, Users, users_in
from cutlass_gen.graph.nodes import Apply, Cast, Convolve, Matmul, Node, Reshape, Shape, Stored
from cutlass_gen.graph.passes.layouts import Ranges, copied, explicit_stride, is_aligned
from cutlass_gen.graph.passes.rules import number_in
from cutlass_gen.graph.products import convolution_fields
from cutlass_gen.ops.conv.description import Conv2d
from cutlass_gen.ops.gemm.description import Gemm, GemmBatched

# Past these, an epilogue would spill registers, and a kernel of its own is faster.
_MOST_TERMS, _MOST_OPERANDS, _MOST_MATRICES = 48, 6, 2
_MOST_INSTRUCTIONS = 32  # Of one function. A longer one would spill the accumulators.
_MOST_DEPTH = 6  # Of work on operands alone.
_LARGEST_NUMBER = 3.4e38


@dataclass
class _Product:
    """The description of a product without its epilogue."""

    description: type[Gemm | GemmBatched | Conv2d]
    ranges: Ranges
    shape: Shape  # Of the output, along the description's axes.
    fields: dict[str, Any]
    views: dict[str, Strided] = field(default_factory=dict)

    def op(self, **more: Any) -> Gemm | GemmBatched | Conv2d:
        return self.description(**self.ranges.fields, **self.fields, **more)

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


def _product(node: Matmul) -> _Product:
    (a, b), (*leading, m, n) = node.inputs, node.shape
    batch, k, fields = math.prod(leading), a.shape[-1], {"dtype": a.dtype.name, "math": node.math}
    # Rows that all meet the same matrix are one tall product, which wastes no part of a tile.
    if batch == 1 or strided(b, (batch, k, n)).strides[0] == 0:
        product = _Product(Gemm, Ranges(Gemm, m=batch * m, n=n, k=k), (batch * m, n), fields)
        sides = {"a": (a, (batch * m, k)), "b": (shapes.first_along(b, range(len(leading))), (k, n))}
    else:
        product = _Product(GemmBatched, Ranges(GemmBatched, batch=batch, m=m, n=n, k=k), (batch, m, n), fields)
        sides = {"a": (a, (batch, m, k)), "b": (b, (batch, k, n))}
    for name, (side, shape) in sides.items():
        if not product.take(name, strided(side, shape)):
            product.fields[f"transpose_{name}"], product.views[name] = False, copied(side, shape)
    return product


def _convolution(node: Convolve) -> _Product:
    (x, w), (batch, height, width, channels) = node.inputs, node.shape
    fields = convolution_fields(x, w) | node.details
    product = _Product(Conv2d, Ranges(Conv2d, batch=batch), (batch * height * width, channels), fields)
    for tensor, side in zip(product.op().matrices, node.inputs, strict=False):
        view = strided(side, side.shape)
        product.views[tensor.name] = view if product.ranges.fits(tensor, view) else copied(side, side.shape)
    return product


def _is_elementwise(node: Node) -> bool:
    """Epilogues compute in float32, and round only at their end."""
    if isinstance(node, Apply):
        # A graph's conditions are bool, which is no operand's type.
        is_cheap = node.function.instructions <= _MOST_INSTRUCTIONS
        return node.dtype.is_float and node.function.kind == "smooth" and is_cheap
    return isinstance(node, Reshape) or (isinstance(node, Cast) and node.dtype.is_float)


@dataclass
class _Epilogue:
    """Grows from a product, one node at a time."""

    product: _Product
    users: Users
    claimed: set[Node]  # By the epilogues of other products.
    terms: dict[Node, syntax.Node]
    operands: dict[str, tuple[str, Strided]] = field(default_factory=dict)  # Each with its axes.

    def copy(self) -> "_Epilogue":
        return dataclasses.replace(self, terms=dict(self.terms), operands=dict(self.operands))

    def add(self, node: Node, depth: int = 0) -> bool:
        if node in self.claimed or not _is_elementwise(node) or depth > _MOST_DEPTH:
            return False
        if not all(each in self.terms or self._add_side(each, depth) for each in node.inputs):
            return False
        terms = tuple(self.terms[each] for each in node.inputs)
        self.terms[node] = syntax.Call(node.function, terms) if isinstance(node, Apply) else terms[0]
        return len(list(syntax.walk(self.terms[node]))) <= _MOST_TERMS

    def _add_side(self, node: Node, depth: int) -> bool:
        if (number := number_in(node)) is not None:
            self.terms[node] = number
            return abs(number) < _LARGEST_NUMBER
        is_private = len(self.users[node]) == 1 and not _rounds(node)
        before = dict(self.terms), dict(self.operands)
        if is_private and not isinstance(node, Reshape) and self.add(node, depth + 1):
            return True
        self.terms, self.operands = before
        return self._add_operand(node)

    def _add_operand(self, node: Node) -> bool:
        view, all_axes = strided(node, self.product.shape), self.product.description.axes
        varying = [axis for axis, stride in enumerate(view.strides) if stride != 0]
        packed = [math.prod(view.shape[later] for later in varying if later > axis) for axis in varying]
        is_packed = [view.strides[axis] for axis in varying] == packed
        if not (is_packed and is_aligned(view) and node.dtype in OPERAND_DTYPES):
            return False
        axes = "".join(all_axes[axis] for axis in varying)
        name = {"n": "bias", all_axes: "residual"}.get(axes)
        if name is None or name in self.operands:
            name = f"operand{len(self.operands) + 1}"
        self.operands[name], self.terms[node] = (axes, view), name
        matrices = sum(own.endswith("mn") for own, _ in self.operands.values())
        return len(self.operands) <= _MOST_OPERANDS and matrices <= _MOST_MATRICES

    def offloaded(self, last: Node) -> Node:
        operands = {name: f"{axes}:{view.root.dtype.name}" for name, (axes, view) in self.operands.items()}
        op = self.product.op(epilogue=syntax.unparse(self.terms[last]), operands=operands, out_dtype=last.dtype.name)
        views = self.product.views | {name: view for name, (_, view) in self.operands.items()}
        return self.product.ranges.node(op, views, last.shape)


def _rounds(node: Node) -> bool:
    return isinstance(node, Cast) and node.dtype != FLOAT32


def _is_worth_storing(node: Node, users: Users) -> bool:
    """Others look through a reshape to what it holds, and a fused kernel widens its inputs for nothing."""
    if isinstance(node, Cast) and node.dtype.bits > node.inputs[0].dtype.bits:
        return any(user is None or isinstance(user, Stored) for user in users[node])
    return not isinstance(node, Reshape)


def _longest_epilogue(start: Node, epilogue: _Epilogue, ranks: Mapping[Node, int]) -> tuple[Node, _Epilogue]:
    """It may end only where nothing but its last node is needed outside it."""
    last = start
    best = last, epilogue.copy()
    waiting: set[Node | None] = set(epilogue.users[start])
    while None not in waiting and not _rounds(last):
        last = min((node for node in waiting if node), key=ranks.__getitem__)
        if not epilogue.add(last):
            break
        waiting.remove(last)
        if not waiting and _is_worth_storing(last, epilogue.users):
            best = last, epilogue.copy()
        waiting |= epilogue.users[last]
    return best


def offloaded(graph: Graph, fuse: bool) -> dict[Node, Node]:
    """A replacement for the last node of each product's epilogue."""
    users, claimed, replacements = users_in(graph), set[Node](), {}
    ranks = {node: rank for rank, node in enumerate(users)}
    for node in users:
        if isinstance(node, Matmul | Convolve):
            product = _product(node) if isinstance(node, Matmul) else _convolution(node)
            plain = _Epilogue(product, users, claimed, {node: "acc"})
            last, epilogue = _longest_epilogue(node, plain, ranks) if fuse else (node, plain)
            claimed.update(each for each in epilogue.terms if each.inputs and each.inputs[0] in epilogue.terms)
            replacements[last] = epilogue.offloaded(last)
    return replacements
