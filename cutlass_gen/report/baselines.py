"""Times winners beside PyTorch, which is imported only then."""

import importlib.util
from collections.abc import Mapping
from dataclasses import dataclass

from cutlass_gen import api
from cutlass_gen.core.errors import log
from cutlass_gen.profiler.results import Result


@dataclass(frozen=True)
class Baseline:
    """Times taken side by side, chained or apart as the winner's search took them."""

    peer: str
    microseconds: float
    winner_microseconds: float

    @property
    def speedup(self) -> float:
        return self.microseconds / self.winner_microseconds


def why_no_baselines() -> str | None:
    if importlib.util.find_spec("torch") is None:
        return 'PyTorch is not installed; install the extra: pip install ".[torch]"'
    import torch

    return None if torch.cuda.is_available() else "this PyTorch finds no GPU"


def measure_baselines(results: Mapping[str, Result], arch: str, device: int) -> dict[str, Baseline]:
    """For those that were measured, and that PyTorch has a form of."""
    from cutlass_gen.profiler.peers.comparison import beside_fastest_peer

    measured = {name: result for name, result in results.items() if result.trials}
    if not measured:
        return {}
    log.info("Timing baselines")
    ops = [result.op for result in measured.values()]
    module = api.build(ops, arch, config={name: result.config for name, result in measured.items()}, name="winners")
    baselines = {}
    for name, result in measured.items():
        try:
            if found := beside_fastest_peer(module[name], result.measured_op, device, result.apart):
                baselines[name] = Baseline(found[1], found[2], found[0])
        except RuntimeError as error:  # Such as a lack of memory, which should not lose the search's results.
            log.warning("%s has no baseline: %s", name, str(error).partition("\n")[0])
    return baselines
