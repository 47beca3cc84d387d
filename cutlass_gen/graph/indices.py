"""Index arithmetic that stays simple enough to show which accesses are strided, contiguous and aligned."""

import math
import weakref
from collections.abc import Iterable, Sequence
from functools import cached_property

from cutlass_gen.core.sizes import Size, ceil_div, exact_quotient, never_negative
from cutlass_gen.graph.nodes import ByIdentity


class Atom(ByIdentity):
    """A whole number from 0 to below `extent`, where that is known."""

    extent: Size | None
    levels: frozenset[int]  # One for each variable that it depends on.


class Variable(Atom):
    name: str


class Quotient(Atom):
    dividend: "Index"
    divisor: Size

    @cached_property
    def remainder(self) -> "Remainder":
        return Remainder(self.divisor, self.levels, self)


class Remainder(Atom):
    quotient: Quotient


class Window(Atom):
    """It is within its extent only where a test has found it so."""

    position: "Index"


class Index:
    """A sum of multiples of atoms, and a constant."""

    def __init__(self, terms: Iterable[tuple[Atom, Size]] = (), constant: Size = 0) -> None:
        totals: dict[Atom, Size] = {}
        for atom, factor in terms:
            totals[atom] = totals.get(atom, 0) + factor
        self.terms = {atom: factor for atom, factor in totals.items() if factor != 0}
        self.constant = constant
        self._key = frozenset(self.terms.items()), constant

    @classmethod
    def of(cls, atom: Atom) -> "Index":
        return cls([(atom, 1)])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __add__(self, other: "Index | Size") -> "Index":
        other = other if isinstance(other, Index) else Index((), other)
        return Index([*self.terms.items(), *other.terms.items()], self.constant + other.constant)

    def __mul__(self, size: Size) -> "Index":
        return Index(((atom, factor * size) for atom, factor in self.terms.items()), self.constant * size)

    @property
    def levels(self) -> frozenset[int]:
        return frozenset().union(*(atom.levels for atom in self.terms))

    @cached_property
    def limits(self) -> tuple[Size, Size] | None:
        """Its lowest and highest values, if they are known."""
        lowest = highest = self.constant
        for atom, factor in self.terms.items():
            if atom.extent is None or not (never_negative(factor) or never_negative(-factor)):
                return None
            if never_negative(factor):
                highest += factor * (atom.extent - 1)
            else:
                lowest += factor * (atom.extent - 1)
        return lowest, highest

    def is_within(self, extent: Size) -> bool:
        return (
            self.limits is not None and never_negative(self.limits[0]) and never_negative(extent - 1 - self.limits[1])
        )

    def split(self, unit: Size) -> tuple["Index", "Index"]:
        """As `units * unit + rest`."""
        quotients = {atom: exact_quotient(factor, unit) for atom, factor in self.terms.items()}
        are_numbers = isinstance(self.constant, int) and isinstance(unit, int)
        whole = self.constant // unit if are_numbers else exact_quotient(self.constant, unit) or 0
        units = Index(((atom, factor) for atom, factor in quotients.items() if factor is not None), whole)
        return units, self + units * -unit

    def coarsened(self, *multiples: Size) -> tuple["Index", Size, "Index"] | None:
        """As `units * unit + rest` with the rest under one unit, for a unit that divides all the `multiples`."""
        for unit in (factor for factor in self.terms.values() if never_negative(factor - 2)):
            if all(exact_quotient(multiple, unit) is not None for multiple in multiples):
                units, rest = self.split(unit)
                if rest.is_within(unit):
                    return units, unit, rest
        return None

    def window(self, start: Size, length: Size) -> tuple[Window, "Index"]:
        """What to test for whether it lies in a span, and its place there."""
        units, unit, fine = self.coarsened(start, length) or (self, 1, ZERO)
        atom = Window(exact_quotient(length, unit), units.levels, units + exact_quotient(-start, unit))
        return atom, Index.of(atom) * unit + fine


ZERO = Index()
_QUOTIENTS: weakref.WeakValueDictionary[tuple[Index, Size], Quotient] = weakref.WeakValueDictionary()


def variable(name: str, level: int, extent: Size) -> Index:
    return ZERO if extent == 1 else Index.of(Variable(extent, frozenset([level]), name))


def _quotient(dividend: Index, divisor: Size) -> Quotient:
    """Equal divisions give one atom, so that comparing indices never descends into them."""
    count = None if dividend.limits is None else dividend.limits[1] + 1
    if isinstance(count, int) and isinstance(divisor, int):
        count = ceil_div(count, divisor)
    elif count is not None:
        count = exact_quotient(count, divisor) or count
    return _QUOTIENTS.setdefault((dividend, divisor), Quotient(count, dividend.levels, dividend, divisor))


def divide(index: Index, divisor: Size) -> tuple[Index, Index]:
    """The quotient and the remainder of an index that is not negative."""
    whole, rest = index.split(divisor)
    if rest.is_within(divisor):
        return whole, rest
    if rest.limits is None or not never_negative(rest.limits[0]):
        whole, rest = ZERO, index
    if parts := rest.coarsened(divisor):
        units, unit, fine = parts
        quotient, remainder = divide(units, exact_quotient(divisor, unit))
        return whole + quotient, remainder * unit + fine
    atom = _quotient(rest, divisor)
    return whole + Index.of(atom), Index.of(atom.remainder)


def unravel(flat: Index, shape: Sequence[Size]) -> tuple[Index, ...]:
    index = [ZERO] * len(shape)
    if 0 not in shape and (axes := [axis for axis, extent in enumerate(shape) if extent != 1]):
        for axis in reversed(axes[1:]):
            flat, index[axis] = divide(flat, shape[axis])
        index[axes[0]] = flat
    return tuple(index)


def flatten(index: Sequence[Index], shape: Sequence[Size]) -> Index:
    """Puts quotients and their remainders together again."""
    flat = sum((own * math.prod(shape[axis + 1 :]) for axis, own in enumerate(index) if shape[axis] != 1), ZERO)
    while True:
        for atom, factor in flat.terms.items():
            if isinstance(atom, Remainder) and flat.terms.get(atom.quotient) == factor * atom.extent:
                flat += (atom.quotient.dividend + Index([(atom, -1), (atom.quotient, -atom.quotient.divisor)])) * factor
                break
        else:
            return flat
