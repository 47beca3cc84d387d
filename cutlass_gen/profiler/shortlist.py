"""Which candidates a search compiles, and in what groups it times them."""

from collections.abc import Mapping
from dataclasses import dataclass

from cutlass_gen.ops.config import Config

_MOST_BINARIES = 44
_FEWEST_BINARIES = 16
_HOPELESS = 1.3  # Times the best estimate.
_GROUPS_PER_BINARY = 4


@dataclass(frozen=True)
class Contender:
    """Configurations that share a binary. Those in one group differ only in ways that the cost model cannot see."""

    groups: tuple[tuple[Config, ...], ...]

    @property
    def best_guess(self) -> Config:
        return self.groups[0][0]


def shortlist(estimates: Mapping[Config, float], effort: str, favourite: Config | None = None) -> list[Contender]:
    """`estimates` come best first. A `favourite`, such as a stale winner, goes before them all."""
    binaries: dict[object, dict[float, list[Config]]] = {}
    for config, estimate in estimates.items():
        binaries.setdefault(config.compiled_fields, {}).setdefault(estimate, []).append(config)
    limit = _HOPELESS * min(estimates.values())
    contenders = [Contender(((favourite,),))] if favourite else []
    for rank, by_estimate in enumerate(binaries.values()):
        groups = [tuple(group) for group in by_estimate.values()]
        if effort != "max":
            if rank >= _MOST_BINARIES or (rank >= _FEWEST_BINARIES and min(by_estimate) > limit):
                break
            groups = groups[:_GROUPS_PER_BINARY]
        contenders.append(Contender(tuple(groups)))
    return contenders
