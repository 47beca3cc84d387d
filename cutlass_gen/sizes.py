"""Sizes that are known only at run time, and the sums and products of them that make up shapes and strides."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from cutlass_gen.errors import InputError
from cutlass_gen.names import parameter_name
from cutlass_gen.values import whole_number

# An int, a Dim or a Polynomial. Kernel forms and cost models only ever meet ints, so a union would just hide that.
Size: TypeAlias = Any
# Each product of dimensions, in the order of their names, with its coefficient.
_Terms = Mapping[tuple["Dim", ...], int]


class Symbolic:
    @property
    def terms(self) -> _Terms:
        raise NotImplementedError

    def __add__(self, other: Size) -> Size:
        total = Counter(self.terms)
        total.update(_terms_of(other))
        return _simplest(total)

    def __mul__(self, other: Size) -> Size:
        total = Counter[tuple[Dim, ...]]()
        for left, left_factor in self.terms.items():
            for right, right_factor in _terms_of(other).items():
                total[tuple(sorted(left + right, key=lambda dim: dim.name))] += left_factor * right_factor
        return _simplest(total)

    def __sub__(self, other: Size) -> Size:
        return self + -1 * other

    __radd__ = __add__
    __rmul__ = __mul__


@dataclass(frozen=True)
class Dim(Symbolic):
    """A size given at each call, from `low` to `high`, both included. Without `high` it is any size."""

    name: str
    low: int = 0
    high: int | None = None

    def __post_init__(self) -> None:
        parameter_name("name", self.name)
        object.__setattr__(self, "low", whole_number(f"{self.name}: low", self.low, 0, 2**31 - 1))
        if self.high is not None:
            object.__setattr__(self, "high", whole_number(f"{self.name}: high", self.high, max(1, self.low), 2**31 - 1))

    @property
    def terms(self) -> _Terms:
        return {(self,): 1}

    @property
    def bounds(self) -> str:
        return "?" if (self.low, self.high) == (0, None) else f"{self.low}..{self.high or '?'}"

    def __str__(self) -> str:
        return f"{self.name}={self.bounds}"


@dataclass(frozen=True)
class Polynomial(Symbolic):
    items: frozenset[tuple[tuple[Dim, ...], int]]

    @property
    def terms(self) -> _Terms:
        return dict(self.items)

    def __str__(self) -> str:
        return expression(self)


def _terms_of(size: Size) -> _Terms:
    return size.terms if isinstance(size, Symbolic) else {(): size}


def _simplest(terms: _Terms) -> Size:
    match [(dims, factor) for dims, factor in terms.items() if factor]:
        case []:
            return 0
        case [((), number)]:
            return number
        case [((dim,), 1)]:
            return dim
        case items:
            return Polynomial(frozenset(items))


def expression(size: Size) -> str:
    """In C, over the dimensions' names."""
    products = (
        " * ".join([*(dim.name for dim in dims), *[str(factor)] * (factor != 1 or not dims)])
        for dims, factor in _terms_of(size).items()
    )
    return " + ".join(sorted(products, reverse=True))


def evaluate(size: Size, values: Mapping[str, Any]) -> Any:
    return sum(factor * math.prod(values[dim.name] for dim in dims) for dims, factor in _terms_of(size).items())


def read_size(field: str, value: object, largest: int) -> Size:
    """A whole number, a Dim, or one in text: "tokens=1..8192", "1..8192", "tokens=?" or "?"."""
    if isinstance(value, str):
        match = re.fullmatch(r"(?:([^=]*)=)?(?:\?|([0-9]{1,20})\.\.(?:\?|([0-9]{1,20})))", value.replace(" ", ""))
        if not match:
            raise InputError(f"{field}: expected a whole number, a range such as tokens=1..8192, or ?, got {value!r}")
        try:
            value = Dim(match[1] or field, int(match[2] or 0), int(match[3]) if match[3] else None)
        except InputError as error:
            raise InputError(f"{field}: {error}") from None
    if not isinstance(value, Dim):
        return whole_number(field, value, 0, largest)
    whole_number(field, value.high or value.low, 0, largest)
    return value


def describe(field: str, size: Size) -> str:
    return f"{field}={size.bounds if isinstance(size, Dim) and size.name == field else size}"
