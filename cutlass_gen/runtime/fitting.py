"""Finds a call's sizes from the shapes of its inputs."""

from collections.abc import Mapping, Sequence
from typing import Any

from cutlass_gen.errors import InputError
from cutlass_gen.ops.operation import Operation
from cutlass_gen.tensor import Tensor
from cutlass_gen.values import whole_number


def sizes_from_shapes(op: Operation, shapes: Sequence[Sequence[Any]]) -> dict[str, Any]:
    """Each from the first axis that shows it. Extents are not inspected, so they may be PyTorch's symbols."""
    sizes: dict[str, Any] = {}
    for tensor, shape in zip(op.tensors, shapes, strict=False):
        if len(shape) != len(tensor.shape) and tensor.shape:
            raise InputError(f"{tensor.name}: expected {len(tensor.shape)} axes, got shape {tuple(shape)}")
        for size in (size for size, source in op.call_sizes.items() if source == tensor.name):
            sizes[size] = shape[0]
        for extent, found in zip(tensor.shape, shape, strict=False):
            for dim in op.dims:
                if isinstance(shortfall := dim - extent, int):
                    sizes.setdefault(dim.name, found + shortfall)
    return sizes


def fit(op: Operation, shapes: Sequence[Sequence[int]], given: Mapping[str, Any]) -> tuple[Sequence[Tensor], list[int]]:
    """The tensors of this call and its size arguments. A size that no shape shows defaults to its bound."""
    if not op.size_parameters:
        return op.tensors, []
    sizes = sizes_from_shapes(op, shapes) | dict(given)
    for dim, largest in zip(op.dims, op.largest_sizes, strict=True):
        if (size := sizes.get(dim.name, dim.high)) is None:
            raise InputError(f"{dim.name}: no input's shape shows it, so give it by name")
        sizes[dim.name] = whole_number(dim.name, size, dim.low, largest)
    fixed = op.at([sizes[dim.name] for dim in op.dims])
    return [tensor.sized(sizes) for tensor in fixed.tensors], [sizes[name] for name in op.size_parameters]
