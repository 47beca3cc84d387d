"""Describes a grouped GEMM, as in a mixture of experts: each run of rows has weights of its own."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from cutlass_gen.core.checks import flag, whole_number
from cutlass_gen.core.errors import InputError
from cutlass_gen.core.sizes import Size
from cutlass_gen.core.tensor import BFLOAT16, FLOAT8, FLOAT16, INT8, INT32, DType, Tensor
from cutlass_gen.expression.formula import Operand
from cutlass_gen.ops.gemm.description import AnyGemm
from cutlass_gen.ops.operation import Indices

_MOST_GROUPS = 2**16
_EVENNESS = 4  # The shape of a gamma distribution. With it, groups' shares of the rows vary by half their mean.


@lru_cache(maxsize=1024)
def _typical_counts(groups: int, m: int) -> NDArray[np.int64]:
    random = np.random.default_rng(0)
    return random.multinomial(m, random.dirichlet(np.full(groups, _EVENNESS)))


@dataclass(frozen=True, kw_only=True)
class GemmGrouped(AnyGemm):
    """Rows `offsets[g]` up to `offsets[g + 1]` of `a` are multiplied by `b[g]`. Other rows of `out` are not written.

    With `gather`, row i is `a[a_index[i]]`, and `a` may have any number of rows.
    """

    kind: ClassVar[str] = "gemm_grouped"
    axes: ClassVar[str] = "gmn"
    ranged_fields: ClassVar[tuple[str, ...]] = ("m", "n", "k")
    largest_size: ClassVar[int] = 2**28  # Even with bad offsets, 32 groups' tiles are counted in 31 bits.
    input_types: ClassVar[tuple[DType, ...]] = (FLOAT16, BFLOAT16, INT8, FLOAT8)
    standard_operands: ClassVar[Mapping[str, str]] = {"bias": "gn", "residual": "mn"}
    is_grouped: ClassVar[bool] = True

    groups: int
    gather: bool = False

    def __post_init__(self) -> None:
        self._read_sizes(self.largest_size)
        self._check_fixed_weights("groups")
        self._set("groups", whole_number("groups", self.groups, 1, _MOST_GROUPS))
        flag("gather", self.gather)
        if flag("transpose_a", self.transpose_a):
            raise InputError("transpose_a: groups are runs of rows, so a must be [m, k]")
        super().__post_init__()
        if both := [operand.name for operand in self.fused.operands if operand.axes.startswith("gm")]:
            raise InputError(f"operands: {both[0]} has both g and m, but each row belongs to one group")

    @property
    def batches(self) -> Size:
        return self.groups

    @property
    def _axis_shapes(self) -> dict[str, tuple[Size, ...]]:
        return super()._axis_shapes | {"g": (self.groups,)}

    def kernel_axes(self, operand: Operand) -> str:
        return operand.axes.replace("g", "b")

    def _with_batch_axis(self, matrix: Tensor) -> Tensor:
        if matrix.name != "b":
            return dataclasses.replace(matrix, counted_by="a_rows" if self.gather and matrix.name == "a" else None)
        strides = (matrix.shape[0] * matrix.strides[0], *matrix.strides)
        return dataclasses.replace(matrix, shape=(self.groups, *matrix.shape), strides=strides)

    @cached_property
    def side_inputs(self) -> tuple[Tensor, ...]:
        index = [Tensor.packed("a_index", INT32, (self.m,))] * self.gather
        return (*super().side_inputs, *index, Tensor.packed("offsets", INT32, (self.groups + 1,)))

    @property
    def call_sizes(self) -> dict[str, str]:
        return {"a_rows": "a"} if self.gather else {}

    @property
    def sizes(self) -> dict[str, int]:
        return self.extents | ({"a_rows": self.m} if self.gather else {})

    @property
    def counts(self) -> NDArray[np.int64]:
        """Of each group's rows, as it is timed."""
        return _typical_counts(self.groups, self.m)

    @cached_property
    def tallest(self) -> int:
        return int(self.counts.max())

    def tile_rows(self, height: int) -> int:
        return int(-(-self.counts // height).sum())

    @property
    def flops(self) -> int:
        return super().flops // self.groups

    @cached_property
    def bytes_moved(self) -> int:
        """Of the groups' weights, only those that have rows."""
        weights = (self.matrices[1], *(own for own in self.side_inputs if own.name.startswith("b_")))
        unused = self.groups - int(np.count_nonzero(self.counts))
        return super().bytes_moved - sum(own.dtype.bytes_for(own.size // self.groups) * unused for own in weights)

    @property
    def summary(self) -> str:
        return f"groups={self.groups}, {'gathered, ' * self.gather}{super().summary}"

    def sample_indices(self, random: np.random.Generator) -> Indices:
        drawn = {"offsets": np.append(0, random.permutation(self.counts).cumsum())}
        drawn |= {"a_index": random.permutation(self.m)} if self.gather else {}
        return {name: values.astype(np.int32) for name, values in drawn.items()}

    def _groups_of_rows(self, arguments: Mapping[str, Any]) -> NDArray[np.int64]:
        """-1 or `groups` for a row that is in none."""
        return np.searchsorted(np.asarray(arguments["offsets"]), np.arange(self.m), side="right") - 1

    def _sums(self, arguments: Mapping[str, Any]) -> NDArray[np.float64]:
        (a, b), groups = self.factors(arguments), self._groups_of_rows(arguments)
        if self.gather:
            index = np.asarray(arguments["a_index"])
            a = np.vstack([a, np.zeros(self.k)])[
                np.where((index >= -len(a)) & (index < len(a)), index % max(1, len(a)), -1)
            ]
        sums = np.zeros((self.m, self.sums_per_output * self.n))
        for group in np.unique(groups[(groups >= 0) & (groups < self.groups)]):
            sums[groups == group] = self._products(a[groups == group], b[group])
        return sums

    def broadcast_shape(self, operand: Operand) -> list[Size]:
        """Once each row has taken its group's values."""
        return [self.m if {"g", "m"} & {*operand.axes} else 1, self.n if "n" in operand.axes else 1]

    def _spread(self, operand: Operand, arguments: Mapping[str, Any]) -> NDArray[Any]:
        given = np.asarray(arguments[operand.name])
        by_row = given.take(self._groups_of_rows(arguments), 0, mode="clip") if "g" in operand.axes else given
        return by_row.reshape(self.broadcast_shape(operand))

    def reference(self, **arguments: Any) -> NDArray[Any]:
        """Rows that are in no group are NaN, since kernels do not write them."""
        groups, found = self._groups_of_rows(arguments), super().reference(**arguments)
        is_written = (groups >= 0) & (groups < self.groups)
        return found if is_written.all() else np.where(is_written[:, None], found, np.nan)
