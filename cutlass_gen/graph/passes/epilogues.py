"""Gathers the elementwise work after a product into its epilogue."""

import dataclasses
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

from cutlass_gen.core.tensor import FLOAT32, FLOATS, OPERAND_DTYPES
from cutlass_gen.expression import syntax
from cutlass_gen.graph.access import Strided, strided
from cutlass_gen.graph.graph import Users
from cutlass_gen.graph.layouts import is_aligned
from cutlass_gen.graph.nodes import Apply, Cast, Node, Reshape, Stored
from cutlass_gen.graph.passes.factors import PlainProduct
from cutlass_gen.graph.passes.rules import number_in

# Past these, an epilogue would spill registers, and a kernel of its own is faster.
_MOST_TERMS, _MOST_OPERANDS, _MOST_MATRICES = 48, 6, 2
_MOST_INSTRUCTIONS = 32  # Of one function. A longer one would spill the accumulators.
_MOST_DEPTH = 6  # Of work on operands alone.
_LARGEST_NUMBER = 3.4e38


def _is_elementwise(node: Node) -> bool:
    """Epilogues compute in float32, and round only at their end."""
    if isinstance(node, Apply):
        # A graph's conditions are bool, which is no operand's type.
        is_cheap = node.function.instructions <= _MOST_INSTRUCTIONS
        return node.dtype.is_float and node.function.kind == "smooth" and is_cheap
    return isinstance(node, Reshape) or (isinstance(node, Cast) and node.dtype in FLOATS)


@dataclass
class GrowingEpilogue:
    """Grows from a product, one node at a time."""

    product: PlainProduct
    users: Users
    claimed: set[Node]  # By the epilogues of other products.
    terms: dict[Node, syntax.Node]
    operands: dict[str, tuple[str, Strided]] = field(default_factory=dict)  # Each with its axes.
    spoken_for: Collection[Node] = ()  # Work on another product's result, which is cheaper in that one's epilogue.

    def copy(self) -> "GrowingEpilogue":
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
        is_private = len(self.users[node]) == 1 and not rounds(node) and node not in self.spoken_for
        before = dict(self.terms), dict(self.operands)
        if is_private and not isinstance(node, Reshape) and self.add(node, depth + 1):
            return True
        self.terms, self.operands = before
        return self._add_operand(node)

    def _add_operand(self, node: Node) -> bool:
        view, all_axes = strided(node, self.product.shape), self.product.description.axes.removeprefix("g")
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
        return self.has_few_operands

    @property
    def has_few_operands(self) -> bool:
        matrices = sum(own.endswith("mn") for own, _ in self.operands.values())
        return len(self.operands) <= _MOST_OPERANDS and matrices <= _MOST_MATRICES

    def claim(self) -> None:
        self.claimed.update(each for each in self.terms if each.inputs and each.inputs[0] in self.terms)

    def offloaded(self, last: Node) -> Node:
        operands = {name: f"{axes}:{view.root.dtype.name}" for name, (axes, view) in self.operands.items()}
        op = self.product.op(epilogue=syntax.unparse(self.terms[last]), operands=operands, out_dtype=last.dtype.name)
        views = self.product.views | {name: view for name, (_, view) in self.operands.items()}
        return self.product.ranges.node(op, views, last.shape, **self.product.call_sizes)


def rounds(node: Node) -> bool:
    return type(node) is Cast and node.dtype != FLOAT32


def work_after(node: Node, users: Users) -> Iterator[Node]:
    """The elementwise work that is all that needs a product."""
    while len(users[node]) == 1 and (user := next(iter(users[node]))) and _is_elementwise(user):
        yield (node := user)


def _is_worth_storing(node: Node, users: Users) -> bool:
    """Others look through a reshape to what it holds, and a fused kernel widens its inputs for nothing."""
    if isinstance(node, Cast) and node.dtype.bits > node.inputs[0].dtype.bits:
        return any(user is None or isinstance(user, Stored) for user in users[node])
    return not isinstance(node, Reshape)


def longest_epilogue(epilogue: GrowingEpilogue, ranks: Mapping[Node, int]) -> tuple[Node, GrowingEpilogue] | None:
    """From the nodes that it has so far. It may end only where nothing but its last node is needed outside it."""
    last, *others = epilogue.terms
    best = None if others else (last, epilogue.copy())
    waiting = {user for start in epilogue.terms for user in epilogue.users[start]}
    while None not in waiting and not rounds(last):
        last = min((node for node in waiting if node), key=ranks.__getitem__)
        if not epilogue.add(last):
            break
        waiting.remove(last)
        if not waiting and _is_worth_storing(last, epilogue.users):
            best = last, epilogue.copy()
        waiting |= epilogue.users[last]
    return best
