"""What every description of an operation provides to the rest of the pipeline."""

import dataclasses
from abc import ABCMeta, abstractmethod
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from cutlass_gen.errors import InputError, not_one_of
from cutlass_gen.names import function_name
from cutlass_gen.tensor import Tensor


class DefaultName(str):
    """A name that the user did not choose, which a workload may therefore number."""


class _CheckedFields(ABCMeta):
    """Reports unknown and missing fields as InputError, where a dataclass would raise TypeError."""

    def __call__(cls, /, *args: object, **given: object) -> Any:
        fields = cls.__dataclass_fields__  # type: ignore[attr-defined]
        names = [field.name for field in dataclasses.fields(cls)]  # type: ignore[arg-type]
        if args:
            raise InputError(f"{cls.__name__} takes keyword arguments only: {', '.join(names)}")
        if unknown := [name for name in given if name not in names]:
            raise not_one_of("field", unknown[0], names)
        if missing := [name for name in names if name not in given and fields[name].default is dataclasses.MISSING]:
            raise InputError(f"{', '.join(missing)}: required by {cls.__name__}")
        return super().__call__(**given)


@dataclass(frozen=True, kw_only=True)
class Operation(metaclass=_CheckedFields):
    kind: ClassVar[str]  # The `op` field of a workload.
    family: ClassVar[str]  # Its folder under templates/.

    name: str = DefaultName()

    def __post_init__(self) -> None:
        unnamed = self.name is None or isinstance(self.name, DefaultName)
        self._set("name", DefaultName(self.kind) if unnamed else function_name("name", self.name))

    def _set(self, field: str, value: object) -> None:
        object.__setattr__(self, field, value)

    def _given_fields(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return {name: value for name, value in values.items() if value is not None}

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), **self._given_fields()), ()  # Cached properties hold lambdas.

    def to_dict(self) -> dict[str, Any]:
        """As an entry of a JSON workload."""
        return {"op": self.kind} | self._given_fields()

    @property
    def out(self) -> Tensor:
        return self.tensors[-1]

    @property
    def bytes_moved(self) -> int:
        return sum(min(tensor.size, tensor.span) * tensor.dtype.bytes for tensor in self.tensors)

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
    def tensors(self) -> tuple[Tensor, ...]:
        """In the order of the C parameters, so `out` is last."""

    @property
    def call_sizes(self) -> dict[str, str]:
        """Those of `sizes` that are given at each call, each with the input whose first extent it is."""
        return {}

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

    def may_be_out(self, tensor: Tensor) -> bool:
        """Whether the caller may pass the output itself for this input."""
        return False

    def typical_magnitude(self, tensor: Tensor) -> float:
        """The standard deviation of realistic random data for an input."""
        return 1.0

    def sample_indices(self, random: np.random.Generator) -> dict[str, NDArray[np.int32]]:
        """Valid contents for the inputs that cannot hold just any numbers."""
        return {}

    @abstractmethod
    def reference(self, **arguments: Any) -> NDArray[Any]:
        """The result in float64, or int64 where it is exact, before rounding to the output's type."""
