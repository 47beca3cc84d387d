"""What a generated C function takes and returns, for operations and graphs, and how shapes give its sizes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from cutlass_gen.core.checks import whole_number
from cutlass_gen.core.errors import InputError
from cutlass_gen.core.sizes import Dim, PartCount, Size, dims_in, evaluate, exact_quotient
from cutlass_gen.core.tensor import Tensor

Shapes = Mapping[str, Sequence[Any]]  # By the names of tensors.

WORKSPACE_ALIGNMENT = 256
TENSOR_ALIGNMENT = 16  # The most that any kernel asks of a tensor.
CUDA_ERROR_BASE = 1000
MAX_CALL_SIZE = 2**30
WEIGHTS = "weights"


@dataclass(frozen=True)
class Status:
    code: int
    name: str
    message: str
    blames_arguments: bool = False


STATUSES = (  # The numbers are part of the C contract.
    Status(0, "success", "success"),
    Status(1, "null_pointer", "a tensor pointer is null", True),
    Status(2, "misaligned", "a tensor or the workspace is not aligned as the header states", True),
    Status(3, "overlap", "out or the workspace overlaps another argument", True),
    Status(4, "workspace_too_small", "the workspace is null or smaller than the stated size", True),
    Status(5, "wrong_architecture", "the library was built for another GPU architecture"),
    Status(6, "tensor_map_refused", "the driver could not describe a tensor to TMA"),
    Status(7, "size_out_of_range", "a size is outside the range that the header states", True),
    Status(8, "wrong_weights", "the file of weights is truncated, or belongs to another build", True),
)


class _Equation(NamedTuple):
    """An axis whose extent is `slope * size + rest`, where those two depend only on the `others`."""

    size: str
    tensor: str
    axis: int
    slope: Size
    rest: Size
    others: frozenset[str]


def _equations(tensor: Tensor) -> Iterator[_Equation]:
    for axis, extent in enumerate(tensor.shape):
        dims = {dim.name: dim for dim in dims_in(extent) if not isinstance(dim, PartCount)}
        for name, dim in dims.items():
            rest = evaluate(extent, {**dims, name: 0})
            if dim not in dims_in(slope := exact_quotient(extent - rest, dim)):
                yield _Equation(name, tensor.name, axis, slope, rest, frozenset(dims) - {name})


@dataclass(frozen=True)
class Signature:
    """Its parameters are any weights, the inputs, outputs, sizes and scalars, then the workspace and the stream."""

    name: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    dims: tuple[Dim, ...]
    by_position: int  # How many of the inputs a Python call may pass without their names.
    updated: tuple[str, ...] = ()  # Inputs that it writes to.
    scalars: tuple[str, ...] = ()
    default_sizes: Mapping[str, Size] = field(default_factory=dict)  # For those that no shape shows.
    blames_tensors: bool = True  # Whether an error about a size starts with the tensor that shows it.
    takes_weights: bool = False

    @cached_property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.inputs + self.outputs

    @cached_property
    def written(self) -> frozenset[str]:
        return frozenset([*self.updated, *(tensor.name for tensor in self.outputs)])

    @property
    def parameters(self) -> list[str]:
        """Those before the workspace."""
        names = [*(tensor.name for tensor in self.tensors), *(dim.name for dim in self.dims)]
        return [*[WEIGHTS] * self.takes_weights, *names, *self.scalars]

    @cached_property
    def _equations(self) -> list[_Equation]:
        return [equation for tensor in self.tensors for equation in _equations(tensor)]

    def _solutions(self, shapes: Shapes, known: dict[str, Any]) -> Iterator[tuple[str, str, Any]]:
        """Each size with the tensor that shows it. The caller adds it to `known`, which may reveal others."""
        for tensor in self.tensors:
            if tensor.shape and len(shape := shapes.get(tensor.name, tensor.shape)) != len(tensor.shape):
                raise InputError(f"{tensor.name}: expected {len(tensor.shape)} axes, got shape {tuple(shape)}")
        for _ in self.dims:
            for size, name, axis, slope, rest, others in self._equations:
                if size not in known and name in shapes and others <= known.keys() and (step := evaluate(slope, known)):
                    yield size, name, (shapes[name][axis] - evaluate(rest, known)) // step
        for tensor in self.tensors:
            for extent, count in zip(tensor.shape, shapes.get(tensor.name, ()), strict=False):
                if isinstance(extent, PartCount) and extent.name not in known:
                    yield extent.name, tensor.name, extent.covered_by(count)
        for dim in self.dims:
            if dim.name not in known:
                if dim.name not in self.default_sizes:
                    remedy = "give it by name or, in an operation, a range"
                    raise InputError(f"{dim.name}: no input's shape shows it, so {remedy}")
                yield dim.name, dim.name, evaluate(self.default_sizes[dim.name], known)

    def unchecked_sizes(self, shapes: Shapes) -> dict[str, Any]:
        """It does not inspect the extents of an operation, so they may be PyTorch's symbols."""
        known: dict[str, Any] = {}
        for size, _, value in self._solutions(shapes, known):
            known[size] = value
        return known

    def at(self, shapes: Shapes, given: Mapping[str, Any]) -> tuple[list[Tensor], list[int]]:
        """The tensors of one call, and its size arguments."""
        ranges = {dim.name: (dim.low, dim.largest) for dim in self.dims}
        known = {name: whole_number(name, value, *ranges[name]) for name, value in given.items()}
        for size, source, value in self._solutions(shapes, known):
            known[size] = whole_number(f"{source}: {size}" if self.blames_tensors else size, value, *ranges[size])
        return [tensor.at(known) if known else tensor for tensor in self.tensors], [known[name] for name in ranges]
