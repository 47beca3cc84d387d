"""What every description of an operation provides to the rest of the pipeline."""

import dataclasses
from abc import ABCMeta, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from cutlass_gen.core.errors import InputError, not_one_of
from cutlass_gen.core.names import function_name
from cutlass_gen.core.signature import MAX_CALL_SIZE, Signature
from cutlass_gen.core.sizes import Dim, Size, Symbolic, evaluate, read_size
from cutlass_gen.core.tensor import Tensor

TYPICAL_LIMIT = 2**14  # Stands in for a size that has no bound.
Indices = dict[str, NDArray[np.int32]]


class DefaultName(str):
    """A name that the user did not choose, which a workload may therefore number."""


def _as_text(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: str(value) if isinstance(value, Symbolic) else value for name, value in fields.items()}


class _CheckedFields(ABCMeta):
    """Reports unknown and missing fields as InputError, where a dataclass would raise TypeError."""

    def missing_fields(cls, given: Collection[str]) -> list[str]:
        fields = dataclasses.fields(cls)  # type: ignore[arg-type]
        return [field.name for field in fields if field.name not in given and field.default is dataclasses.MISSING]

    def __call__(cls, /, *args: object, **given: object) -> Any:
        names = [field.name for field in dataclasses.fields(cls)]  # type: ignore[arg-type]
        if args:
            raise InputError(f"{cls.__name__} takes keyword arguments only: {', '.join(names)}")
        if unknown := [name for name in given if name not in names]:
            raise not_one_of("field", unknown[0], names)
        if missing := cls.missing_fields(given):
            raise InputError(f"{', '.join(missing)}: required by {cls.__name__}")
        return super().__call__(**given)


@dataclass(frozen=True, kw_only=True)
class Operation(metaclass=_CheckedFields):
    kind: ClassVar[str]  # The `op` field of a workload.
    family: ClassVar[str]  # Its folder under templates/.
    ranged_fields: ClassVar[tuple[str, ...]]  # Those that may be a Dim, in the order of the C parameters.
    largest_size: ClassVar[int]  # Of a Dim.
    always_stored: ClassVar[tuple[str, ...]] = ()  # Fields that released keys hold even at their defaults.

    name: str = DefaultName()

    def __post_init__(self) -> None:
        unnamed = self.name is None or isinstance(self.name, DefaultName)
        self._set("name", DefaultName(self.kind) if unnamed else function_name("name", self.name))

    def _set(self, field: str, value: object) -> None:
        object.__setattr__(self, field, value)

    def _read_sizes(self, largest_fixed: int) -> None:
        for field in self.ranged_fields:
            size = read_size(field, getattr(self, field), largest_fixed)
            self._set(field, read_size(field, size, self.largest_size) if isinstance(size, Dim) else size)

    def _check_dims(self) -> None:
        """Their names become parameters, beside the tensors and scalars."""
        taken = {"workspace", "workspace_bytes", "stream", *self.scalars, *(tensor.name for tensor in self.tensors)}

        def check_is_free(field: str, dim: Dim) -> None:
            if dim.name in taken:
                raise InputError(f"{field}: {dim.name!r} is already a parameter of the function; choose another name")

        # Those that the user named come last, and so take the blame.
        for field, dim in sorted(self.call_dims.items(), key=lambda item: item[0] != item[1].name):
            check_is_free(field, dim)
            taken.add(dim.name)
        for dim in self.dims:
            field = next(field for field in self.ranged_fields if getattr(self, field) == dim)
            if any(other.name == dim.name and other != dim for other in self.dims):
                raise InputError(f"{field}: {dim.name} is one size, but is given different ranges")
            check_is_free(field, dim)

    @cached_property
    def dims(self) -> tuple[Dim, ...]:
        """The sizes given at each call, once each. Everything that counts or estimates needs an operation without."""
        sizes = (getattr(self, field) for field in self.ranged_fields)
        return tuple(dict.fromkeys(size for size in sizes if isinstance(size, Dim)))

    @property
    def size_parameters(self) -> list[str]:
        return [dim.name for dim in self.signature.dims]

    @property
    def largest_sizes(self) -> tuple[int, ...]:
        return tuple(dim.high or self.largest_size for dim in self.dims)

    @cached_property
    def smallest_sizes(self) -> tuple[int, ...]:
        """That need a kernel: where a size of 0 empties the output, the function returns at once."""
        typical = self.typical_sizes(self.largest_sizes)
        zeroed = ((*typical[:index], 0, *typical[index + 1 :]) for index in range(len(typical)))
        return tuple(
            dim.low or int(self.at(sizes).output_size == 0) for dim, sizes in zip(self.dims, zeroed, strict=True)
        )

    def _at_largest(self, size: Size) -> int:
        return int(evaluate(size, {dim.name: high for dim, high in zip(self.dims, self.largest_sizes, strict=True)}))

    def _with_dims(self, replacements: Mapping[Dim, Size]) -> Self:
        sizes = {field: getattr(self, field) for field in self.ranged_fields}
        return dataclasses.replace(self, **{field: replacements.get(size, size) for field, size in sizes.items()})

    @cached_property
    def _fixed(self) -> dict[tuple[int, ...], Self]:
        return {(): self}

    def at(self, sizes: Sequence[int]) -> Self:
        """The operation with these sizes for its `dims`."""
        if (found := self._fixed.get(key := tuple(sizes))) is None:
            if len(self._fixed) > 1024:  # A server may meet every size of a wide range.
                self._fixed.clear()
            found = self._fixed[key] = self._with_dims(dict(zip(self.dims, key, strict=True)))
        return found

    def open_ends(self, upper: Sequence[int]) -> list[bool]:
        """For each size, whether it is the end of a ?."""
        ends = zip(self.dims, upper, self.largest_sizes, strict=True)
        return [dim.high is None and size == largest for dim, size, largest in ends]

    def typical_sizes(self, upper: Sequence[int]) -> tuple[int, ...]:
        """What stands for the sizes up to `upper`: nearly the largest, and aligned if they can be."""
        typical = []
        for dim, size, is_open in zip(self.dims, upper, self.open_ends(upper), strict=True):
            near = min(size, max(dim.low, TYPICAL_LIMIT)) if is_open else size
            typical.append(near - near % 8 if near - near % 8 >= max(dim.low, 8) else near)
        return tuple(typical)

    def typical_up_to(self, upper: Sequence[int]) -> Self:
        return self.at(self.typical_sizes(upper))

    @property
    def typical(self) -> Self:
        return self.typical_up_to(self.largest_sizes)

    @property
    def key(self) -> dict[str, Any]:
        """`identity` as JSON, in which the names of ranges do not count either."""
        fields = {getattr(self, field): field for field in reversed(self.ranged_fields)}
        renamed = {dim: dataclasses.replace(dim, name=fields[dim]) for dim in self.dims}
        return _as_text((self._with_dims(renamed) if renamed else self).identity)

    def _given_fields(self) -> dict[str, Any]:
        """Without those at their defaults, so that a new field changes no key and orphans no winner."""
        values = ((field, getattr(self, field.name)) for field in dataclasses.fields(self))
        return {
            field.name: value
            for field, value in values
            if value is not None and (value != field.default or field.name in self.always_stored)
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), **self._given_fields()), ()  # Cached properties hold lambdas.

    def to_dict(self) -> dict[str, Any]:
        """As an entry of a JSON workload."""
        return {"op": self.kind} | _as_text(self._given_fields())

    @cached_property
    def tensors(self) -> tuple[Tensor, ...]:
        """In the order of the C parameters."""
        return self.inputs + self.outputs

    @property
    def output_size(self) -> int:
        """Elements of all outputs. With none, nothing is launched."""
        return sum(tensor.size for tensor in self.outputs)

    @cached_property
    def signature(self) -> Signature:
        totals = self.call_dims

        def at_any_total(tensor: Tensor) -> Tensor:
            return tensor.with_count(totals[tensor.counted_by]) if tensor.counted_by else tensor

        inputs = {tensor.name: at_any_total(tensor) for tensor in self.inputs}
        ranges = (dataclasses.replace(dim, high=high) for dim, high in zip(self.dims, self.largest_sizes, strict=True))
        return Signature(
            str(self.name),
            tuple(inputs.values()),
            tuple(map(at_any_total, self.outputs)),
            (*ranges, *totals.values()),
            by_position=len(self.main_inputs),
            scalars=self.scalars,
            blames_tensors=False,  # Its sizes are fields of the description.
            default_sizes={dim.name: dim.high for dim in self.dims if dim.high is not None}
            | {totals[name].name: inputs[source].shape[0] for name, source in self.call_sizes.items()},
        )

    @cached_property
    def bytes_moved(self) -> int:
        return sum(tensor.dtype.bytes_for(min(tensor.size, tensor.span)) for tensor in self.tensors)

    @property
    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """The fields that decide what is computed, with defaults spelled out and no name."""

    @property
    @abstractmethod
    def summary(self) -> str:
        """One line for comments and tables."""

    @property
    @abstractmethod
    def main_inputs(self) -> tuple[str, ...]:
        """The tensors that a Python call may pass by position."""

    @property
    @abstractmethod
    def inputs(self) -> tuple[Tensor, ...]:
        """The main ones, then the others alphabetically."""

    @property
    @abstractmethod
    def outputs(self) -> tuple[Tensor, ...]:
        """The first is named `out`."""

    @property
    def call_sizes(self) -> dict[str, str]:
        """Those of `sizes` that are given at each call, each with the input whose first extent it is."""
        return {}

    @property
    def call_dims(self) -> dict[str, Dim]:
        """The name and the range of each of those. Unlike `dims`, they play no part in the choice of a kernel."""
        return {name: Dim(name, 0, MAX_CALL_SIZE) for name in self.call_sizes}

    @property
    def scalars(self) -> tuple[str, ...]:
        """Floats given at each call."""
        return ()

    @property
    def coefficients(self) -> dict[str, float]:
        """Float run-time arguments of the kernel, which the description fixes."""
        return {}

    @property
    @abstractmethod
    def sizes(self) -> dict[str, int]:
        """32-bit run-time arguments of the kernel."""

    @property
    @abstractmethod
    def strides(self) -> dict[str, int]:
        """64-bit run-time arguments of the kernel."""

    @property
    @abstractmethod
    def flops(self) -> int: ...

    def tflops(self, microseconds: float) -> float:
        return self.flops / microseconds / 1e6

    def member_for(self, tensor: Tensor) -> str:
        """An input's name in a kernel's Arguments. The suffix keeps users' names apart from the kernel's own."""
        return tensor.name if tensor.name in self.main_inputs else f"{tensor.name}_data"

    def may_be_out(self, tensor: Tensor) -> bool:
        """Whether the caller may pass the output itself for this input."""
        return False

    def typical_magnitude(self, tensor: Tensor) -> float:
        """The standard deviation of realistic random data for an input."""
        return 1.0

    def sample_indices(self, random: np.random.Generator) -> Indices:
        """Valid contents for the inputs that cannot hold just any numbers."""
        return {}

    def evened_indices(self, indices: Indices, random: np.random.Generator) -> Indices | None:
        """The same work spread evenly, where users meet that too. Timed launches then take both in turns."""
        return None

    @abstractmethod
    def reference(self, **arguments: Any) -> Any:
        """The result in float64, or int64 where it is exact, before rounding. Several outputs make a tuple."""
