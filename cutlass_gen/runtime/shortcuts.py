"""Repeats a call on PyTorch tensors without checking again what an earlier call with the same layouts has shown."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from cutlass_gen.ops.operation import Operation
from cutlass_gen.runtime.frameworks import TORCH, has_memory

_MOST_LAYOUTS = 2**14


class _Known(NamedTuple):
    function: Callable[..., int]
    sizes: list[int]
    device: int
    out_layout: tuple[Any, Any]
    out_options: dict[str, Any]
    torch: Any


class Shortcuts:
    def __init__(self, op: Operation, workspace_size: int) -> None:
        self._operands = [tensor.name for tensor in op.tensors[len(op.main_inputs) : -1]]
        self._scalars = op.scalars
        self._workspace_size = workspace_size
        self._known: dict[object, _Known] = {}

    def _describe(self, tensors: list[Any], named: Mapping[str, Any], out: Any, workspace: Any) -> object:
        """Everything that the checks depend on, apart from addresses, which the C function checks."""
        everything = [*tensors, out, workspace]
        layouts = [
            t is None or (t.shape, t.stride(), t.dtype, t.get_device(), t.is_neg(), has_memory(t)) for t in everything
        ]
        return len(named), *layouts

    def remember(
        self,
        inputs: Sequence[Any],
        named: Mapping[str, Any],
        out: Any,
        workspace: Any,
        sizes: list[int],
        result: Any,
        function: Callable[..., int],
    ) -> None:
        """After a call that passed every check."""
        torch = sys.modules.get("torch")
        if torch is None or len(named) != len(self._operands) + len(self._scalars):
            return
        tensors = [*inputs, *(named[name] for name in self._operands)]
        if all(t is None or isinstance(t, torch.Tensor) for t in (*tensors, out, workspace)):
            if len(self._known) >= _MOST_LAYOUTS:
                self._known.clear()
            layout, options = (result.shape, result.stride()), {"dtype": result.dtype, "device": result.device}
            known = _Known(function, sizes, result.get_device(), layout, options, torch)
            self._known[self._describe(tensors, named, out, workspace)] = known

    def call(self, inputs: Sequence[Any], named: Mapping[str, Any], out: Any, workspace: Any) -> Any:
        """The result, or None if nothing was launched and the call must take the long way, which explains errors."""
        try:
            tensors = [*inputs, *[named[name] for name in self._operands]]
            function, sizes, device, layout, options, torch = self._known[
                self._describe(tensors, named, out, workspace)
            ]
            pointers = [tensor.data_ptr() for tensor in tensors]
            scalars = [named[name] for name in self._scalars]
        except (AttributeError, KeyError, RuntimeError, TypeError):
            return None
        # The public forms of these two cost more than the rest of this call.
        if torch._C._cuda_getDevice() != device or (scalars and not {*map(type, scalars)} <= {float, int}):
            return None
        stream = torch._C._cuda_getCurrentRawStream(device)
        for written in (out, workspace):
            if written is not None:
                TORCH.mark_written(written)
        if out is None:
            out = torch.empty_strided(*layout, **options)
        if workspace is None and self._workspace_size:
            workspace = torch.empty(self._workspace_size, dtype=torch.uint8, device=options["device"])
        scratch = None if workspace is None else workspace.data_ptr()
        status = function(*pointers, out.data_ptr(), *sizes, *scalars, scratch, self._workspace_size, stream)
        return None if status else out
