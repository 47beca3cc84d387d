"""The arithmetic of sizes: fixed ones, those known only at run time, and the sums and products of both."""

import math
import numbers
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeAlias

from cutlass_gen.core.checks import whole_number
from cutlass_gen.core.errors import InputError
from cutlass_gen.core.names import parameter_name

LARGEST_DIM = 2**31 - 1

# An int, a Dim or a Polynomial. Configurations and cost models only ever meet ints, so a union would just hide that.
Size: TypeAlias = Any
# Each product of dimensions, in the order of their names, with its coefficient.
_Terms = Mapping[tuple["Dim", ...], int]

_MOST_CORNER_DIMS = 8


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def even_part(length: int, most: int) -> int:
    """The shortest part of which as few cover the length as of `most`."""
    return ceil_div(length, ceil_div(length, most))


class Symbolic:
    @property
    def terms(self) -> _Terms:
        raise NotImplementedError

    def __add__(self, other: Size) -> Size:
        if not is_size(other):
            return NotImplemented
        total = Counter(self.terms)
        total.update(_terms_of(other))
        return _simplest(total)

    def __mul__(self, other: Size) -> Size:
        if not is_size(other):
            return NotImplemented
        total = Counter[tuple[Dim, ...]]()
        for left, left_factor in self.terms.items():
            for right, right_factor in _terms_of(other).items():
                total[tuple(sorted(left + right, key=lambda dim: dim.name))] += left_factor * right_factor
        return _simplest(total)

    def __sub__(self, other: Size) -> Size:
        return self + -other if is_size(other) else NotImplemented

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __neg__(self) -> Size:
        return -1 * self

    def __floordiv__(self, other: Size) -> Size:
        if not is_size(other) or (quotient := exact_quotient(self, other)) is None:
            raise InputError(f"size: {expression(self)} is not always a multiple of {other}")
        return quotient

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
        object.__setattr__(self, "low", whole_number(f"{self.name}: low", self.low, 0, LARGEST_DIM))
        if self.high is not None:
            object.__setattr__(
                self, "high", whole_number(f"{self.name}: high", self.high, max(1, self.low), LARGEST_DIM)
            )

    @property
    def terms(self) -> _Terms:
        return {(self,): 1}

    @property
    def largest(self) -> int:
        return self.high or LARGEST_DIM

    @property
    def bounds(self) -> str:
        return "?" if (self.low, self.high) == (0, None) else f"{self.low}..{self.high or '?'}"

    def __str__(self) -> str:
        return f"{self.name}={self.bounds}"

    def _value(self, values: Mapping[str, Any]) -> Any:
        return values[self.name]

    def _in_c(self, suffix: str) -> str:
        return self.name + suffix


@dataclass(frozen=True, kw_only=True)
class PartCount(Dim):
    """How many parts of one length cover the Dim whose name and range it has."""

    part: int

    def _value(self, values: Mapping[str, Any]) -> Any:
        return parts_in(values[self.name], self.part)

    def _in_c(self, suffix: str) -> str:
        return f"(({self.name}{suffix} + {self.part - 1}) / {self.part})"

    def covered_by(self, count: Any) -> Any:
        """The largest size that has so many parts."""
        ends_early = self.largest % self.part and count == ceil_div(self.largest, self.part)
        return self.largest if ends_early else count * self.part


def parts_in(size: Size, part: int) -> Size:
    if isinstance(size, Dim) and part > 1:
        return PartCount(size.name, size.low, size.high, part=part)
    return size // part if isinstance(size, Symbolic) else ceil_div(size, part)


@dataclass(frozen=True)
class Polynomial(Symbolic):
    items: frozenset[tuple[tuple[Dim, ...], int]]

    @property
    def terms(self) -> _Terms:
        return dict(self.items)

    def __str__(self) -> str:
        return expression(self)


def is_size(value: object) -> bool:
    return isinstance(value, Symbolic | numbers.Integral)


def _terms_of(size: Size) -> _Terms:
    return size.terms if isinstance(size, Symbolic) else {(): int(size)}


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


def dims_in(*sizes: Size) -> tuple[Dim, ...]:
    """Once each, in order; those within one size by name."""
    each = (sorted({dim for dims in _terms_of(size) for dim in dims}, key=str) for size in sizes)
    return tuple(dict.fromkeys(dim for dims in each for dim in dims))


@lru_cache(maxsize=4096)
def bounds(size: Size) -> tuple[Any, Any]:
    """Limits that it never passes, which may be infinite. Exact for the usual sizes, which have no squares."""
    terms = _terms_of(size)
    if min(terms.values()) < 0 and len(dims := dims_in(size)) <= _MOST_CORNER_DIMS:
        linear = (dim for dim in dims if dim.high is not None and all(term.count(dim) < 2 for term in terms))
        if dim := next(linear, None):  # Then the extremes are at the ends of its range.
            others = {other.name: other for other in dims}
            ends = (evaluate(size, others | {dim.name: end}) for end in (dim.low, dim.high))
            lows, highs = zip(*map(bounds, ends), strict=True)
            return min(lows), max(highs)
    from_lows = _terms_of(evaluate(size, {dim.name: dim + dim.low for dim in dims_in(size)}))
    spans = {dim: math.inf if dim.high is None else dim.high - dim.low for dim in dims_in(size)}
    varying = ((factor, [spans[dim] for dim in dims]) for dims, factor in from_lows.items() if dims)
    swings = [factor * math.prod(own) for factor, own in varying if all(own)]
    start = from_lows.get((), 0)
    return start + sum(min(swing, 0) for swing in swings), start + sum(max(swing, 0) for swing in swings)


def never_negative(size: Size) -> bool:
    return bool(bounds(size)[0] >= 0)


@lru_cache(maxsize=4096)
def exact_quotient(size: Size, divisor: Size) -> Size | None:
    """None unless the division is exact at every value of the dimensions."""

    def leading(of: Size) -> tuple[tuple[Dim, ...], int]:
        return min(_terms_of(of).items(), key=lambda term: (-len(term[0]), [dim.name for dim in term[0]]))

    quotient, (divisor_dims, divisor_factor) = 0, leading(divisor)
    while size != 0:
        dims, factor = leading(size)
        if divisor == 0 or factor % divisor_factor or Counter(divisor_dims) - Counter(dims):
            return None
        part = math.prod((Counter(dims) - Counter(divisor_dims)).elements(), start=factor // divisor_factor)
        quotient, size = quotient + part, size - part * divisor
    return quotient


def expression(size: Size, suffix: str = "") -> str:
    """In C, over the dimensions' names, each with `suffix`."""

    def product(dims: tuple[Dim, ...], factor: int) -> str:
        return " * ".join([*(dim._in_c(suffix) for dim in dims), *[str(factor)] * (factor != 1 or not dims)])

    terms = _terms_of(size).items()
    added = sorted((product(dims, factor) for dims, factor in terms if factor > 0), reverse=True)
    taken = sorted((product(dims, -factor) for dims, factor in terms if factor < 0), reverse=True)
    return " - ".join([" + ".join(added) or "0", *taken])


def evaluate(size: Size, values: Mapping[str, Any]) -> Any:
    return sum(factor * math.prod(dim._value(values) for dim in dims) for dims, factor in _terms_of(size).items())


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


def size_to_json(size: Size) -> list[list[Any]]:
    """Each term as its factor and the names of its dimensions."""
    return sorted(([factor, *(dim.name for dim in dims)] for dims, factor in _terms_of(size).items()), key=str)


def size_from_json(terms: Any, dims: Mapping[str, Dim]) -> Size:
    factors = (whole_number("factor", term[0], -(2**62), 2**62) for term in terms)
    return sum(math.prod((dims[name] for name in term[1:]), start=f) for f, term in zip(factors, terms, strict=True))
