"""Sources emitted for older GPUs, compiled for this one so that their values can be checked."""

import dataclasses

import pytest

import cutlass_gen as cg
from cutlass_gen.core import target
from cutlass_gen.ops.candidates import backends
from tests.gpu.harness import Library
from tests.support import all_examples, build_each, first_of_each_kernel

ARCHS = ("sm_75", "sm_80", "sm_86", "sm_89")
LARGE = cg.Gemm(m=1820, n=768, k=768, epilogue="bias_gelu", name="large")


def cases(arch):
    # sm_86 and sm_89 differ from sm_80 only in which tiles fit.
    examples = all_examples() if arch in ARCHS[:2] else {op.family: op for op in all_examples()}.values()
    if arch == "sm_75":
        examples = [dataclasses.replace(op, dtype="float16") if op.dtype == "bfloat16" else op for op in examples]
    ops = [op for op in (*examples, LARGE) if backends(op, target.parse_arch(arch))]
    return {op: first_of_each_kernel(op, arch)["classic"] for op in ops}


@pytest.mark.parametrize("arch", ARCHS)
def test_values(arch, tmp_path, monkeypatch):
    monkeypatch.setattr(target.Arch, "gencode", "-gencode=arch=compute_90,code=sm_90")
    library = Library(build_each(cases(arch), "older", arch), tmp_path)
    for name in library.module:
        library.call(name).assert_right()
