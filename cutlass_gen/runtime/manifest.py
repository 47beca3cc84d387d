"""manifest.json: what a built folder holds."""

import json
from dataclasses import dataclass

from cutlass_gen import ops
from cutlass_gen.core.checks import check_format, flag, reading, whole_number
from cutlass_gen.core.errors import InputError
from cutlass_gen.core.names import module_name
from cutlass_gen.core.signature import Signature
from cutlass_gen.core.storage import SIGNATURE
from cutlass_gen.core.target import CPU, Arch, parse_arch
from cutlass_gen.ops.config_parsing import read_config
from cutlass_gen.ops.operation import Operation
from cutlass_gen.ops.ranged import AnyConfig

FILE_NAME = "manifest.json"
FORMAT = 1


@dataclass(frozen=True)
class Export:
    """One function of the library. Its needs are recorded, since later versions may plan its configuration anew."""

    op: Operation
    config: AnyConfig
    tuned: bool
    workspace_size: int
    alignments: dict[str, int]


@dataclass(frozen=True)
class Manifest:
    name: str
    arch: Arch
    exports: tuple[Export, ...]
    files: tuple[str, ...]
    library_digest: str
    graphs: tuple[Signature, ...] = ()

    def to_json(self) -> str:
        kernels = [vars(export) | {"op": export.op.to_dict()} for export in self.exports]
        head = {"origin": SIGNATURE, "format": FORMAT, "name": self.name, "arch": self.arch.name}
        head |= {"files": self.files, "library_digest": self.library_digest}
        return json.dumps(head | {"kernels": kernels, "graphs": [graph.to_dict() for graph in self.graphs]}, indent=1)

    @classmethod
    def from_json(cls, text: bytes) -> "Manifest":
        with reading(FILE_NAME):
            fields = json.loads(text)
            check_format(fields["format"], FORMAT)
            exports = []
            for kernel in fields["kernels"]:
                op = ops.from_dict(kernel["op"])
                alignments = {t.name: whole_number(t.name, kernel["alignments"][t.name], 1, 256) for t in op.tensors}
                size = whole_number("workspace_size", kernel["workspace_size"], 0, 2**63)
                exports.append(
                    Export(op, read_config(op, kernel["config"]), flag("tuned", kernel["tuned"]), size, alignments)
                )
            if any("/" in name or name.startswith(".") for name in fields["files"]):
                raise InputError("files: must be plain names within the folder")
            name, arch = module_name(fields["name"]), CPU if fields["arch"] == CPU.name else parse_arch(fields["arch"])
            graphs = tuple(map(Signature.from_dict, fields.get("graphs", ())))
            return cls(name, arch, tuple(exports), tuple(fields["files"]), fields["library_digest"], graphs)
