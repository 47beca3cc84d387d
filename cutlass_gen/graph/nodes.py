"""The nodes of a graph. They are immutable, are equal only to themselves, and check nothing."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from cutlass_gen.core.sizes import Size
from cutlass_gen.core.tensor import DType
from cutlass_gen.expression.functions import ScalarFunction
from cutlass_gen.ops.conv.description import Pair
from cutlass_gen.ops.operation import Operation

Shape = tuple[Size, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    inputs: tuple["Node", ...]
    shape: Shape
    dtype: DType
    depth: int = field(init=False)  # Of the longest path from a leaf.

    def __post_init__(self) -> None:
        object.__setattr__(self, "depth", max((node.depth + 1 for node in self.inputs), default=0))

    @property
    def size(self) -> Size:
        return math.prod(self.shape)

    @property
    def details(self) -> dict[str, Any]:
        """The fields that its own class adds."""
        return {name: value for name, value in vars(self).items() if name not in Node.__dataclass_fields__}

    @property
    def key(self) -> object:
        """Two nodes with equal keys and the same inputs compute the same."""
        return type(self), self.shape, self.dtype, tuple(self.details.values())

    def with_inputs(self, inputs: Iterable["Node"]) -> Self:
        inputs = tuple(inputs)
        return self if inputs == self.inputs else dataclasses.replace(self, inputs=inputs)


# ---- Nodes that a fused kernel computes ----


@dataclass(frozen=True, eq=False, repr=False)
class Number(Node):
    value: Any  # A number or a size, which fills the shape.

    @property
    def key(self) -> object:
        return super().key, str(self.value)  # 0.0 equals -0.0.


class Arange(Node):
    pass


@dataclass(frozen=True, eq=False, repr=False)
class Apply(Node):
    function: ScalarFunction  # Its inputs all have its shape.


class Cast(Node):
    pass


class Move(Node):
    """Only index arithmetic."""


class View(Move):
    """Each element is one of its only input."""


class Reshape(View):
    pass


class Broadcast(View):
    pass


@dataclass(frozen=True, eq=False, repr=False)
class Transpose(View):
    axes: tuple[int, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Slice(View):
    starts: tuple[Size, ...]
    steps: tuple[int, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Concatenate(Move):
    axis: int


@dataclass(frozen=True, eq=False, repr=False)
class Take(Move):
    axis: int


@dataclass(frozen=True, eq=False, repr=False)
class Reduce(Node):
    name: str
    axes: tuple[int, ...]  # They stay, with an extent of 1.


@dataclass(frozen=True, eq=False, repr=False)
class Softmax(Node):
    """Kept whole until attention has been looked for."""

    axis: int


# ---- Nodes that lie in memory, packed ----


class Stored(Node):
    pass


@dataclass(frozen=True, eq=False, repr=False)
class Input(Stored):
    name: str
    writable: bool = False


@dataclass(frozen=True, eq=False, repr=False)
class Constant(Stored):
    data: bytes


@dataclass(frozen=True, eq=False, repr=False)
class Matmul(Stored):
    math: str | None  # Its inputs have its batch axes.


@dataclass(frozen=True, eq=False, repr=False)
class Convolve(Stored):
    """Its inputs are NHWC images and OHWI weights."""

    stride: Pair
    padding: Pair
    dilation: Pair
    math: str | None


@dataclass(frozen=True, eq=False, repr=False)
class Attend(Stored):
    """Its inputs are q, k and v as [batch, tokens, heads, width], then the tensors named in `others`."""

    others: tuple[str, ...]
    scale: float | None = None
    causal: str | bool = False
    window: int | None = None
    longest: tuple[Size, Size] | None = None  # For packed sequences: the most queries and keys of one.


@dataclass(frozen=True, eq=False, repr=False)
class Offloaded(Stored):
    op: Operation
    offsets: tuple[Size, ...]  # Where each of its tensors starts within its input, in elements.
    sizes: tuple[Size, ...]  # Its size parameters.


class Launch(Stored):
    """Has no value of its own: each `LaunchOutput` of it is one."""


@dataclass(frozen=True, eq=False, repr=False)
class ExternalCall(Launch):
    function: str
    types: tuple[tuple[Shape, DType], ...]
    sizes: tuple[Size, ...]
    workspace: Size


@dataclass(frozen=True, eq=False, repr=False)
class Fused(Launch):
    parameters: tuple[Input, ...]  # What stands for each input within `results`.
    results: tuple[Node, ...]


@dataclass(frozen=True, eq=False, repr=False)
class LaunchOutput(Stored):
    position: int


def without_reshapes(node: Node) -> Node:
    """The node whose memory holds this one's elements in the same order."""
    while isinstance(node, Reshape):
        (node,) = node.inputs
    return node


def in_order(
    roots: Sequence[Node], inputs_of: Callable[[Node], Sequence[Node]] = lambda node: node.inputs
) -> list[Node]:
    """All that the roots need, inputs first. Shallow inputs come last, which keeps their lives short."""
    done: dict[Node, None] = {}
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            done[node] = None
        elif node not in done:
            stack.append((node, True))
            deepest_first = sorted(inputs_of(node), key=lambda each: -each.depth)
            stack += ((each, False) for each in reversed(deepest_first))
    return list(done)
