"""What users hold while they build a graph: a node, with NumPy's operators."""

import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from cutlass_gen.core.checks import flag
from cutlass_gen.core.errors import InputError
from cutlass_gen.core.sizes import Symbolic
from cutlass_gen.core.tensor import FLOAT8, FLOAT32, GRAPH_DTYPES, INT32, INT64, UINT8, DType
from cutlass_gen.graph import arithmetic, ordering, products, shapes
from cutlass_gen.graph.arithmetic import Operand
from cutlass_gen.graph.nodes import Node, Shape


def _type_of_scalar(scalar: np.generic) -> DType:
    """Its own, or the narrowest of a graph's types that holds it."""
    if own := next((own for own in GRAPH_DTYPES if own.numpy == scalar.dtype and own not in (FLOAT8, UINT8)), None):
        return own
    return FLOAT32 if scalar.dtype.kind not in "iu" else INT32 if scalar.itemsize < 4 else INT64


def operand_of(given: object) -> Operand:
    """As in NumPy, its scalars have a type, and Python's numbers adapt to the tensors beside them."""
    if isinstance(given, Value):
        return given._node
    if isinstance(given, np.generic) and isinstance(given.item(), numbers.Real):
        return arithmetic.rounded(given.item(), (), _type_of_scalar(given))
    return given if isinstance(given, numbers.Real | Symbolic) else arithmetic.constant(given)


def node_of(given: object) -> Node:
    operand = operand_of(given)
    return operand if isinstance(operand, Node) else arithmetic.filled(operand, (), arithmetic.common_type([operand]))


def derived(node: Node, *sources: object) -> "Value":
    """The value of a node that was built from `sources`."""
    owners = {source._owner for source in sources if isinstance(source, Value)} - {None}
    if len(owners) > 1:
        raise InputError("operand: the values belong to different graphs")
    return Value(node, next(iter(owners), None), _type_without_scalars(node, sources))


def _type_without_scalars(node: Node, sources: Sequence[object]) -> DType:
    tensors = [source for source in sources if isinstance(source, Value | np.ndarray)]
    types = {source._narrow_type if isinstance(source, Value) else node.dtype for source in tensors}
    alike = [
        dtype for dtype in types if (dtype.is_float, dtype.is_integer) == (node.dtype.is_float, node.dtype.is_integer)
    ]
    is_widened = any(
        isinstance(source, np.generic) or (isinstance(source, Value) and source._narrow_type != source._node.dtype)
        for source in sources
    )
    return alike[0] if is_widened and len(alike) == 1 else node.dtype


def nodes_of_one_type(*operands: object) -> list[Node]:
    """For what needs one type: where they differ only by what NumPy scalars have widened, that is narrowed again.

    So `softmax(q @ k.mT / np.sqrt(d)) @ v` is a product of 16-bit values.
    """
    nodes = list(map(node_of, operands))
    narrow = {
        own._narrow_type if isinstance(own, Value) else node.dtype for own, node in zip(operands, nodes, strict=True)
    }
    if len(narrow) == 1 and len({node.dtype for node in nodes}) > 1:
        return [arithmetic.cast(node, *narrow) for node in nodes]
    return nodes


def elementwise(name: str, *operands: object) -> "Value":
    given = map(operand_of, operands)
    return derived(arithmetic.power(*given) if name == "power" else arithmetic.apply(name, *given), *operands)


def reduced(name: str, x: object, axis: object, keepdims: bool) -> "Value":
    node = node_of(x)
    if name == "argmax" and isinstance(axis, tuple | list):
        raise InputError("argmax: takes one axis, or none")
    axes = tuple(sorted(shapes.read_axes(name, axis, len(node.shape))))
    result = arithmetic.reduce(name, node, axes)
    return derived(result if keepdims else shapes.squeeze(result, axes), x)


def unary(name: str) -> Callable[[object], "Value"]:
    return lambda x: elementwise(name, x)


def _operators(name: str) -> tuple[Callable[["Value", object], "Value"], ...]:
    return lambda self, other: elementwise(name, self, other), lambda self, other: elementwise(name, other, self)


class Value:
    """A tensor of a graph. It has a shape and a type, and no data."""

    __array_ufunc__ = None  # So that `array + value` comes here.

    def __init__(self, node: Node, owner: object, narrow_type: DType | None = None) -> None:
        self._node, self._owner = node, owner
        self._narrow_type = narrow_type or node.dtype  # What it would have if NumPy scalars were plain numbers.

    def __repr__(self) -> str:
        return f"<Value {self.dtype}{shapes.text(self.shape)}>"

    @property
    def shape(self) -> Shape:
        return self._node.shape

    @property
    def dtype(self) -> str:
        return self._node.dtype.name

    @property
    def ndim(self) -> int:
        return len(self.shape)

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("subtract")
    __mul__, __rmul__ = _operators("multiply")
    __truediv__, __rtruediv__ = _operators("divide")
    __pow__, __rpow__ = _operators("power")
    __lt__, __gt__ = _operators("less")
    __le__, __ge__ = _operators("less_equal")
    __eq__: Any = _operators("equal")[0]
    __ne__: Any = _operators("not_equal")[0]
    __floordiv__, __rfloordiv__ = _operators("floor_divide")
    __mod__, __rmod__ = _operators("remainder")
    __lshift__, __rlshift__ = _operators("left_shift")
    __rshift__, __rrshift__ = _operators("right_shift")
    __and__, __rand__ = _operators("bitwise_and")
    __or__, __ror__ = _operators("bitwise_or")
    __xor__, __rxor__ = _operators("bitwise_xor")
    __invert__ = unary("invert")
    __neg__, __abs__ = unary("negate"), unary("abs")
    __hash__ = object.__hash__

    def __matmul__(self, other: object) -> "Value":
        return derived(products.matmul(*nodes_of_one_type(self, other)), self, other)

    def __rmatmul__(self, other: object) -> "Value":
        return derived(products.matmul(*nodes_of_one_type(other, self)), self, other)

    def __bool__(self) -> bool:
        raise InputError("value: has no data while the graph is built, so it is neither true nor false; use where")

    def __getitem__(self, key: object) -> "Value":
        if isinstance(key, Value):
            return derived(shapes.take(self._node, key._node, shapes.read_axis("take", 0, self.ndim)), self, key)
        return derived(shapes.subscript(self._node, key), self)

    def __iter__(self) -> Iterator["Value"]:
        if not (self.shape and isinstance(self.shape[0], int)):
            raise InputError(f"value: cannot iterate over shape {shapes.text(self.shape)}")
        return (self[index] for index in range(self.shape[0]))

    def astype(self, dtype: object) -> "Value":
        return Value(arithmetic.cast(self._node, arithmetic.read_dtype("astype: dtype", dtype)), self._owner)

    def reshape(self, *shape: Any) -> "Value":
        return derived(shapes.reshape(self._node, shapes.as_tuple(shape[0]) if len(shape) == 1 else shape), self)

    def transpose(self, *axes: Any) -> "Value":
        given = axes[0] if len(axes) == 1 else axes or None
        order = shapes.read_axes("transpose", given, self.ndim)
        return derived(shapes.transpose(self._node, order[::-1] if given is None else order), self)

    def swapaxes(self, axis1: int, axis2: int) -> "Value":
        return derived(shapes.swap_axes(self._node, axis1, axis2), self)

    def squeeze(self, axis: object = None) -> "Value":
        ones = [axis for axis, extent in enumerate(self.shape) if extent == 1]
        axes = shapes.read_axes("squeeze", ones if axis is None else axis, self.ndim)
        return derived(shapes.squeeze(self._node, axes), self)

    @property
    def T(self) -> "Value":
        return self.transpose()

    @property
    def mT(self) -> "Value":
        return self.swapaxes(-1, -2)

    def sum(self, axis: object = None, *, keepdims: bool = False) -> "Value":
        return reduced("sum", self, axis, keepdims)

    def mean(self, axis: object = None, *, keepdims: bool = False) -> "Value":
        return reduced("mean", self, axis, keepdims)

    def max(self, axis: object = None, *, keepdims: bool = False) -> "Value":
        return reduced("max", self, axis, keepdims)

    def min(self, axis: object = None, *, keepdims: bool = False) -> "Value":
        return reduced("min", self, axis, keepdims)

    def argmax(self, axis: int | None = None, *, keepdims: bool = False) -> "Value":
        return reduced("argmax", self, axis, keepdims)

    def _along(self, function: str, axis: object) -> tuple[Node, int]:
        """Without an axis, it is flattened."""
        node = shapes.reshape(self._node, (-1,)) if axis is None else self._node
        return node, shapes.read_axis(function, 0 if axis is None else axis, len(node.shape))

    def cumsum(self, axis: int | None = None, dtype: object = None) -> "Value":
        if dtype is not None:
            return self.astype(dtype).cumsum(axis).astype(dtype)
        return derived(ordering.cumsum(*self._along("cumsum", axis)), self)

    def argsort(self, axis: int | None = -1, *, descending: bool = False, stable: bool = True) -> "Value":
        """It is stable whatever `stable` says."""
        return derived(ordering.argsort(*self._along("argsort", axis), flag("argsort: descending", descending)), self)
