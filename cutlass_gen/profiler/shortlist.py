"""Which candidates a search compiles, and in what groups it times them."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import takewhile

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
    def of(cls, op: Operation, arch: Arch, leaders: Iterable[Config]) -> "Candidate":
        return cls(tuple(tuple(leader.variants(op, arch)) for leader in leaders))

    @property
    def best_guess(self) -> Config:
        return self.groups[0][0]


def by_binary(estimates: Mapping[Config, float]) -> list[list[Config]]:
    """Best first. A cost model errs alike on all of one kernel and style, so a close rival gets every fourth place."""
    binaries: dict[object, list[Config]] = {}
    for config in estimates:
        binaries.setdefault(config.compiled_fields, []).append(config)
    best, seen, places = next(iter(estimates)), Counter[object](), {}
    for rank, (first, *_) in enumerate(binaries.values()):
        is_close = estimates[first] <= _CLOSE * estimates[best]
        is_rival = is_close if first.backend == best.backend else best.races_all_backends
        style = type(first), *(first[name] for name in first.style_fields)
        places[first] = min(rank, 4 * seen[style] + 1.5) if is_rival else rank
        seen[style] += 1
    return sorted(binaries.values(), key=lambda configs: places[configs[0]])


def shortlist(op: Operation, arch: Arch, estimates: Mapping[Config, float], most: int | None = None) -> list[Candidate]:
    """`estimates` come best first."""
    limit, binaries = _HOPELESS * min(estimates.values()), by_binary(estimates)[: most or _MOST_BINARIES]
    kept = binaries[:_FEWEST_BINARIES]
    kept += takewhile(lambda leaders: estimates[leaders[0]] <= limit, binaries[_FEWEST_BINARIES:])
    return [Candidate.of(op, arch, leaders[:_GROUPS_PER_BINARY]) for leaders in kept]
