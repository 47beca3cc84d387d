"""One HTML page about a search, which needs nothing beside it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from cutlass_gen.codegen.rendering import render
from cutlass_gen.core.errors import InputError
from cutlass_gen.core.storage import SIGNATURE, check_writable, opening_of, publish
from cutlass_gen.core.target import Arch
from cutlass_gen.ops.operation import Operation
from cutlass_gen.profiler.results import Result
from cutlass_gen.report.baselines import Baseline
from cutlass_gen.report.rates import Rates, rates_of
from cutlass_gen.report.scales import LogScale, label_heights


@dataclass(frozen=True)
class _Point:
    """One measurement of a kernel that ships."""

    op: Operation
    microseconds: float
    rates: Rates
    label: str
    sizes: tuple[int, ...] = ()

    @property
    def floor(self) -> float:
        return self.rates.floor(self.op)

    @property
    def tflops(self) -> float:
        return self.op.tflops(self.microseconds)

    @property
    def intensity(self) -> float:
        return self.op.flops / self.op.bytes_moved


@dataclass(frozen=True)
class _Section:
    result: Result
    baseline: Baseline | None
    rates: Rates

    @property
    def point(self) -> _Point | None:
        if not (self.result.trials and self.result.microseconds):
            return None
        microseconds = self.baseline.winner_microseconds if self.baseline else self.result.microseconds
        return _Point(self.result.measured_op, microseconds, self.rates, self.result.config.label)

    @property
    def by_size(self) -> list[_Point]:
        op = self.result.op
        shipped = (self.result.shipped if op.dims else {}).items()
        return [
            _Point(op.at(sizes), t.microseconds, self.rates, t.config.label, sizes)
            for sizes, t in shipped
            if t.microseconds
        ]

    @property
    def spread(self) -> list[tuple[float, str, str]]:
        """Each timed candidate's time over that of the winner at its sizes, its back end and its label."""
        winners = {sizes: trial.microseconds for sizes, trial in self.result.shipped.items()}
        timed = ((trial, trial.microseconds, winners[trial.sizes]) for trial in self.result.trials)
        return [(own / best, trial.config.backend, trial.config.label) for trial, own, best in timed if own and best]


def check_replaceable(file: Path) -> None:
    """Before the search, so that none is wasted."""
    check_writable(file.parent)
    opening = f"<!DOCTYPE html>\n<!-- {SIGNATURE}|$".encode()
    if file.exists() and not (file.is_file() and re.match(opening, opening_of(file))):
        raise InputError(f"report: {file} exists and is not a report; move it or choose another name")


def write(
    file: Path,
    title: str,
    gpu: str,
    arch: Arch,
    results: Mapping[str, Result],
    failures: Mapping[str, str],
    baselines: Mapping[str, Baseline],
    why_no_baselines: str | None,
) -> None:
    rates = rates_of(gpu, arch)
    page = render(
        "report/page.html.j2",
        arch,
        title=title,
        gpu=gpu,
        rates=rates,
        sections=[_Section(result, baselines.get(name), rates) for name, result in results.items()],
        failures=failures,
        why_no_baselines=why_no_baselines,
        log_scale=LogScale.around,
        label_heights=label_heights,
    )
    publish(file.parent, {file.name: page.encode(errors="replace")})
