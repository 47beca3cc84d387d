"""Keeps the kernels of a range few, since each adds to the library and to the time it takes to load."""

from collections.abc import Iterable, Mapping, Sequence

from cutlass_gen.ops.config import Config
from cutlass_gen.ops.ranged import Sizes
from cutlass_gen.profiler.results import Trial

MOST_KERNELS = 12  # One of them is left for the sizes that no winner takes.
MOST_LOSS = 1.02


def pruned(measured: Mapping[Sizes, Sequence[Trial]], needed: Iterable[Config]) -> dict[Sizes, list[Trial]]:
    """Each interval's trials, led by the one that ships. With too many kernels, covers the intervals greedily."""
    fixed = {config.compiled_fields for config in needed}
    if len(fixed | {trials[0].config.compiled_fields for trials in measured.values()}) < MOST_KERNELS:
        return {upper: list(trials) for upper, trials in measured.items()}
    options = {upper: [t for t in own if t.is_close(own[0], MOST_LOSS)] for upper, own in measured.items()}
    covers = [dict.fromkeys(trial.config.compiled_fields for trial in trials) for trials in options.values()]
    kept = set(fixed)
    while uncovered := [kernels for kernels in covers if kept.isdisjoint(kernels)]:
        # One of the scarcest interval's kernels is needed anyway.
        scarcest = min(uncovered, key=len)
        kept.add(max(scarcest, key=lambda kernel: sum(kernel in own for own in uncovered)))
    for kernel in dict.fromkeys(kernel for kernels in covers for kernel in kernels):  # Later ones may have covered it.
        if kernel not in fixed and all((kept - {kernel}) & kernels.keys() for kernels in covers):
            kept.discard(kernel)
    shipped = {upper: next(t for t in trials if t.config.compiled_fields in kept) for upper, trials in options.items()}
    return {upper: list(dict.fromkeys([shipped[upper], *trials])) for upper, trials in measured.items()}
