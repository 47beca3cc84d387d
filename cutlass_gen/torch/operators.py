"""Kernels as PyTorch operators."""

import json
import threading
from typing import Any

import torch

from cutlass_gen.core.errors import InputError
from cutlass_gen.core.signature import TENSOR_ALIGNMENT
from cutlass_gen.core.sizes import evaluate
from cutlass_gen.core.storage import digest
from cutlass_gen.runtime.module import Kernel

_NAMESPACE = "cutlass_gen"
REGISTERED: dict[str, Any] = {}
_LOCK = threading.Lock()


def _run(kernel: Kernel, arguments: dict[str, Any]) -> Any:
    """Like PyTorch's own, it copies inputs whose layout it cannot use, but never a whole pool of pages."""
    signature = kernel.op.signature
    try:
        return kernel(**arguments)
    except InputError:
        shapes = {tensor.name: arguments[tensor.name].shape for tensor in signature.inputs}
        pools = ("k", "v") if getattr(kernel.op, "is_paged", False) else ()
        for tensor in signature.at(shapes, {})[0][: len(shapes)]:
            given = arguments[tensor.name]
            is_misplaced = given.stride() != tensor.strides or given.data_ptr() % TENSOR_ALIGNMENT
            if is_misplaced and given.shape == tensor.shape and tensor.name not in pools:
                arguments[tensor.name] = given.new_empty_strided(tensor.shape, tensor.strides).copy_(given)
    return kernel(**arguments)


def _define(name: str, kernel: Kernel) -> Any:
    signature = kernel.op.signature
    types = {tensor.name: "Tensor" for tensor in signature.inputs} | dict.fromkeys(signature.scalars, "float")

    def run(*arguments: Any) -> Any:
        return _run(kernel, dict(zip(types, arguments, strict=True)))

    def describe_results(*arguments: Any) -> Any:
        shapes = {tensor.name: given.shape for tensor, given in zip(signature.inputs, arguments, strict=False)}
        sizes, results = signature.unchecked_sizes(shapes), []
        for tensor in signature.outputs:
            layout = ([evaluate(size, sizes) for size in own] for own in (tensor.shape, tensor.strides))
            results.append(arguments[0].new_empty_strided(*layout, dtype=getattr(torch, tensor.dtype.array_name)))
        return tuple(results) if len(results) > 1 else results[0]

    parameters = ", ".join(f"{kind} {parameter}" for parameter, kind in types.items())
    schema = f"({parameters}) -> ({', '.join('Tensor' for _ in signature.outputs)})"
    operator = torch.library.custom_op(f"{_NAMESPACE}::{name}", run, mutates_args=(), schema=schema)
    operator.register_fake(describe_results)
    return operator


def operator_named(name: str) -> Any:
    return getattr(getattr(torch.ops, _NAMESPACE), name).default


def registered_name(kernel: Kernel) -> str:
    if not isinstance(kernel, Kernel):
        raise InputError(f"kernel: expected one built kernel, such as module[name], got {kernel!r}")
    # An operator takes no size by name, so this raises for a ? that no shape shows.
    kernel.op.signature.unchecked_sizes({tensor.name: tensor.shape for tensor in kernel.op.typical.inputs})
    # PyTorch caches compiled graphs by operator name, so one name must always mean one computation.
    computation = json.dumps([kernel.op.key, kernel.config, kernel._library.manifest.arch_names], sort_keys=True)
    name = f"{kernel.name}_{digest(computation)[:12]}"
    with _LOCK:
        if name not in REGISTERED:
            REGISTERED[name] = _define(name, kernel)
    return name


def register(kernel: Kernel) -> Any:
    """An operator under `torch.ops.cutlass_gen` that takes the kernel's tensors and scalars. It has no gradient."""
    return operator_named(registered_name(kernel))
