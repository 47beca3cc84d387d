"""Sources emitted for other GPUs, compiled for this one so that their values can be checked."""

import dataclasses

import pytest

from cutlass_gen.core.target import ARCHS, HOPPER
from cutlass_gen.ops.candidates import backends
from tests.gpu.harness import Library, compiling_for_hopper
from tests.support import TYPICAL, all_examples, build_each, on_every_kernel


def cases(arch):
    if arch.name not in ("sm_75", "sm_80"):  # Later ones have sm_80's sources, but for which tiles fit.
        wanted = ("direct", "classic") if arch.name in ("sm_86", "sm_89") else ("direct",)
        return {op: config for op, config in on_every_kernel(TYPICAL, arch.name).items() if config.backend in wanted}
    examples = all_examples()
    if arch.name == "sm_75":
        examples = [dataclasses.replace(op, dtype="float16") if op.dtype == "bfloat16" else op for op in examples]
    return on_every_kernel((op for op in (*examples, *TYPICAL) if backends(op, arch)), arch.name)


@pytest.mark.parametrize("arch", [arch for arch in ARCHS if arch != HOPPER], ids=lambda arch: arch.name)
def test_values(arch, tmp_path):
    with compiling_for_hopper():
        library = Library(build_each(cases(arch), "other", arch.name), tmp_path)
    for name in library.module:
        library.call(name).assert_right()
