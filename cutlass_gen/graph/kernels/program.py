"""A fused group as statements for one chunk of one row. The GPU and the CPU render the same ones."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cutlass_gen.core.sizes import Size, Symbolic, bounds, exact_quotient, expression, never_negative
from cutlass_gen.core.tensor import BOOL, DType
from cutlass_gen.expression.functions import ScalarFunction
from cutlass_gen.graph.access import CHUNK, LANE, ROW, Anchor, Domain, Position, Scope, input_position
from cutlass_gen.graph.indices import Atom, Index, Quotient, Remainder, Variable, Window, flatten, unravel, variable
from cutlass_gen.graph.nodes import (
    Apply,
    Arange,
    Argument,
    Cast,
    Concatenate,
    Fused,
    IndexCopy,
    Input,
    Narrow,
    Node,
    Number,
    Reduce,
    Scan,
    Scatter,
    Take,
    Top,
    View,
)

SIZE_SUFFIX = "_size"  # Keeps the names of users' ranges apart from a kernel's own.


@dataclass(frozen=True, eq=False)
class Line:
    """const <type> <name> = <code>;"""

    name: str
    type: str
    code: str
    level: int  # The innermost variable that it depends on.
    phase: int  # How many passes over the row must come first.
    needs: tuple["Line", ...]
    loaded_bytes: int = 0
    reducer: str | None = None  # If set, `code` is what it takes in for each element.

    @property
    def is_within_pass(self) -> bool:
        """Whether neighbouring threads reduce it as they go: a segment's, or running sums."""
        return self.reducer is not None and self.level == CHUNK

    @property
    def is_scan(self) -> bool:
        return (self.reducer or "").startswith("Cumsum")


@dataclass(frozen=True)
class Access:
    tensor: str
    dtype: DType
    offset: Index
    code: str  # Of the offset; for a vector, of its first lane.
    is_vector: bool
    needs: tuple[Line, ...]


@dataclass(frozen=True)
class Store:
    access: Access
    value: Line
    scope: Scope
    guard: Line | None = None
    part: str | None = None  # Of a row's top few: "values" or "places".

    @property
    def per_row(self) -> bool:
        return self.scope == Scope.ROW

    @property
    def needs(self) -> list[Line]:
        return [self.value, *self.access.needs, *filter(None, [self.guard])]


# Asks for the lines of other nodes by yielding, so that long chains need no recursion.
_Request = Generator[tuple[Node, Position, Line | None], Line, Line]


def size_code(size: Size) -> str:
    """Safe as a factor."""
    code = expression(size, SIZE_SUFFIX)
    return f"({code})" if " " in code else code


def value_type(dtype: DType) -> str:
    """What a kernel computes in."""
    return "float" if dtype.is_float else "bool" if dtype == BOOL else "int64_t"


def literal(node: Number) -> str:
    if isinstance(node.value, Symbolic):
        return f"{value_type(node.dtype)}(int64_t({expression(node.value, SIZE_SUFFIX)}))"
    if not node.dtype.is_float:
        return "INT64_MIN" if node.value == -(2**63) else str(node.value).lower()
    with np.errstate(over="ignore"):
        number = np.float32(node.value)
    return {"nan": "NAN", "inf": "INFINITY", "-inf": "-INFINITY"}.get(str(number), f"{number!s}f")


def _is_inline(function: ScalarFunction) -> bool:
    return function.symbol is not None or function.kind == "choice"


def _application(node: Apply, names: Sequence[str]) -> str:
    function, is_float = node.function, node.inputs[-1].dtype.is_float
    if _is_inline(function):
        code = function.fast.translate(dict(zip(map(ord, function.parameters), names, strict=True)))
    else:
        code = f"{'real' if is_float else 'whole'}::{function.name}({', '.join(names)})"
    return f"{node.dtype.cuda}({code})" if node.dtype.is_integer else code  # Wraps round, as in NumPy.


class Program:
    """Without a reduction, the rows are the flattened elements, cut anywhere."""

    def __init__(self, group: Fused, vector: int, rows: Size, columns: Size) -> None:
        self.vector = vector
        self.lines: list[Line] = []
        self.loads: list[Access] = []
        self.functions: dict[tuple[ScalarFunction, bool], None] = {}  # Each with whether it is applied to floats.
        self._known: dict[object, Line] = {}
        self._atoms: dict[Atom, Line] = {}
        self._lane = variable("lane", LANE, vector)
        chunks = exact_quotient(columns, vector)
        column = variable("chunk", CHUNK, columns if chunks is None else chunks) * vector + self._lane
        self.domain = Domain(rows, columns, variable("row", ROW, rows), column)
        self._anchors: dict[Node, Anchor] = {}
        for node in group.body:
            if anchored := [each for each in node.inputs if each in self._anchors]:
                self._anchors[node] = self._anchors[anchored[0]].after(node)
            elif isinstance(node, Reduce):
                self._anchors[node] = self.domain.first_anchor(node)
        self._compared = group.compared
        self.stores = [self._store(f"out{index}", node) for index, node in enumerate(group.results)]

    def _scatter(self, tensor: str, node: Scatter, position: Position) -> Store:
        value, place, mask = (self._evaluate(each, position) for each in node.inputs)
        found = self._line("i", "Index", f"Index({place.name})", [place])
        self._atoms[atom := Atom(node.size, frozenset([found.level]))] = found
        return Store(self._access(tensor, node, (Index.of(atom),)), value, Scope.ELEMENT, mask)

    def _index_copy(self, tensor: str, node: IndexCopy, position: Position) -> Store:
        place, value = (self._evaluate(each, position) for each in node.inputs[1:])
        extent = node.shape[node.axis]
        inside = self._line("ok", "bool", f"uint64_t({place.name}) < uint64_t({size_code(extent)})", [place])
        found = self._line("i", "Index", f"Index({place.name})", [place])
        self._atoms[atom := Atom(extent, frozenset([found.level]))] = found
        slot = (*position[: node.axis], Index.of(atom), *position[node.axis + 1 :])
        return Store(self._access(tensor, node, slot, by_lane=inside.level == LANE), value, Scope.ELEMENT, inside)

    def _store(self, tensor: str, node: Node) -> Store:
        domain, shape = self.domain, node.computed_shape
        if anchor := self._anchors.get(node):
            position = anchor.position
        elif first := next((each for each in self._anchors if isinstance(each, Reduce)), None):
            position = unravel(flatten(domain.reduced_position(first), first.inputs[0].shape), shape)
        else:
            position = unravel(domain.row * domain.columns + domain.column, shape)
        if isinstance(node, Scatter):
            return self._scatter(tensor, node, position)
        if isinstance(node, IndexCopy):
            return self._index_copy(tensor, node, position)
        value = self._evaluate(node.inputs[0] if isinstance(node, Cast) else node, position)  # Storing converts too.
        if isinstance(node, Top):
            part = "places" if node.of_indices else "values"
            return Store(self._access(tensor, node, position), value, Scope.ROW, part=part)
        return Store(self._access(tensor, node, position), value, anchor.scope if anchor else Scope.ELEMENT)

    def _evaluate(self, root: Node, position: Position) -> Line:
        stack: list[tuple[object, _Request]] = []
        wanted: Any = root, position, None
        answer: Any = None
        while wanted or stack:
            if wanted:
                key = wanted[0] if wanted[0] in self._anchors else wanted
                if (answer := self._known.get(key)) is None:
                    stack.append((key, self._compute(*wanted)))
            try:
                wanted = stack[-1][1].send(answer) if stack else None
            except StopIteration as done:
                answer = self._known[stack.pop()[0]] = done.value
                wanted = None
        assert isinstance(answer, Line)
        return answer

    def _line(self, prefix: str, type_: str, code: str, needs: Sequence[Line], levels: Any = (), **more: Any) -> Line:
        level = max([ROW, *levels, *(line.level for line in needs)])
        fields: dict[str, Any] = {"level": level, "phase": max((line.phase for line in needs), default=0)} | more
        if (line := self._known.get((type_, code, more.get("reducer"), fields["level"]))) is None:
            line = Line(f"{prefix}{len(self.lines)}", type_, code, needs=tuple(needs), **fields)
            self._known[type_, code, line.reducer, line.level] = line
            self.lines.append(line)
        return line

    # ---- Indices ----

    def _index(self, index: Index) -> tuple[str, list[Line]]:
        """Its code, and the lines that this names."""
        terms, needs = [], []
        for atom, factor in index.terms.items():
            if atom not in self._atoms and isinstance(atom, Variable):
                name = atom.name
            else:
                needs.append(self._atoms.get(atom) or self._define(atom))
                name = needs[-1].name
            sign, size = ("-", -factor) if never_negative(-factor) else ("+", factor)
            terms.append(f"{sign} {name}" if size == 1 else f"{sign} {name} * {size_code(size)}")
        if index.constant != 0 or not terms:
            is_taken = index.constant != 0 and never_negative(-index.constant)
            terms.append(f"- {size_code(-index.constant)}" if is_taken else f"+ {size_code(index.constant)}")
        return " ".join(sorted(terms, key=lambda term: term[0])).removeprefix("+ "), needs

    def _define(self, atom: Atom) -> Line:
        if isinstance(atom, Window):
            code, needs = self._index(atom.position)
        else:
            division = atom.quotient if isinstance(atom, Remainder) else atom
            assert isinstance(division, Quotient)
            (code, needs), divisor = self._index(division.dividend), size_code(division.divisor)
            if bounds(division.divisor)[0] < 1:  # Then nothing uses the result, but dividing by 0 may still trap.
                divisor = f"({divisor} ? {divisor} : 1)"
            code = f"{f'({code})' if ' ' in code else code} {'/' if atom is division else '%'} {divisor}"
        self._atoms[atom] = self._line("i", "Index", code, needs, atom.levels)
        return self._atoms[atom]

    def _access(self, tensor: str, node: Node, position: Position, by_lane: bool = False) -> Access:
        offset = flatten(position, node.shape)
        vectors, rest = offset.split(self.vector)
        is_vector = self.vector > 1 and not by_lane and rest == self._lane and LANE not in vectors.levels
        code, needs = self._index(vectors * self.vector if is_vector else offset)
        return Access(tensor, node.dtype, offset, code, is_vector, tuple(needs))

    def _narrowed(self, guard: Line | None, index: Line, extent: Size) -> Line:
        """Indices are unsigned, so this also catches those below 0."""
        test = f"{index.name} < {size_code(extent)}"
        return self._line("ok", "bool", *((f"{guard.name} && {test}", [guard, index]) if guard else (test, [index])))

    # ---- Values ----

    def _load(self, node: Input, position: Position, guard: Line | None) -> Line:
        access, guards = self._access(node.name, node, position), [guard] if guard else []
        self.loads.append(access)
        stored, levels = node.dtype.cuda, access.offset.levels
        if is_vector := access.is_vector and not (guard and guard.level == LANE):
            stored, code = f"Vector<{stored}, {self.vector}>", f"load<{self.vector}>({node.name} + ({access.code}))"
            needs, levels = list(access.needs), levels - {LANE}
        else:
            offset, needs = self._index(access.offset)
            code = f"{node.name}[{offset}]"
        code = f"{guard.name} ? {code} : {stored}()" if guard else code
        size = node.dtype.bytes_for(self.vector if is_vector else 1)
        raw = self._line(f"{node.name}_raw", stored, code, needs + guards, levels, loaded_bytes=size)
        element, type_ = f"{raw.name}.at[lane]" if is_vector else raw.name, value_type(node.dtype)
        return self._line(f"{node.name}_", type_, f"{type_}({element})", [raw], [LANE] * is_vector)

    def _concatenate(self, node: Concatenate, position: Position, guard: Line | None) -> _Request:
        start, result = 0, None
        for part in node.inputs:
            atom, along = position[node.axis].window(start, part.shape[node.axis])
            inside = self._narrowed(guard, self._define(atom), atom.extent)
            value = yield part, (*position[: node.axis], along, *position[node.axis + 1 :]), inside
            choice = f"{inside.name} ? {value.name} : {result.name}" if result else None
            result = self._line("joined_", value.type, choice, [inside, value, result]) if choice and result else value
            start += part.shape[node.axis]
        assert result
        return result

    def _take(self, node: Take, position: Position, guard: Line | None) -> _Request:
        source, indices = node.inputs
        extent, end = source.shape[node.axis], node.axis + len(indices.shape)
        given = yield indices, position[node.axis : end], guard
        found = self._line("i", "Index", f"locate<Index>({given.name}, {size_code(extent)})", [given])
        inside, atom = self._narrowed(guard, found, extent), Atom(extent, frozenset([found.level]))
        self._atoms[atom] = found
        value = yield source, (*position[: node.axis], Index.of(atom), *position[end:]), inside
        return self._line("taken_", value.type, f"{inside.name} ? {value.name} : 0", [inside, value])

    def _reduce(self, node: Reduce, type_: str) -> _Request:
        (source,) = node.inputs
        anchor = self._anchors.get(source)
        position = anchor.position if anchor else self.domain.reduced_position(node)
        value = yield source, position, None
        code, needs = value.name, [value]
        of_source = "float" if source.dtype.is_float else "int64_t"
        if isinstance(node, Scan):
            lane, reducer = self._index(self._lane)[0], f"Cumsum<{of_source}, {self.vector}>"
            sums = self._line("cumsum_", "auto", f"{code}, {lane}", needs, level=CHUNK, reducer=reducer)
            return self._line("running_", type_, f"{sums.name}.at[{lane}]", [sums], self._lane.levels)
        reducer = f"{node.name.title()}<{of_source}>"
        if self._anchors[node].scope == Scope.SEGMENT:
            return self._line(f"{node.name}_", type_, code, needs, level=CHUNK, reducer=reducer)
        if node.name == "argmax" or isinstance(node, Top):
            place, more = self._index(flatten([position[a] for a in node.axes], [source.shape[a] for a in node.axes]))
            code, needs = f"{code}, {place}", needs + more
        if isinstance(node, Top):
            type_, reducer = "auto", f"Top<{of_source}, {node.shape[-1]}, {str(node.largest).lower()}>"
        return self._line(f"{node.name}_", type_, code, needs, level=ROW, phase=value.phase + 1, reducer=reducer)

    def _compute(self, node: Node, position: Position, guard: Line | None) -> _Request:
        """Memory is read only where `guard` holds."""
        if anchor := self._anchors.get(node):
            position = anchor.position
        type_ = value_type(node.dtype)
        match node:
            case Input():
                return self._load(node, position, guard)
            case Number():
                return self._line("number_", type_, node.name if isinstance(node, Argument) else literal(node), [])
            case Arange():
                return self._line("arange_", type_, *self._index(position[0]), position[0].levels)
            case View():
                return (yield node.inputs[0], position if anchor else input_position(node, position), guard)
            case Concatenate():
                return (yield from self._concatenate(node, position, guard))
            case Take():
                return (yield from self._take(node, position, guard))
            case Reduce():
                return (yield from self._reduce(node, type_))
        values = []
        for each in node.inputs:
            values.append((yield each, position, guard))
        if isinstance(node, Cast):
            is_exact = values[0].type == type_ and node.dtype.bits >= max(32, node.inputs[0].dtype.bits)
            if is_exact or isinstance(node, Narrow):
                return values[0]
            return self._line("cast_", type_, f"{type_}(convert<{node.dtype.cuda}>({values[0].name}))", values)
        assert isinstance(node, Apply)
        # Left alone, a compiler may fuse a product with an addition in only some passes. Then a row's maximum, taken
        # from its own element, would not leave 0.
        if node in self._compared and node.function.name == "multiply" and node.dtype.is_float:
            return self._line("multiply_", type_, f"__fmul_rn({values[0].name}, {values[1].name})", values)
        if not _is_inline(node.function):
            self.functions[node.function, node.inputs[-1].dtype.is_float] = None
        return self._line(f"{node.function.name}_", type_, _application(node, [value.name for value in values]), values)
