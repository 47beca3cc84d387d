"""The nodes of a graph. They are immutable, are equal only to themselves, and check nothing."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, dataclass_transform

from cutlass_gen.core.sizes import Size
from cutlass_gen.core.tensor import DType
from cutlass_gen.expression.functions import ScalarFunction
from cutlass_gen.ops.conv.description import Pair
from cutlass_gen.ops.operation import Operation

Shape = tuple[Size, ...]


@dataclass_transform(eq_default=False, frozen_default=True, field_specifiers=(field,))
class ByIdentity:
    """Each subclass is a frozen dataclass that is equal only to itself, so comparing never descends into a graph."""

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, eq=False, repr=False)(cls)


class Node(ByIdentity):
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
    def computed_shape(self) -> Shape:
        """Of the elements that a kernel which stores it has to compute."""
        return self.shape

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

    def without_reshapes(self) -> "Node":
        """The node whose memory holds this one's elements in the same order."""
        node = self
        while isinstance(node, Reshape):
            (node,) = node.inputs
        return node


# ---- Nodes that a fused kernel computes ----


class Number(Node):
    value: Any  # A number or a size, which fills the shape.

    @property
    def key(self) -> object:
        return super().key, str(self.value)  # 0.0 equals -0.0.


class Argument(Number):
    """A whole number that its kernel takes at each launch."""

    name: str

    @property
    def key(self) -> object:
        return type(self), self.shape, self.dtype, self.name


class Arange(Node):
    pass


class Apply(Node):
    function: ScalarFunction  # Its inputs all have its shape.


class Cast(Node):
    pass


class Narrow(Cast):
    """To a narrower float, which need be rounded only where it is stored, like any other result."""


class Move(Node):
    """Only index arithmetic."""


class View(Move):
    """Each element is one of its only input."""


class Reshape(View):
    pass


class Broadcast(View):
    pass


class Transpose(View):
    axes: tuple[int, ...]


class Slice(View):
    starts: tuple[Size, ...]
    steps: tuple[int, ...]


class Concatenate(Move):
    axis: int


class Take(Move):
    axis: int


class Reduce(Node):
    name: str
    axes: tuple[int, ...]  # They stay, with an extent of 1.


class Scan(Reduce):
    """The running sums along one axis, which keeps its extent."""


class Top(Reduce):
    """The first few of the last axis in sorted order, or their indices. Its name is "topk"."""

    largest: bool
    of_indices: bool


class Scatter(Reduce):
    """From values, places and a mask of one shape. Where the mask holds, the places name each element of it once."""

    is_order: bool  # The values are the indices along the last axis, so that it is a permutation.


class IndexCopy(Node):
    """Writes into the memory of its first input. The others have one shape: places along `axis`, and values."""

    axis: int

    @property
    def computed_shape(self) -> Shape:
        return self.inputs[2].shape


class Argsort(Node):
    """Along the last axis, and stable. Kept whole until the way to sort has been chosen."""

    descending: bool


class Softmax(Node):
    """Kept whole until attention has been looked for."""

    axis: int


# ---- Nodes that lie in memory, packed ----


class Stored(Node):
    pass


class Input(Stored):
    name: str
    writable: bool = False


class Weight(Input):
    source: Any = None  # A WeightSource.
    array: Any = None


class Folded(Stored):
    """Computed from weights and constants when the model is built."""

    origin: Node


class Written(Stored):
    """Its input, once that is in memory. No kernel computes across it."""

    is_target: bool = False  # Of an IndexCopy, whose kernel must not take it for a value that it reads.


class Constant(Stored):
    data: bytes


class Matmul(Stored):
    math: str | None  # Its inputs have its batch axes.


class DescribedProduct(Stored):
    """`G.gemm`. Its inputs are a as [m, k], b as its description has it, then those named in `others`."""

    others: tuple[str, ...]
    math: str | None


class Convolve(Stored):
    """Its inputs are NHWC images and OHWI weights."""

    stride: Pair
    padding: Pair
    dilation: Pair
    groups: int
    math: str | None


class Attend(Stored):
    """Its inputs are q, k and v as [batch, tokens, heads, width], then those named in `others` and `operands`.

    A paged cache has pages in place of the batch. With `lse`, its second `LaunchOutput` is that.
    """

    others: tuple[str, ...]
    operands: tuple[str, ...]  # Of the score, each as [batch, heads].
    scale: float | None = None
    causal: str | bool = False
    window: int | None = None
    longest: tuple[Size, Size] | None = None  # For packed or paged sequences: the most queries and keys of one.
    score: str | None = None
    lse: bool = False


class Offloaded(Stored):
    """Its value is the operation's first output. A `LaunchOutput` gives any other."""

    op: Operation
    offsets: tuple[Size, ...]  # Where each of its tensors starts within its input, in elements.
    sizes: tuple[Size, ...]  # Its size parameters.

    @property
    def types(self) -> list[tuple[Shape, DType]]:
        sizes = dict(zip(self.op.size_parameters, self.sizes, strict=True))
        others = [(tensor.at(sizes).shape, tensor.dtype) for tensor in self.op.signature.outputs[1:]]
        return [(self.shape, self.dtype), *others]


class Streamed(Offloaded):
    """A product of few rows with weights. Its kernel is generated, and takes on the launches around it."""


class Launch(Stored):
    """Has no value of its own: each `LaunchOutput` of it is one."""


class ExternalCall(Launch):
    function: str
    types: tuple[tuple[Shape, DType], ...]
    sizes: tuple[Size, ...]
    workspace: Size


class Sort(ExternalCall):
    """Calls the package's own argsort. Its sizes are the rows and their length."""


class Fused(Launch):
    parameters: tuple[Input, ...]  # What stands for each input within `results`.
    results: tuple[Node, ...]

    @property
    def body(self) -> list[Node]:
        return in_order(self.results)

    @property
    def arguments(self) -> list[Argument]:
        return [node for node in self.body if isinstance(node, Argument)]

    def structure(self, key_of: Callable[[Node], object] = lambda node: node.key) -> object:
        """Equal for kernels that do the same work."""
        numbers = {node: number for number, node in enumerate(self.body)}
        body = tuple((key_of(node), *map(numbers.get, node.inputs)) for node in numbers)
        return body, *map(numbers.get, self.results)

    @property
    def overwritten(self) -> dict[int, int]:
        """For each result that is written into an input: the places of both."""
        copies = ((place, own) for place, own in enumerate(self.results) if isinstance(own, IndexCopy))
        return {place: self.parameters.index(own.inputs[0]) for place, own in copies}

    @property
    def compared(self) -> set[Node]:
        """All that its maxima and minima depend on."""
        return set(in_order([node for node in self.body if isinstance(node, Reduce) and node.name != "sum"]))


class LaunchOutput(Stored):
    position: int


def underlying(node: Node) -> Node:
    """The node whose memory it is."""
    while isinstance(node, Reshape | Written):
        (node,) = node.inputs
    return node


def made_from(node: Node) -> tuple[Node, ...]:
    """Its inputs, also where it is computed beforehand."""
    return (node.origin,) if isinstance(node, Folded) else node.inputs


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
