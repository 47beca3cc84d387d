"""Finds a call's sizes from the shapes of its inputs."""

from collections.abc import Mapping, Sequence
from typing import Any

from cutlass_gen.core.checks import whole_number
from cutlass_gen.core.errors import InputError
from cutlass_gen.core.sizes import Dim, Size, dims_in, evaluate, exact_quotient
from cutlass_gen.core.tensor import Tensor
from cutlass_gen.ops.operation import Operation


def _check_rank(tensor: Tensor, shape: Sequence[Any]) -> None:
    if len(shape) != len(tensor.shape) and tensor.shape:
        raise InputError(f"{tensor.name}: expected {len(tensor.shape)} axes, got shape {tuple(shape)}")


def sizes_from_shapes(op: Operation, shapes: Sequence[Sequence[Any]]) -> dict[str, Any]:
    """Each from the first axis that shows it. Extents are not inspected, so they may be PyTorch's symbols."""
    sizes: dict[str, Any] = {}
    for tensor, shape in zip(op.tensors, shapes, strict=False):
        _check_rank(tensor, shape)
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


def solve_sizes(
    dims: Sequence[Dim], shapes: Mapping[Tensor, Sequence[int]], given: Mapping[str, Any]
) -> dict[str, int]:
    """For a graph. An extent gives a size once it is linear in that one, and the rest of its sizes are known."""
    known = dict(given)
    equations: dict[Size, tuple[str, int]] = {}
    for tensor, shape in shapes.items():
        _check_rank(tensor, shape)
        for extent, found in zip(tensor.shape, shape, strict=False):
            equations.setdefault(extent, (tensor.name, found))
    for _ in dims:
        for extent, (name, found) in equations.items():
            rest = evaluate(extent, {dim.name: known.get(dim.name, dim) for dim in dims})
            if len(unknown := dims_in(rest)) == 1:
                (dim,), at_zero = unknown, evaluate(rest, {unknown[0].name: 0})
                if isinstance(slope := exact_quotient(rest - at_zero, dim), int):
                    known[dim.name] = whole_number(
                        f"{name}: {dim.name}", (found - at_zero) // slope, dim.low, dim.largest
                    )
    if hidden := [dim.name for dim in dims if dim.name not in known]:
        raise InputError(f"{hidden[0]}: no input's shape shows it, so give it by name")
    return known
