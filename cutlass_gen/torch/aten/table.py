"""What the rows of the table have in common."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from cutlass_gen import graph as G
from cutlass_gen.core.errors import InputError
from cutlass_gen.core.sizes import Size, dims_in, expression
from cutlass_gen.graph import arithmetic
from cutlass_gen.graph.nodes import Shape
from cutlass_gen.graph.value import derived, node_of


class Out(NamedTuple):
    """An operator's first result, as PyTorch has worked it out."""

    shape: Shape
    dtype: str


# It takes an Out, then all arguments in the order of the operator's schema. An InputError says why it cannot.
# Of several results, it leaves out those that it cannot give.
Converter = Callable[..., Any]
_AnyConverter = TypeVar("_AnyConverter", bound=Converter)
CONVERTERS: dict[str, Converter] = {}


def converts(*names: str, library: str = "aten") -> Callable[[_AnyConverter], _AnyConverter]:
    """Each name is an overload such as `sum.dim_IntList`, or an operator's default one."""

    def register(converter: _AnyConverter) -> _AnyConverter:
        CONVERTERS.update({f"{library}.{name}" + ".default" * ("." not in name): converter for name in names})
        return converter

    return register


def table(rows: dict[str, Converter]) -> None:
    for names, converter in rows.items():
        converts(*names.split())(converter)


def is_float(dtype: str) -> bool:
    return arithmetic.read_dtype("dtype", dtype).is_float


def typed(x: Any, dtype: str) -> G.Value:
    """A tensor or a number. Like a fused kernel, it rounds only where it is stored."""
    if not isinstance(x, G.Value):
        return G.full((), x, dtype)
    return derived(arithmetic.narrow(node_of(x), arithmetic.read_dtype("dtype", dtype)), x)


def wide(x: G.Value) -> G.Value:
    return x.astype("float32")


def with_an_axis(x: G.Value) -> G.Value:
    return x if x.ndim else x[None]


def per_axis(given: Any, count: int) -> list[Any]:
    """One value may stand for all axes."""
    listed = list(given) if isinstance(given, Sequence) else [given]
    return listed * (count // len(listed))


def along(x: G.Value, axis: int, part: Any) -> G.Value:
    return x[(*[slice(None)] * (axis % x.ndim), part)]


def on_axis(x: Any, axis: int, rank: int) -> G.Value:
    """A vector, shaped to broadcast along that axis."""
    return G.reshape(x, [-1 if own == axis % rank else 1 for own in range(rank)])


def fixed(what: str, size: Size) -> int:
    if dims := dims_in(size):
        raise InputError(f"{what} must be fixed, but is {expression(size)}; export {dims[0].name} as a static size")
    return int(size)


def refuse(is_wanted: object, what: str) -> None:
    if is_wanted:
        raise InputError(f"not with {what}")
