"""Which candidates a search compiles, and in what groups it times them."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from cutlass_gen.core.target import Arch
from cutlass_gen.ops.config import Config
from cutlass_gen.ops.operation import Operation

_MOST_BINARIES = 24
_FEWEST_BINARIES = 12
_GROUPS_PER_BINARY = 4
_CLOSE, _HOPELESS = 1.15, 1.3  # Times the best estimate.


@dataclass(frozen=True)
class Candidate:
    """Configurations that share a binary. Those in one group differ only in ways that the cost model cannot see."""

    groups: tuple[tuple[Config, ...], ...]

    @classmethod
    def alone(cls, config: Config) -> "Candidate":
        return cls(((config,),))

    @property
    def best_guess(self) -> Config:
        return self.groups[0][0]


def by_binary(estimates: Mapping[Config, float]) -> list[list[Config]]:
    """Best first. A cost model errs alike on all of one kernel, so a close rival gets every fourth place."""
    binaries: dict[object, list[Config]] = {}
    for config in estimates:
        binaries.setdefault(config.compiled_fields, []).append(config)
    best, seen, places = next(iter(estimates)), Counter[type](), {}
    for rank, (first, *_) in enumerate(binaries.values()):
        is_close = first.backend == best.backend and estimates[first] <= _CLOSE * estimates[best]
        places[first] = min(rank, 4 * seen[type(first)] + 1.5) if is_close else rank
        seen[type(first)] += 1
    return sorted(binaries.values(), key=lambda configs: places[configs[0]])


def shortlist(
    op: Operation,
    arch: Arch,
    estimates: Mapping[Config, float],
    effort: str,
    favourite: Config | None = None,
    most: int | None = None,
) -> list[Candidate]:
    """`estimates` come best first. A `favourite`, such as a stale winner, goes before them all."""
    limit = _HOPELESS * min(estimates.values())
    candidates = [Candidate.alone(favourite)] if favourite else []
    for rank, leaders in enumerate(by_binary(estimates)):
        if effort != "max":
            if rank >= (most or _MOST_BINARIES) or (rank >= _FEWEST_BINARIES and estimates[leaders[0]] > limit):
                break
            leaders = leaders[:_GROUPS_PER_BINARY]
        candidates.append(Candidate(tuple(tuple(leader.variants(op, arch)) for leader in leaders)))
    return candidates
