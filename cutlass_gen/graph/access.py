"""Follows indices through the nodes that move elements: back to their inputs, or on from a reduction."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from cutlass_gen.core.sizes import Size, exact_quotient
from cutlass_gen.graph.indices import ZERO, Index, Variable, divide, flatten, unravel, variable
from cutlass_gen.graph.nodes import (
    Apply,
    Broadcast,
    Cast,
    IndexCopy,
    Node,
    Reduce,
    Reshape,
    Scan,
    Scatter,
    Shape,
    Slice,
    Top,
    Transpose,
    View,
)

Position = tuple[Index, ...]

# A kernel's variables, from the outside in. A chunk is the lanes of one vector access.
ROW, CHUNK, LANE = range(3)
SEGMENT = 128  # So many neighbours within a row can be reduced too, as for block scales.


def input_position(node: View, position: Position) -> Position:
    shape = node.inputs[0].shape
    match node:
        case Transpose(axes=axes):
            return tuple(position[axes.index(axis)] for axis in range(len(axes)))
        case Slice(starts=starts, steps=steps):
            return tuple(own * step + start for own, start, step in zip(position, starts, steps, strict=True))
        case Broadcast():
            kept = position[len(position) - len(shape) :]
            return tuple(ZERO if extent == 1 else own for own, extent in zip(kept, shape, strict=True))
    return unravel(flatten(position, node.shape), shape)


@dataclass(frozen=True)
class Strided:
    """A node's elements within the packed memory of `root`."""

    root: Node
    offset: Size
    shape: Shape
    strides: tuple[Size | None, ...]  # 0 along an axis that it ignores, and None along one that has no stride.

    def swapped(self, one: int = -2, other: int = -1) -> "Strided":
        order = list(range(len(self.shape)))
        order[one], order[other] = order[other], order[one]
        shape, strides = (tuple(numbers[axis] for axis in order) for numbers in (self.shape, self.strides))
        return Strided(self.root, self.offset, shape, strides)


def strided(node: Node, shape: Shape, follow_views: bool = True) -> Strided:
    """For the node reshaped to `shape`."""
    axes = [variable("", axis, extent) for axis, extent in enumerate(shape)]
    position = unravel(flatten(axes, shape), node.shape)
    while follow_views and isinstance(node, View):
        position = input_position(node, position)
        node = node.inputs[0]
    offset = flatten(position, node.shape)
    strides: list[Size | None] = [0] * len(shape)
    for atom, factor in sorted(offset.terms.items(), key=lambda term: not isinstance(term[0], Variable)):
        for axis in atom.levels:
            strides[axis] = factor if isinstance(atom, Variable) else None
    return Strided(node, offset.constant, shape, tuple(strides))


def _merged(axes: Sequence[int], along: Position, others: Position) -> Position:
    sources = {True: iter(along), False: iter(others)}
    return tuple(next(sources[axis in axes]) for axis in range(len(along) + len(others)))


def _parted(items: Sequence[Size], axes: Sequence[int]) -> tuple[list[Size], list[Size]]:
    return [items[axis] for axis in axes], [item for axis, item in enumerate(items) if axis not in axes]


def rows_and_columns(node: Reduce) -> tuple[Size, Size]:
    along, others = _parted(node.inputs[0].shape, node.axes)
    return math.prod(others), math.prod(along)


def _spread_axes(node: Broadcast) -> list[int]:
    before = (1,) * (len(node.shape) - len(node.inputs[0].shape)) + node.inputs[0].shape
    return [axis for axis, extent in enumerate(before) if extent != node.shape[axis]]


class Scope(Enum):
    """What an anchored node has one value for."""

    ELEMENT = auto()
    SEGMENT = auto()
    ROW = auto()
    STORE = auto()  # It exists only once it is in memory.


@dataclass(frozen=True)
class Domain:
    """What a kernel loops over. Its reductions are along the columns."""

    rows: Size
    columns: Size
    row: Index
    column: Index

    def reduced_position(self, node: Reduce) -> Position:
        """Where a reduction reads an input that has no anchor."""
        along, others = _parted(node.inputs[0].shape, node.axes)
        return _merged(node.axes, unravel(self.column, along), unravel(self.row, others))

    def first_anchor(self, node: Reduce) -> "Anchor":
        """For a reduction whose input has none."""
        return Anchor(self, self.reduced_position(node), Scope.ELEMENT).after(node)


@dataclass(frozen=True)
class Anchor:
    """The one position at which a kernel can compute a node that depends on one of its reductions."""

    domain: Domain
    position: Position
    scope: Scope

    @property
    def _span(self) -> tuple[Size, Index]:
        """How many elements share a value, and which of them this is."""
        if self.scope == Scope.SEGMENT:
            return SEGMENT, divide(self.domain.column, SEGMENT)[1]
        return self.domain.columns, self.domain.column

    def _admits_reduction(self, node: Reduce) -> bool:
        (along, others), domain = _parted(self.position, node.axes), self.domain
        place = flatten(along, _parted(node.inputs[0].shape, node.axes)[0])
        if rows_and_columns(node) == (domain.rows, domain.columns):
            is_along_rows = all(i.levels <= {CHUNK} for i in along) and all(i.levels <= {ROW} for i in others)
            return is_along_rows and (not isinstance(node, Scan) or place == domain.column)
        is_segment = rows_and_columns(node)[1] == SEGMENT and exact_quotient(domain.columns, SEGMENT) is not None
        return is_segment and node.name in ("sum", "max", "min") and place == divide(domain.column, SEGMENT)[1]

    def admits(self, node: Node) -> bool:
        """Whether a node can be computed in the kernel in which its inputs have this anchor."""
        match node:
            case _ if self.scope == Scope.STORE:
                return False
            case Broadcast():
                spread = math.prod(_parted(node.shape, _spread_axes(node))[0])
                return self.scope != Scope.ELEMENT and spread == self._span[0]
            case Reduce():
                return self.scope == Scope.ELEMENT and self._admits_reduction(node)
            case IndexCopy():
                return self.scope == Scope.ELEMENT
        return isinstance(node, Apply | Cast | Reshape | Transpose)

    def after(self, node: Node) -> "Anchor":
        """That of a node whose inputs have this one."""
        position, scope = self.position, self.scope
        match node:
            case Reshape():
                position = unravel(flatten(position, node.inputs[0].shape), node.shape)
            case Transpose(axes=order):
                position = tuple(position[axis] for axis in order)
            case Broadcast():
                axes, padded = _spread_axes(node), (ZERO,) * (len(node.shape) - len(position)) + position
                along = unravel(self._span[1], _parted(node.shape, axes)[0])
                position, scope = _merged(axes, along, tuple(_parted(padded, axes)[1])), Scope.ELEMENT
            case Scatter() | IndexCopy():
                scope = Scope.STORE
            case Reduce() if not isinstance(node, Scan):
                position = tuple(ZERO if axis in node.axes else own for axis, own in enumerate(position))
                is_whole = rows_and_columns(node)[1] == self.domain.columns
                scope = Scope.STORE if isinstance(node, Top) else Scope.ROW if is_whole else Scope.SEGMENT
        return Anchor(self.domain, position, scope)
