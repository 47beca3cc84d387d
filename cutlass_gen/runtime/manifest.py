"""manifest.json: what a built folder holds."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from cutlass_gen import ops
from cutlass_gen.core.checks import check_format, flag, one_of, reading, whole_number
from cutlass_gen.core.errors import InputError
from cutlass_gen.core.names import function_name, module_name, parameter_name
from cutlass_gen.core.signature import TENSOR_ALIGNMENT, Signature
from cutlass_gen.core.sizes import Dim, size_from_json, size_to_json
from cutlass_gen.core.storage import SIGNATURE
from cutlass_gen.core.target import CPU, Arch, parse_archs
from cutlass_gen.core.tensor import GRAPH_DTYPES, Tensor, dtype_named
from cutlass_gen.ops.config_parsing import read_config
from cutlass_gen.ops.operation import Operation
from cutlass_gen.ops.ranged import AnyConfig
from cutlass_gen.weights.layout import WeightsLayout

FILE_NAME = "manifest.json"
FORMAT = 2  # A folder without weights is still written as 1, which earlier versions read.


def _workspace_size(fields: Mapping[str, Any]) -> int:
    return whole_number("workspace_size", fields["workspace_size"], 0, 2**63)


@dataclass(frozen=True)
class KernelExport:
    """The function of an operation. Its needs are recorded, since later versions may plan its configuration anew."""

    op: Operation
    config: AnyConfig
    tuned: bool
    workspace_size: int
    alignments: dict[str, int]

    @property
    def signature(self) -> Signature:
        return self.op.signature

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"op": self.op.to_dict()}

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> "KernelExport":
        op = ops.from_dict(fields["op"])
        alignments = {t.name: whole_number(t.name, fields["alignments"][t.name], 1, 256) for t in op.tensors}
        config, tuned = read_config(op, fields["config"]), flag("tuned", fields["tuned"])
        return cls(op, config, tuned, _workspace_size(fields), alignments)


@dataclass(frozen=True)
class Step:
    """One launch of a model."""

    kind: str  # An operation's, "fused", "streamed", "argsort" or "call".
    kernel: str  # Steps with the same one share its code.
    summary: str


@dataclass(frozen=True)
class GraphExport:
    signature: Signature
    workspace_size: int
    steps: tuple[Step, ...]

    @property
    def alignments(self) -> dict[str, int]:
        return {tensor.name: TENSOR_ALIGNMENT for tensor in self.signature.tensors}

    def to_dict(self) -> dict[str, Any]:
        def described(tensors: tuple[Tensor, ...]) -> list[dict[str, Any]]:
            return [{"name": t.name, "dtype": t.dtype.name, "shape": list(map(size_to_json, t.shape))} for t in tensors]

        return {
            "name": self.signature.name,
            "dims": list(map(dataclasses.asdict, self.signature.dims)),
            "inputs": described(self.signature.inputs),
            "outputs": described(self.signature.outputs),
            "updated": self.signature.updated,
            "workspace_size": self.workspace_size,
            "steps": list(map(dataclasses.asdict, self.steps)),
        } | ({} if self.signature.takes_weights else {"takes_weights": False})

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any], has_weights: bool) -> "GraphExport":
        takes_weights = has_weights and flag("takes_weights", fields.get("takes_weights", True))
        dims = {dim.name: dim for dim in (Dim(**own) for own in fields["dims"])}

        def tensor(own: Mapping[str, Any]) -> Tensor:
            name, dtype = parameter_name("name", own["name"]), dtype_named("dtype", own["dtype"], GRAPH_DTYPES)
            return Tensor.packed(name, dtype, tuple(size_from_json(extent, dims) for extent in own["shape"]))

        inputs, outputs = (tuple(map(tensor, fields[part])) for part in ("inputs", "outputs"))
        updated = tuple(one_of("updated", name, [each.name for each in inputs]) for name in fields["updated"])
        name = function_name("name", fields["name"])
        signature = Signature(
            name, inputs, outputs, tuple(dims.values()), len(inputs), updated, takes_weights=takes_weights
        )
        return cls(signature, _workspace_size(fields), tuple(Step(**own) for own in fields["steps"]))


Export = KernelExport | GraphExport


@dataclass(frozen=True)
class Manifest:
    name: str
    archs: tuple[Arch, ...]
    exports: tuple[Export, ...]
    files: tuple[str, ...]
    library_digest: str
    weights: WeightsLayout | None = None

    @property
    def arch_names(self) -> str:
        return ",".join(arch.name for arch in self.archs)

    def to_json(self) -> str:
        first, *others = (arch.name for arch in self.archs)
        head = {"origin": SIGNATURE, "format": FORMAT if self.weights else 1, "name": self.name, "arch": first}
        head |= {"other_archs": others} if others else {}
        head |= {"files": self.files, "library_digest": self.library_digest}
        for part, kind in (("kernels", KernelExport), ("graphs", GraphExport)):
            head[part] = [export.to_dict() for export in self.exports if isinstance(export, kind)]
        return json.dumps(head | ({"weights": self.weights.to_dict()} if self.weights else {}), indent=1)

    @classmethod
    def from_json(cls, text: bytes) -> "Manifest":
        with reading(FILE_NAME):
            fields = json.loads(text)
            check_format(fields["format"], FORMAT)
            kernels = map(KernelExport.from_dict, fields["kernels"])
            weights = WeightsLayout.from_dict(fields["weights"]) if "weights" in fields else None
            graphs = (GraphExport.from_dict(own, weights is not None) for own in fields.get("graphs", ()))
            exports: tuple[Export, ...] = (*kernels, *graphs)
            if any("/" in name or name.startswith(".") for name in fields["files"]):
                raise InputError("files: must be plain names within the folder")
            archs = (
                [CPU] if fields["arch"] == CPU.name else parse_archs([fields["arch"], *fields.get("other_archs", ())])
            )
            name, files = module_name(fields["name"]), tuple(fields["files"])
            return cls(name, tuple(archs), exports, files, fields["library_digest"], weights)
