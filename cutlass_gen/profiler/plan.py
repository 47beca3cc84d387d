"""Plans the measurements of one operation: a single search, or one for each interval of its ranges."""

from dataclasses import dataclass

from cutlass_gen.codegen.probes import Probe, checker_probe
from cutlass_gen.core.target import Arch
from cutlass_gen.ops.candidates import ranked
from cutlass_gen.ops.config import Config
from cutlass_gen.ops.intervals import COARSE, FINE, estimates_within, intervals, usable_in
from cutlass_gen.ops.operation import Operation
from cutlass_gen.ops.ranged import AnyConfig, Sizes
from cutlass_gen.profiler.shortlist import Candidate, by_binary, shortlist

# The far corner of several ranges is often larger than any real call, or than the GPU.
_MOST_BYTES = 2 * 2**30
_MOST_MICROSECONDS = 10_000
_BINARIES_AN_INTERVAL = 7  # The winners of the intervals before it compete as well.
_NOMINEES = 3
_NEWCOMER_HANDICAP = 1.03
_FALLBACKS_AN_INTERVAL = 3


@dataclass(frozen=True)
class SearchPlan:
    op: Operation  # Of fixed sizes.
    candidates: list[Candidate]
    expected_microseconds: float
    checker: Probe


def plan_search(
    op: Operation, arch: Arch, backend: str | None, effort: str, old_winner: AnyConfig | None
) -> dict[Sizes, SearchPlan | None]:
    """By upper sizes. Without a plan, an interval is left to the cost model. An old winner is timed first."""
    if not op.dims:
        estimates = ranked(op, arch, backend, fallbacks=effort == "max")
        candidates = [Candidate(((old_winner,),))] if isinstance(old_winner, Config) else []
        if effort == "max":
            candidates += [Candidate.of(op, arch, leaders) for leaders in by_binary(estimates)]
        else:
            candidates += shortlist(op, arch, estimates)
        return {(): SearchPlan(op, candidates, min(estimates.values()), checker_probe(op))}
    plans: dict[Sizes, SearchPlan | None] = dict.fromkeys(intervals(op, COARSE if effort == "first" else FINE))
    measurable: dict[Sizes, dict[Config, float]] = {}
    for upper in plans:
        fixed, estimates = op.typical_up_to(upper), estimates_within(op, upper, arch, backend, effort == "max")
        if not measurable or (fixed.bytes_moved <= _MOST_BYTES and min(estimates.values()) <= _MOST_MICROSECONDS):
            measurable[upper] = estimates
    if effort != "max":
        measurable = _among_nominees(op, arch, measurable)
    for upper, estimates in measurable.items():
        fixed, most = op.typical_up_to(upper), None if effort == "max" else _BINARIES_AN_INTERVAL
        fallbacks = {c: estimates.pop(c) for c in list(estimates) if not backend and c.is_fallback(fixed, arch)}
        candidates = shortlist(fixed, arch, estimates, most)
        if fallbacks:
            candidates += shortlist(fixed, arch, fallbacks, _FALLBACKS_AN_INTERVAL)
        plans[upper] = SearchPlan(fixed, candidates, min(estimates.values()), checker_probe(fixed))
    return plans


def _best_first(estimates: dict[Config, float]) -> dict[Config, float]:
    return dict(sorted(estimates.items(), key=lambda item: item[1]))


def _among_nominees(
    op: Operation, arch: Arch, estimates: dict[Sizes, dict[Config, float]]
) -> dict[Sizes, dict[Config, float]]:
    """Each interval nominates a few kernels, and all then choose among those.

    That leaves fewer to compile, and times each at enough sizes to show which others it can replace.
    """
    nominees: dict[object, Config] = {}

    def nominate(own: dict[Config, float], count: int) -> None:
        handicapped = {c: own[c] * (1 if c.compiled_fields in nominees else _NEWCOMER_HANDICAP) for c in own}
        nominees.update({c.compiled_fields: c for c, *_ in by_binary(_best_first(handicapped))[:count]})

    for own in estimates.values():
        nominate(own, _NOMINEES)
    if len(nominees) < _BINARIES_AN_INTERVAL:  # The intervals are few, or they agree.
        nominate(estimates[max(estimates)], _BINARIES_AN_INTERVAL)
    narrowed = {}
    for upper, own in estimates.items():
        fixed, listed = op.typical_up_to(upper), {c: own[c] for c in own if c.compiled_fields in nominees}
        known, backends = {c.compiled_fields for c in listed}, {c.backend for c in own}
        unlisted = (c for kernel, c in nominees.items() if kernel not in known and c.backend in backends)
        rescheduled = (next(c.variants(fixed, arch)) for c in usable_in(op, upper, arch, unlisted))
        narrowed[upper] = _best_first(listed | {c: c.estimate(fixed, arch) for c in rescheduled})
    return narrowed


def is_measurable(op: Operation) -> bool:
    """Nobody knows which sizes a ? will have, and an empty output launches nothing."""
    return all(dim.high is not None for dim in op.dims) and op.typical.output_size > 0
