"""Plans the measurements of one operation: a single contest, or one for each interval of its ranges."""

from dataclasses import dataclass

from cutlass_gen.codegen import operations as emitter
from cutlass_gen.codegen.operations import Probe
from cutlass_gen.core.target import Arch
from cutlass_gen.ops.candidates import ranked
from cutlass_gen.ops.config import Config
from cutlass_gen.ops.intervals import COARSE, FINE, estimates_within, intervals
from cutlass_gen.ops.operation import Operation
from cutlass_gen.ops.ranged import AnyConfig, Sizes
from cutlass_gen.profiler.shortlist import Contender, shortlist

# The far corner of several ranges is often larger than any real call, or than the GPU.
_MOST_BYTES = 2 * 2**30
_MOST_MICROSECONDS = 10_000
_BINARIES_AN_INTERVAL = 10  # The winners of the intervals before it compete as well.
_RESERVES_AN_INTERVAL = 3


@dataclass(frozen=True)
class Contest:
    op: Operation  # Of fixed sizes.
    contenders: list[Contender]
    expected_microseconds: float
    checker: Probe


def _contest(op: Operation, estimates: dict[Config, float], contenders: list[Contender]) -> Contest:
    return Contest(op, contenders, min(estimates.values()), emitter.checker_probe(op))


def survey(
    op: Operation, arch: Arch, backend: str | None, effort: str, old_winner: AnyConfig | None
) -> dict[Sizes, Contest | None]:
    """By upper sizes. Without a contest, an interval is left to the cost model."""
    if not op.dims:
        estimates = ranked(op, arch, backend, reserves=effort == "max")
        favourite = old_winner if isinstance(old_winner, Config) else None
        return {(): _contest(op, estimates, shortlist(op, arch, estimates, effort, favourite))}
    contests: dict[Sizes, Contest | None] = {}
    for upper in intervals(op, COARSE if effort == "first" else FINE):
        fixed = op.typical_up_to(upper)
        everything = estimates_within(op, upper, arch, backend, reserves=effort == "max")
        reserves = {c: estimate for c, estimate in everything.items() if backend is None and c.is_reserve(fixed, arch)}
        estimates = {c: estimate for c, estimate in everything.items() if c not in reserves}
        if contests and (fixed.bytes_moved > _MOST_BYTES or min(estimates.values()) > _MOST_MICROSECONDS):
            contests[upper] = None
            continue
        most = None if effort == "max" else _BINARIES_AN_INTERVAL
        contenders = shortlist(fixed, arch, estimates, "default", most=most)
        if reserves:
            contenders += shortlist(fixed, arch, reserves, "default", most=_RESERVES_AN_INTERVAL)
        contests[upper] = _contest(fixed, estimates, contenders)
    return contests


def is_measurable(op: Operation) -> bool:
    """Nobody knows which sizes a ? will have, and an empty output launches nothing."""
    return all(dim.high is not None for dim in op.dims) and op.typical.out.size > 0
