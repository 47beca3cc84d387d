"""What the C function of a graph takes, as a manifest records it."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from cutlass_gen.core.checks import one_of, whole_number
from cutlass_gen.core.names import function_name, parameter_name
from cutlass_gen.core.sizes import Dim, size_from_json, size_to_json
from cutlass_gen.core.tensor import GRAPH_DTYPES, Tensor, dtype_named


@dataclass(frozen=True)
class Step:
    """One launch of a model."""

    kind: str  # An operation's, "fused" or "call".
    kernel: str  # Steps with the same one share its code.
    summary: str


@dataclass(frozen=True)
class Signature:
    name: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    updated: tuple[str, ...]
    dims: tuple[Dim, ...]
    workspace_size: int
    steps: tuple[Step, ...]

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.inputs + self.outputs

    @cached_property
    def written(self) -> frozenset[str]:
        return frozenset([*self.updated, *(tensor.name for tensor in self.outputs)])

    def to_dict(self) -> dict[str, Any]:
        def described(tensors: tuple[Tensor, ...]) -> list[dict[str, Any]]:
            return [{"name": t.name, "dtype": t.dtype.name, "shape": list(map(size_to_json, t.shape))} for t in tensors]

        return {
            "name": self.name,
            "dims": list(map(dataclasses.asdict, self.dims)),
            "inputs": described(self.inputs),
            "outputs": described(self.outputs),
            "updated": self.updated,
            "workspace_size": self.workspace_size,
            "steps": list(map(dataclasses.asdict, self.steps)),
        }

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> "Signature":
        dims = {dim.name: dim for dim in (Dim(**own) for own in fields["dims"])}

        def tensor(own: Mapping[str, Any]) -> Tensor:
            shape = tuple(size_from_json(extent, dims) for extent in own["shape"])
            return Tensor.packed(
                parameter_name("name", own["name"]), dtype_named("dtype", own["dtype"], GRAPH_DTYPES), shape
            )

        inputs = tuple(map(tensor, fields["inputs"]))
        return cls(
            function_name("name", fields["name"]),
            inputs,
            tuple(map(tensor, fields["outputs"])),
            tuple(one_of("updated", name, [each.name for each in inputs]) for name in fields["updated"]),
            tuple(dims.values()),
            whole_number("workspace_size", fields["workspace_size"], 0, 2**63),
            tuple(Step(**own) for own in fields["steps"]),
        )
