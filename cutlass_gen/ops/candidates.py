"""Lists an operation's legal configurations."""

import dataclasses
from collections.abc import Iterable

from cutlass_gen.core.errors import InputError
from cutlass_gen.core.target import Arch, Feature
from cutlass_gen.ops import FAMILIES
from cutlass_gen.ops.config import Config, check_backend
from cutlass_gen.ops.conv.description import Conv2d
from cutlass_gen.ops.conv.direct import window_rejection
from cutlass_gen.ops.gemm.description import AnyGemm
from cutlass_gen.ops.gemm.direct import load_rejection
from cutlass_gen.ops.gemm.product import Product
from cutlass_gen.ops.operation import Operation


def _rejections(op: Operation, arch: Arch, backend: str | None = None) -> dict[type[Config], str | None]:
    kernels = (own for own in FAMILIES[op.family].kernels if backend in (None, own.backend) and own.suits(op, arch))
    return {kernel: kernel.kernel_rejection(op.typical, arch) for kernel in kernels}


def backends(op: Operation, arch: Arch) -> list[str]:
    """The back ends that can run the operation."""
    return sorted({kernel.backend for kernel, rejection in _rejections(op, arch).items() if rejection is None})


def was_the_only_backend(op: Operation, arch: Arch, backend: str | None) -> bool:
    """In the first release, whose exports name that back end for what was a search of all.

    `direct` was then only for Hopper, and did not pack inputs.
    """
    if [own for own in backends(op, arch) if own != "direct"] != [backend]:
        return False
    if not arch.has(Feature.WGMMA):
        return True
    if backend != "classic" or not isinstance(fixed := op.typical, Product):
        return False
    windows = isinstance(fixed, Conv2d) and window_rejection(fixed)
    return bool(fixed.input_type.bits != 16 or load_rejection(fixed) or windows)


def usable_kernels(op: Operation, arch: Arch, backend: str | None) -> list[type[Config]]:
    check_backend(backend)
    rejections = _rejections(op, arch, backend)
    if usable := [kernel for kernel, rejection in rejections.items() if rejection is None]:
        return usable
    reasons = "; ".join(dict.fromkeys(f"{kernel.backend} {rejection}" for kernel, rejection in rejections.items()))
    if others := backends(op, arch):
        reasons = reasons or f"there are no {backend} kernels for {op.kind}"
        raise InputError(f"backend: cannot run {op.name} on {arch.name}: {reasons}. Use {' or '.join(others)}.")
    raise InputError(f"arch: cannot run {op.name} on {arch.name}: {reasons}")


def check_runnable(ops: Iterable[Operation], arch: Arch, backend: str | None) -> None:
    """The error lists every operation that cannot run."""
    check_backend(backend)
    problems = []
    for op in ops:
        try:
            usable_kernels(op, arch, backend)
        except InputError as error:
            problems.append(str(error))
    if problems:
        raise InputError("\n".join(problems))


def copy_allowance(op: Operation) -> int:
    """For copies of its inputs. Padding, unfolding and overlapping batches can make them far larger than the inputs."""
    return 2**28 + 2 * op.bytes_moved


def ranked(op: Operation, arch: Arch, backend: str | None = None, fallbacks: bool = False) -> dict[Config, float]:
    """Each candidate that the cost model can tell from the others, with its estimate. Best first, fallbacks last."""
    if isinstance(op, AnyGemm) and op.side_inputs and op.output_size == 0:  # Any kernel will do, since none is run.
        op = dataclasses.replace(op, m=op.m or 1, n=op.n or 8, ldd=None)
    usable = usable_kernels(op, arch, backend)
    held_back = {kernel for kernel in usable if backend is None and kernel.is_fallback(op, arch)}
    space = (config for kernel in usable if fallbacks or kernel not in held_back for config in kernel.space(op, arch))
    estimates = {config: config.estimate(op, arch) for config in space if config.config_rejection(op, arch) is None}
    if not estimates:
        if backend is not None:
            others = sorted({config.backend for config in ranked(op, arch)})
            raise InputError(f"backend: {op.name} is too large for one {backend} launch. Use {' or '.join(others)}.")
        fields = ", ".join(size for size in op.sizes if hasattr(op, size))
        raise InputError(f"{fields}: {op.name} is too large for one launch")
    allowance = copy_allowance(op)
    estimates = {c: estimate for c, estimate in estimates.items() if c.copied_bytes(op) <= allowance} or estimates
    return dict(sorted(estimates.items(), key=lambda item: (type(item[0]) in held_back, item[1])))
