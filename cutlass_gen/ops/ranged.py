"""The configuration of an operation with ranges, and the cases among which its C function chooses."""

import bisect
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from cutlass_gen.core.errors import InputError
from cutlass_gen.core.frozen import FrozenList
from cutlass_gen.core.target import Arch
from cutlass_gen.ops.config import Config, KernelPlan
from cutlass_gen.ops.operation import Operation

Sizes = tuple[int, ...]  # One for each of an operation's dimensions.

_MULTIPLES = (1, 2, 4, 8, 16)  # No access is wider than 16 elements.


class RangedConfig(FrozenList[Any]):
    """Pairs of upper sizes and a configuration. A call runs the first that covers its sizes and can take them."""

    @classmethod
    def of(cls, pairs: Iterable[tuple[Sequence[int], Config]]) -> "RangedConfig":
        return cls(FrozenList((FrozenList(upper), config)) for upper, config in pairs)

    @property
    def backend(self) -> str | None:
        backends = {config.backend for _, config in self}
        return backends.pop() if len(backends) == 1 else None

    @property
    def label(self) -> str:
        kernels = len({config.compiled_fields for _, config in self})
        return self[0][1].label if len(self) == 1 else f"{kernels} kernel(s) over {len(self)} intervals"


AnyConfig = Config | RangedConfig


@dataclass(frozen=True)
class Case:
    """One kernel with one schedule, and for each dimension the sizes that it takes."""

    op: Operation  # Of fixed sizes: the one that the kernel is rendered for.
    config: Config
    plan: KernelPlan
    workspace_size: int
    lowest: Sizes = ()
    highest: Sizes = ()
    multiples: Sizes = ()

    def takes_everything(self, op: Operation) -> bool:
        limits = op.smallest_sizes, op.largest_sizes, (1,) * len(op.dims)
        return (self.lowest, self.highest, self.multiples) == limits


def _replaced(sizes: Sizes, index: int, size: int) -> Sizes:
    return (*sizes[:index], size, *sizes[index + 1 :])


def _odd_multiple(multiple: int, near: int) -> int:
    return multiple * ((near // multiple - 1) | 1)


def workspace_up_to(op: Operation, upper: Sizes, config: Config, arch: Arch) -> int | None:
    """None if it has no bound. For one configuration, the need never shrinks as a size grows."""
    typical = op.typical_sizes(upper)
    if config.plan(op.at(typical), arch).workspace_size == 0:
        return 0
    ends = list(zip(op.open_ends(upper), typical, upper, strict=True))
    corners = ([min(growth * near, size) if is_open else size for is_open, near, size in ends] for growth in (1, 2))
    need, grown = (config.plan(op.at(corner), arch).workspace_size for corner in corners)
    return need if need == grown else None


def _case(op: Operation, upper: Sizes, sizes: Sizes, config: Config, arch: Arch) -> Case | None:
    """Finds how far the kernel for `sizes` reaches.

    Larger and better aligned sizes never ask more of it, except for too many blocks, which its launch refuses.
    """
    if config.rejection(op.at(sizes), arch) or (workspace_size := workspace_up_to(op, upper, config, arch)) is None:
        return None
    plan = config.plan(op.at(sizes), arch)

    def takes(trial: Sizes) -> bool:
        other = None if config.rejection(op.at(trial), arch) else config.plan(op.at(trial), arch)
        return other is not None and (other.constants, other.alignments) == (plan.constants, plan.alignments)

    def least_multiple(index: int) -> int:
        size = sizes[index]
        smaller = (multiple for multiple in _MULTIPLES if size % (2 * multiple) == 0)
        fitting = (multiple for multiple in smaller if takes(_replaced(sizes, index, _odd_multiple(multiple, size))))
        return next(fitting, math.gcd(size, _MULTIPLES[-1]))

    multiples = tuple(map(least_multiple, range(len(sizes))))
    if not takes(tuple(map(_odd_multiple, multiples, sizes))):  # A stride may be a product of several sizes.
        multiples = tuple(math.gcd(size, _MULTIPLES[-1]) for size in sizes)

    def least_size(index: int) -> int:
        low, step = op.smallest_sizes[index], multiples[index]
        options = range(low + -low % step, sizes[index], step)

        def is_legal(size: int) -> bool:
            trial = _replaced(sizes, index, size)
            if takes(trial):
                return True
            # A better aligned size may have a plan of its own, and still suits this one.
            is_better = size > 0 and size % (2 * step) == 0 and config.rejection(op.at(trial), arch) is None
            return is_better and takes(_replaced(sizes, index, size + step))

        if not options or is_legal(options[0]):
            return low
        return options.start + step * bisect.bisect_left(options, True, key=is_legal)

    return Case(op.at(sizes), config, plan, workspace_size, tuple(map(least_size, range(len(sizes)))), upper, multiples)


def odd_sizes(op: Operation, upper: Sizes) -> Sizes:
    """Typical sizes with the worst alignment."""
    return tuple(_odd_multiple(1, size) for size in op.typical_sizes(upper))


def cases_of(op: Operation, upper: Sizes, config: Config, arch: Arch) -> Iterator[Case]:
    """The kernel for aligned sizes, then the one for any sizes if the configuration has another for those."""
    if aligned := _case(op, upper, op.typical_sizes(upper), config, arch):
        yield aligned
        if max(aligned.multiples) > 1 and (odd := _case(op, upper, odd_sizes(op, upper), config, arch)):
            yield odd


def cases(op: Operation, config: AnyConfig, arch: Arch) -> list[Case]:
    """In the order in which a call tries them. Refuses a configuration that leaves any size without a kernel."""
    if isinstance(config, Config):
        if reason := config.rejection(op, arch):
            raise InputError(f"config: cannot run {op.name} on {arch.name}: {config.backend} {reason}")
        plan = config.plan(op, arch)
        return [Case(op, config, plan, plan.workspace_size)]
    found: list[Case] = []
    for upper, own in config:
        if not (added := list(cases_of(op, tuple(upper), own, arch))):
            cases(op.typical_up_to(upper), own, arch)  # Raises if the fault is not in the workspace.
            raise InputError(f"config: {own.label} needs a workspace that has no bound; give {op.name} smaller ranges")
        found += added
    if not (found and found[-1].takes_everything(op)):
        raise InputError(f"config: its last entry must take every size of {op.name}")
    return found
