"""The command that tunes and explains."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from cutlass_gen.cli import options
from cutlass_gen.cli.tables import print_results
from cutlass_gen.core.errors import Error, ProfileError, log
from cutlass_gen.core.target import arch_to_tune
from cutlass_gen.profiler.results import EFFORTS, Result
from cutlass_gen.profiler.search import Search, executor_for
from cutlass_gen.report import page
from cutlass_gen.report.baselines import Baseline, measure_baselines, why_no_baselines
from cutlass_gen.runtime import driver


def _as_json(results: Mapping[str, Result], baselines: Mapping[str, Baseline] | None) -> str:
    def fields(result: Result) -> dict[str, Any]:
        own = vars(result) | {"op": result.op.to_dict(), "tflops": result.tflops}
        own["trials"] = [trial.to_dict() for trial in result.trials]
        if baselines is not None:
            own["baseline"] = (found := baselines.get(result.op.name)) and vars(found)
        return own

    return json.dumps({name: fields(result) for name, result in results.items()}, indent=1)


@click.command()
@options.workload
@click.option("--effort", type=click.Choice(EFFORTS), default="default", help="One candidate, the promising, or all.")
@options.tuned_arch
@options.backend
@options.jobs
@click.option("--budget", type=float, help="Seconds after which each operation keeps its best so far.")
@options.devices
@options.ray
@click.option("--gpu", help="The model to time on, where a cluster has several.")
@click.option("--baseline", is_flag=True, help="Time PyTorch's fastest form beside each winner.")
@click.option("--report", type=click.Path(dir_okay=False, path_type=Path), help="Write an HTML page of the results.")
@options.as_json
def profile(
    what: options.Workload,
    stem: str | None,
    devices: list[int] | None,
    ray: str | None,
    gpu: str | None,
    baseline: bool,
    report: Path | None,
    as_json: bool,
    **settings: Any,
) -> None:
    """Compile, check and time candidates on the GPU, and cache the best."""
    search = Search(**settings, apart=isinstance(what, list))
    if report:
        page.check_replaceable(report)
    with executor_for(devices, ray, gpu) as executor:
        timed_on, arch = executor.gpu, arch_to_tune(executor.gpu, search.arch)
        ops = options.operations_of(what, arch, search.backend)
        here = driver.gpu_if_present() if ray else timed_on
        if here and here.model == timed_on.model:
            obstacle = why_no_baselines() if baseline or report else None
        else:
            obstacle = f"this machine has no {timed_on.model}"
        if baseline and obstacle:
            raise Error(f"baseline: {obstacle}")
        try:
            results, failures = search.run(ops, executor), {}
        except ProfileError as error:
            results, failures = error.results, error.failures

    compares = (baseline or report) and not obstacle
    baselines = measure_baselines(results, arch.name, here.ordinal) if here and compares else None
    if as_json:
        click.echo(_as_json(results, baselines))
    elif results:
        print_results(results.values(), baselines=baselines)
    if report:
        page.write(report, stem or ops[0].name, timed_on.model, arch, results, failures, baselines or {}, obstacle)
        log.info("Wrote the report to %s", report)
    if failures:
        raise ProfileError(failures)
