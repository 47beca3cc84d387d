"""What `build` and `load` return."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from cutlass_gen.core.checks import flag
from cutlass_gen.core.errors import InputError, not_one_of
from cutlass_gen.runtime.function import Function
from cutlass_gen.runtime.library import BuiltLibrary
from cutlass_gen.runtime.manifest import GraphExport, KernelExport
from cutlass_gen.runtime.views import ShapeError


class Kernel(Function):
    """A built operation. Call it as `kernel(a, b, bias=bias)`, optionally with `out=`, `workspace=` and `stream=`."""

    _input_word = "operand"

    def __init__(self, library: BuiltLibrary, export: KernelExport) -> None:
        super().__init__(library, export)
        self._further_outputs = self._output_names[1:]
        self.op = export.op
        self.config = export.config
        self.tuned = export.tuned

    def __repr__(self) -> str:
        return f"<Kernel {self.name}: {self.op.summary}; {self.config.label}>"

    def __call__(
        self, /, *inputs: Any, out: Any = None, workspace: Any = None, stream: Any = None, **named: Any
    ) -> Any:
        """The output, or a tuple of them."""
        if not self._further_outputs:
            return self._call(inputs, named, (out,), workspace, stream)[0]
        given = (out, *(named.pop(name, None) for name in self._further_outputs))
        return tuple(self._call(inputs, named, given, workspace, stream))


def _load_weights(library: BuiltLibrary, checkpoint: object, strict: bool) -> None:
    if library.weights is None:
        raise InputError(f"checkpoint: {library.manifest.name} has no weights of its own")
    library.weights.replace(checkpoint, flag("strict", strict))


class Model(Function):
    """A built graph. Call it with its inputs by name, optionally with `out={...}`, `workspace=` and `stream=`."""

    def __init__(self, library: BuiltLibrary, export: GraphExport) -> None:
        super().__init__(library, export)
        self.steps = list(export.steps)

    def __repr__(self) -> str:
        return f"<Model {self.name} for {self._library.manifest.arch_names}: {len(self.steps)} step(s)>"

    def __call__(
        self, /, *inputs: Any, out: Any = None, workspace: Any = None, stream: Any = None, **named: Any
    ) -> dict[str, Any]:
        """The outputs by name."""
        names = self._output_names
        if out is not None and not isinstance(out, Mapping):
            raise InputError(f"out: expected a dict of arrays by the names of outputs, got {type(out).__name__}")
        if out and (unknown := [name for name in out if name not in names]):
            raise not_one_of("out", unknown[0], names)
        given = [out.get(name) for name in names] if out else [None] * len(names)
        try:
            return dict(zip(names, self._call(inputs, named, given, workspace, stream), strict=True))
        except ShapeError as error:
            if error.has_larger_batch and self._weights:
                raise InputError(f"{error}. torch.export fixes every size that is 1 in its example") from None
            raise

    def load_weights(self, checkpoint: object, *, strict: bool = True) -> None:
        """Takes arrays by name, or safetensors files. Unless `strict`, those may hold other tensors too."""
        _load_weights(self._library, checkpoint, strict)


class UnknownKernelError(InputError, KeyError):
    def __str__(self) -> str:
        return str(self.args[0])


class Module(Mapping[str, Any]):
    """Kernels, or the models of graphs, by name. One workspace of `workspace_size` bytes serves them all."""

    def __init__(self, library: BuiltLibrary) -> None:
        exports = library.manifest.exports
        functions = [Kernel(library, own) if isinstance(own, KernelExport) else Model(library, own) for own in exports]
        self._library, self._functions = library, {function.name: function for function in functions}
        self.name = library.manifest.name
        self.arch = library.manifest.arch_names
        self.workspace_size = max((function.workspace_size for function in functions), default=0)

    def __getitem__(self, name: str) -> Any:
        if name not in self._functions:
            raise UnknownKernelError(str(not_one_of("kernel", name, self._functions)))
        return self._functions[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._functions)

    def __len__(self) -> int:
        return len(self._functions)

    def __repr__(self) -> str:
        return f"<Module {self.name} for {self.arch}: {', '.join(self)}>"

    def load_weights(self, checkpoint: object, *, strict: bool = True) -> None:
        _load_weights(self._library, checkpoint, strict)

    def save(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Writes the sources, header, library, manifest, CMake file and any weights."""
        return self._library.save(folder)
