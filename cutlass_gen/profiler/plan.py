"""Plans the measurements of one operation: a single search, or one for each interval of its ranges."""

from dataclasses import dataclass

from cutlass_gen.codegen.probes import Probe, checker_probe
from cutlass_gen.core.target import Arch
from cutlass_gen.ops.candidates import ranked
from cutlass_gen.ops.config import Config
from cutlass_gen.ops.intervals import COARSE, FINE, estimates_within, intervals
from cutlass_gen.ops.operation import Operation
from cutlass_gen.ops.ranged import AnyConfig, Sizes
from cutlass_gen.profiler.shortlist import Candidate, shortlist

# The far corner of several ranges is often larger than any real call, or than the GPU.
_MOST_BYTES = 2 * 2**30
_MOST_MICROSECONDS = 10_000
_BINARIES_AN_INTERVAL = 6  # The winners of the intervals before it compete as well.
_FALLBACKS_AN_INTERVAL = 3


@dataclass(frozen=True)
class SearchPlan:
    op: Operation  # Of fixed sizes.
    candidates: list[Candidate]
    expected_microseconds: float
    checker: Probe


def _search_plan(op: Operation, estimates: dict[Config, float], candidates: list[Candidate]) -> SearchPlan:
    return SearchPlan(op, candidates, min(estimates.values()), checker_probe(op))


def plan_search(
    op: Operation, arch: Arch, backend: str | None, effort: str, old_winner: AnyConfig | None
) -> dict[Sizes, SearchPlan | None]:
    """By upper sizes. Without a plan, an interval is left to the cost model."""
    if not op.dims:
        estimates = ranked(op, arch, backend, fallbacks=effort == "max")
        favourite = old_winner if isinstance(old_winner, Config) else None
        return {(): _search_plan(op, estimates, shortlist(op, arch, estimates, effort, favourite))}
    plans: dict[Sizes, SearchPlan | None] = {}
    for upper in intervals(op, COARSE if effort == "first" else FINE):
        fixed = op.typical_up_to(upper)
        everything = estimates_within(op, upper, arch, backend, fallbacks=effort == "max")
        fallbacks = {
            c: estimate for c, estimate in everything.items() if backend is None and c.is_fallback(fixed, arch)
        }
        estimates = {c: estimate for c, estimate in everything.items() if c not in fallbacks}
        if plans and (fixed.bytes_moved > _MOST_BYTES or min(estimates.values()) > _MOST_MICROSECONDS):
            plans[upper] = None
            continue
        most = None if effort == "max" else _BINARIES_AN_INTERVAL
        candidates = shortlist(fixed, arch, estimates, "default", most=most)
        if fallbacks:
            candidates += shortlist(fixed, arch, fallbacks, "default", most=_FALLBACKS_AN_INTERVAL)
        plans[upper] = _search_plan(fixed, estimates, candidates)
    return plans


def is_measurable(op: Operation) -> bool:
    """Nobody knows which sizes a ? will have, and an empty output launches nothing."""
    return all(dim.high is not None for dim in op.dims) and op.typical.output_size > 0
