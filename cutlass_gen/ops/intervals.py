"""Cuts ranges into intervals, and gives each a configuration while keeping the kernels few."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from cutlass_gen.core.errors import InputError
from cutlass_gen.core.sizes import Dim, round_up
from cutlass_gen.core.target import Arch
from cutlass_gen.ops.candidates import backends, copy_allowance, ranked, usable_kernels
from cutlass_gen.ops.config import Config
from cutlass_gen.ops.operation import TYPICAL_LIMIT, Operation
from cutlass_gen.ops.ranged import AnyConfig, RangedConfig, Sizes, cases_of, odd_sizes, workspace_up_to

Preference = Callable[[Sizes, Config], bool]  # Of a configuration, up to some sizes. It goes before speed.

FINE, COARSE = 8, 1  # Steps to a doubling.
# From each size on, the smallest step. Times jump where a size needs another tile, so finer ones would find nothing.
_SMALLEST_STEPS = {512: 64, 64: 32, 16: 16}
# Up to about four waves of tiles, one more row of them costs so much that fine steps are halved. From eight on, a fine
# step is a whole wave and cannot follow them anyway, so it is doubled.
_FEW_OUTPUTS, _MANY_OUTPUTS = 2**24, 2**25
_MOST_INTERVALS = {FINE: 96, COARSE: 24}
_GUESS_TOLERANCE = 1.1  # The cost models cannot tell closer candidates apart.


def _ladder(op: Operation, dim: Dim, density: int) -> list[int]:
    """Upper ends of intervals."""
    # Each member of a batch brings tiles of its own, so there even the smallest sizes differ.
    rungs = [1 if dim == getattr(op, "batch", None) else 8]
    largest = op.largest_sizes[op.dims.index(dim)]
    while (last := rungs[-1]) < (dim.high or min(largest, TYPICAL_LIMIT)):
        octave = 1 << last.bit_length() - 1
        smallest = last if last < 16 else next(step for start, step in _SMALLEST_STEPS.items() if last >= start)
        outputs = op.at([max(dim.low, last)]).output_size if density == FINE else _FEW_OUTPUTS
        steps = 2 * density if outputs < _FEW_OUTPUTS else density if outputs < _MANY_OUTPUTS else density // 2
        # Where the step has just doubled, rounding keeps the ends on tiles' edges and powers of two.
        rungs.append(round_up(last + 1, max(smallest, octave // steps)))
    return [*(rung for rung in rungs[:-1] if rung >= dim.low), largest]


def intervals(op: Operation, density: int) -> list[Sizes]:
    """Upper corners, in an order in which the first that covers some sizes is also the tightest."""
    ladders = [_ladder(op, dim, density if len(op.dims) == 1 else COARSE) for dim in op.dims]
    while math.prod(map(len, ladders)) > _MOST_INTERVALS[density]:
        longest = max(reversed(ladders), key=len)
        longest[:] = longest[::-2][::-1]
    return list(itertools.product(*ladders))


def estimates_within(
    op: Operation, upper: Sizes, arch: Arch, backend: str | None, fallbacks: bool = False
) -> dict[Config, float]:
    """Candidates for one interval, best first. Where `backend` cannot take it, the others may."""
    fixed = op.typical_up_to(upper)
    estimates = ranked(fixed, arch, backend if backend in backends(fixed, arch) else None, fallbacks)
    doubtful = estimates if any(op.open_ends(upper)) else [config for config in estimates if config.copied_bytes(fixed)]
    costly = {config for config in doubtful if not _is_affordable(op, upper, config, arch)}
    if len(costly) < len(estimates):
        return {config: own for config, own in estimates.items() if config not in costly} if costly else estimates
    if bounded := {c: own for c, own in estimates.items() if workspace_up_to(op, upper, c, arch) is not None}:
        return bounded
    raise _needs_range(op)


def _is_affordable(op: Operation, upper: Sizes, config: Config, arch: Arch) -> bool:
    """The workspace is reserved for the largest sizes, which may never come. So copies of inputs must stay modest."""
    copies = config.copied_bytes(op.typical_up_to(upper)) > 0
    if not (copies or any(op.open_ends(upper))):
        return True
    need = workspace_up_to(op, upper, config, arch)
    return need is not None and (not copies or need <= copy_allowance(op.at(op.smallest_sizes)))


def usable_in(op: Operation, upper: Sizes, arch: Arch, configs: Iterable[Config]) -> Iterator[Config]:
    """Those of other intervals' configurations that could serve this one."""
    fixed = op.typical_up_to(upper)
    legal = (own for own in configs if not own.rejection(fixed, arch))
    return (own for own in legal if own.carries_over(fixed, arch) and _is_affordable(op, upper, own, arch))


def _needs_range(op: Operation) -> InputError:
    names = ", ".join(dim.name for dim in op.dims)
    return InputError(f"{names}: the workspace of {op.name} grows with its sizes; give a range such as 1..8192, not ?")


def _any(upper: Sizes, config: Config) -> bool:
    return True


@dataclass
class Choices:
    """The configurations chosen so far, interval by interval."""

    op: Operation
    arch: Arch
    backend: str | None
    pairs: list[tuple[Sizes, Config]] = field(default_factory=list)
    is_preferred: Preference = _any

    def usable_in(self, upper: Sizes) -> Iterator[Config]:
        """Earlier kernels that could serve this interval too, each with its latest schedule."""
        latest = {config.compiled_fields: config for _, config in self.pairs}
        return usable_in(self.op, upper, self.arch, reversed(latest.values()))

    def best(self, times: Mapping[Config, float], tolerance: float) -> Config:
        """The fastest, except that a new kernel must win by `tolerance`, and a new interval by half as much."""
        kernels = {config.compiled_fields for _, config in self.pairs}
        previous = self.pairs[-1][1] if self.pairs else None

        def cost(config: Config) -> float:
            novelty = 0 if config == previous else 0.5 if config.compiled_fields in kernels else 1
            return times[config] * math.pow(tolerance, novelty)

        return min(times, key=cost)

    def guess(self, upper: Sizes) -> None:
        fixed = self.op.typical_up_to(upper)
        rescheduled = (next(config.variants(fixed, self.arch)) for config in self.usable_in(upper))
        earlier = {config: config.estimate(fixed, self.arch) for config in rescheduled}
        estimates = estimates_within(self.op, upper, self.arch, self.backend) | earlier
        estimates = {c: own for c, own in estimates.items() if self.is_preferred(upper, c)} or estimates
        self.pairs.append((upper, self.best(estimates, _GUESS_TOLERANCE)))

    def finish(self) -> RangedConfig:
        """Joins neighbours that agree, and adds a kernel for the sizes that none of the chosen takes."""
        runs = itertools.groupby(self.pairs, key=lambda pair: (pair[0][:-1], pair[1]))
        pairs = [last for _, (*_, last) in runs]
        if not self.takes_everything(*pairs[-1]):
            pairs.append((self.op.largest_sizes, self.catch_all()))
        return RangedConfig.of(pairs)

    def catch_all(self) -> Config:
        largest = self.op.largest_sizes
        odd = ranked(self.op.at(odd_sizes(self.op, largest)), self.arch, fallbacks=self.backend is not None)

        def reluctance(config: Config) -> tuple[bool, ...]:
            is_costly = not _is_affordable(self.op, largest, config, self.arch)
            return is_costly, self.backend not in (None, config.backend), not self.is_preferred(largest, config)

        for config in sorted(odd, key=reluctance):
            if self.takes_everything(largest, config):
                return config
        usable_kernels(self.op.at(self.op.smallest_sizes), self.arch, None)  # Raises if those sizes are the cause.
        raise _needs_range(self.op)

    def takes_everything(self, upper: Sizes, config: Config) -> bool:
        return any(case.takes_everything(self.op) for case in cases_of(self.op, upper, config, self.arch))


def best_guess(op: Operation, arch: Arch, backend: str | None, is_preferred: Preference = _any) -> AnyConfig:
    """What the cost models choose, for any operation."""
    if not op.dims:
        estimates = ranked(op, arch, backend)
        return next((config for config in estimates if is_preferred((), config)), next(iter(estimates)))
    choices = Choices(op, arch, backend, is_preferred=is_preferred)
    for upper in intervals(op, COARSE):
        choices.guess(upper)
    return choices.finish()


def every_candidate(op: Operation, arch: Arch, backend: str | None) -> dict[AnyConfig, float]:
    """With their estimates. For ranges: the best guess, then each that suits the largest sizes, used throughout."""
    if not op.dims:
        leaders = ranked(op, arch, backend, fallbacks=True)
        return {variant: estimate for config, estimate in leaders.items() for variant in config.variants(op, arch)}
    usable_kernels(op, arch, backend)
    choices, largest = Choices(op, arch, backend), op.largest_sizes
    estimates, fallback = estimates_within(op, largest, arch, backend, fallbacks=True), choices.catch_all()
    found = {best_guess(op, arch, backend): next(iter(estimates.values()))}
    for config, estimate in estimates.items():
        chain = [config] if choices.takes_everything(largest, config) else [config, fallback]
        found.setdefault(RangedConfig.of((largest, own) for own in chain), estimate)
    return found
