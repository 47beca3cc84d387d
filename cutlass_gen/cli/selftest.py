"""Shows whether the kernels are right on this card, and how fast they are."""

import dataclasses
from collections.abc import Mapping, Sequence

import click

from cutlass_gen.cli import options
from cutlass_gen.cli.tables import print_results, print_table
from cutlass_gen.core.errors import Error, ProfileError, log
from cutlass_gen.core.storage import empty_cache
from cutlass_gen.core.target import Arch, arch_to_tune
from cutlass_gen.ops import FAMILIES
from cutlass_gen.ops.attention.description import Attention
from cutlass_gen.ops.candidates import backends
from cutlass_gen.ops.conv.description import Conv2d
from cutlass_gen.ops.gemm.description import Gemm
from cutlass_gen.ops.operation import Operation
from cutlass_gen.profiler.executor import Executor, local_executor, local_gpus
from cutlass_gen.profiler.results import EFFORTS, Result
from cutlass_gen.profiler.search import Search
from cutlass_gen.report.baselines import measure_baselines, why_no_baselines
from cutlass_gen.toolchain.discovery import find_nvcc

# In float16 and of modest size, so that every card takes them.
_TYPICAL = (
    Gemm(m=4096, n=4096, k=4096, name="gemm_large"),
    Gemm(m=1536, n=3072, k=768, epilogue="bias_gelu", name="gemm_bias_gelu"),
    Gemm(m=8, n=6144, k=4096, name="gemm_few_rows"),
    Conv2d(batch=16, height=28, width=28, in_channels=128, out_channels=128, kernel=3, padding=1, name="conv_3x3"),
    Attention(batch=8, seq_q=1024, heads=12, head_dim=64, name="attention_encoder"),
    Attention(batch=1, seq_q=2048, heads=32, kv_heads=8, head_dim=128, causal=True, name="attention_prefill"),
    Attention(batch=8, seq_q=1, seq_kv=4096, heads=32, kv_heads=8, head_dim=128, name="attention_decoding"),
)


class _Checks:
    """A search compares each candidate with float64, in a process that may crash, and drops those that fail."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self.passed = 0
        self.failed: list[tuple[str, str, str]] = []  # The operation, the kernel and the reason.

    def search(self, ops: Sequence[Operation], search: Search) -> Mapping[str, Result]:
        results: Mapping[str, Result]
        try:
            results = search.run(ops, self._executor)
        except ProfileError as error:
            results = error.results
            self.failed += [(op.summary, "all", error.failures[op.name]) for op in ops if op.name in error.failures]
        for result in results.values():
            self.passed += sum(trial.error is None for trial in result.trials)
            self.failed += [(result.op.summary, own.config.label, own.error) for own in result.trials if own.error]
        return results


def _awkward_cases(arch: Arch, backend: str) -> list[Operation]:
    examples = (op for family in FAMILIES.values() for op in family.examples() if backend in backends(op, arch))
    return [dataclasses.replace(op, name=f"{backend}_{op.family}_{index}") for index, op in enumerate(examples)]


@click.command()
@options.tuned_arch
@click.option("--effort", type=click.Choice(EFFORTS), default="default", help="For the operations that are timed.")
@options.backend
@options.jobs
@click.option("--device", type=int, help="The GPU's number. Default: the first.")
def selftest(arch: str | None, effort: str, backend: str | None, jobs: int | None, device: int | None) -> None:
    """Check kernels against float64 on this GPU, and time typical ones beside PyTorch. Takes some minutes."""
    search = Search(effort, backend, jobs, arch=arch)
    executor = local_executor(local_gpus(None if device is None else [device]))
    target, checks = arch_to_tune(executor.gpu, arch), _Checks(executor)
    # Cached winners would not be checked again.
    with empty_cache():
        results = checks.search([op for op in _TYPICAL if backend in (None, *backends(op, target))], search)
        for own in [backend] if backend else ("direct", "classic"):
            checks.search(_awkward_cases(target, own), dataclasses.replace(search, effort="first", backend=own))
        if obstacle := why_no_baselines():
            log.warning("No baselines: %s", obstacle)
        baselines = None if obstacle else measure_baselines(results, target.name, executor.gpu.ordinal)

    click.echo(f"{executor.gpu.model}, kernels for {target.name}, nvcc {find_nvcc().version}")
    print_results(results.values(), baselines=baselines)
    if checks.failed:
        print_table(("operation", "kernel", "failure"), checks.failed)
        raise Error(f"{len(checks.failed)} of {checks.passed + len(checks.failed)} checks failed")
    if not checks.passed:
        raise Error(f"backend: {target.name} has no {backend} kernels to check")
    click.echo(f"All {checks.passed} candidates agree with float64.")
