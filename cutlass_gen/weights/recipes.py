"""Work that depends only on weights, as data that NumPy runs. So another checkpoint needs no compiler."""

import base64
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cutlass_gen.core.checks import one_of, whole_number
from cutlass_gen.core.tensor import FLOAT8, GRAPH_DTYPES, LARGEST_FLOAT8, DType, dtype_named
from cutlass_gen.expression.functions import GRAPH_FUNCTIONS

Array = NDArray[Any]


class RecipeStep(NamedTuple):
    """One node of a graph. Like a kernel, it keeps floats in float32 until they are cast or stored."""

    action: str
    inputs: tuple[int, ...]  # Earlier steps.
    dtype: DType
    shape: tuple[int, ...]
    detail: Any = None  # As in JSON.

    def to_json(self) -> list[Any]:
        return [self.action, self.inputs, self.dtype.name, self.shape, self.detail]

    @classmethod
    def from_json(cls, position: int, fields: Sequence[Any]) -> "RecipeStep":
        action, inputs, dtype, shape, detail = fields
        earlier = tuple(whole_number("inputs", own, 0, position - 1) for own in inputs)
        extents = tuple(whole_number("shape", own, 0, 2**48) for own in shape)
        known = one_of("action", action, ["weight", *_ACTIONS])
        return cls(known, earlier, dtype_named("dtype", dtype, GRAPH_DTYPES), extents, detail)

    def run(self, *inputs: Array) -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(_ACTIONS[self.action](self, *inputs))


Recipe = tuple[RecipeStep, ...]


def _wide(array: Array) -> Array:
    return array if array.dtype.kind in "iub" else array.astype(np.float32, copy=False)


def _unrounded(step: RecipeStep, array: Array) -> Array:
    return array.astype(np.float32 if step.dtype.is_float else step.dtype.numpy, copy=False)


def _cast(step: RecipeStep, x: Array) -> Array:
    if step.dtype.is_integer and x.dtype.kind not in "iub":
        x = np.where(abs(_wide(x)) < 2.0**63, _wide(x), 0).astype(np.int64)
    elif step.dtype == FLOAT8 and x.dtype != FLOAT8.numpy:
        x = x.astype(np.float32).clip(-LARGEST_FLOAT8, LARGEST_FLOAT8)
    return x.astype(step.dtype.numpy, copy=False)


def _apply(step: RecipeStep, *inputs: Array) -> Array:
    function = GRAPH_FUNCTIONS[step.detail]
    # Through float64, the result is correctly rounded, whichever NumPy this is.
    given = (own.astype(np.float64) if function.approximate else _wide(own) for own in inputs)
    return _unrounded(step, np.asarray(function.numpy(*given)))


def _slice(step: RecipeStep, x: Array) -> Array:
    spans = (slice(start, None, stride) for start, stride in zip(*step.detail, strict=True))
    return x[tuple(spans)][tuple(map(slice, step.shape))]


def _take(step: RecipeStep, x: Array, indices: Array) -> Array:
    axis, extent = step.detail, x.shape[step.detail]
    is_inside = (indices.astype(np.int64) >= -extent) & (indices.astype(np.int64) < extent)
    taken = np.array(x.take(indices * is_inside, axis)) if extent else np.zeros(step.shape, x.dtype)
    taken[(*[slice(None)] * axis, ~is_inside)] = 0
    return taken


def _reduction(name: str, **options: Any) -> Callable[[RecipeStep, Array], Array]:
    def run(step: RecipeStep, x: Array) -> Array:
        exact = x.astype(np.float64 if step.dtype.is_float else np.int64)
        return _unrounded(step, getattr(np, name)(exact, tuple(step.detail) if options else step.detail[0], **options))

    return run


def _concatenate(step: RecipeStep, *parts: Array) -> Array:
    are_alike = len({part.dtype for part in parts}) == 1
    return np.concatenate(parts if are_alike else list(map(_wide, parts)), step.detail)


_ACTIONS: Mapping[str, Callable[..., Any]] = {
    "number": lambda step: np.broadcast_to(
        np.float32(step.detail) if step.dtype.is_float else step.dtype.numpy.type(step.detail), step.shape
    ),
    "constant": lambda step: np.frombuffer(base64.b64decode(step.detail), step.dtype.numpy).reshape(step.shape),
    "arange": lambda step: np.arange(step.shape[0]),
    "apply": _apply,
    "cast": _cast,
    "reshape": lambda step, x: x.reshape(step.shape),
    "broadcast": lambda step, x: np.broadcast_to(x, step.shape),
    "transpose": lambda step, x: x.transpose(step.detail),
    "slice": _slice,
    "concatenate": _concatenate,
    "take": _take,
    "cumsum": _reduction("cumsum"),
    **{name: _reduction(name, keepdims=True) for name in ("sum", "max", "min")},
    "matmul": lambda step, a, b: _unrounded(step, _wide(a) @ _wide(b)),
}


def follow(recipe: Recipe, read: Callable[[str], Array]) -> Array:
    """The value of its last step. `read` gives a weight by its name."""
    last_uses = {own: position for position, step in enumerate(recipe) for own in step.inputs}
    values: dict[int, Array] = {}
    for position, step in enumerate(recipe):
        inputs = map(values.__getitem__, step.inputs)
        values[position] = read(step.detail) if step.action == "weight" else step.run(*inputs)
        for own in {own for own in step.inputs if last_uses[own] == position}:
            del values[own]
    return _cast(recipe[-1], values[len(recipe) - 1])
