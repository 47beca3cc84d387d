"""Compares the cost model's first choice and the default search with the widest: python -m profiler.efforts WORKLOAD"""

import statistics
import sys
from collections.abc import Callable

import torch

import cutlass_gen as cg
from profiler.benchmark import describe_machine
from profiler.race import race
from profiler.rows import with_spread
from profiler.tables import table


def main(write: Callable[[str], None], workload: str) -> None:
    torch.manual_seed(0)
    ops = cg.read_workload(workload)
    configs = {"guess": {op.name: cg.candidates(op)[0] for op in ops}}
    for effort in ("default", "max"):
        results = cg.profile(ops, effort=effort)
        if any(result.effort != effort for result in results.values()):
            sys.exit("a wider search is cached: set CUTLASS_GEN_CACHE to a new folder")
        configs[effort] = {name: result.config for name, result in results.items()}
    modules = {way: cg.build(ops, config=config) for way, config in configs.items()}

    write(f"{describe_machine()} Timed apart.\n")
    write("| Name | Unmeasured, µs | `default`, µs | `max`, µs | Unmeasured of `default` | `default` of `max` |")
    write("|---|--:|--:|--:|--:|--:|")
    shares = []
    for op in ops:
        kernels = {way: module[op.name] for way, module in modules.items()}
        samples = race(op, kernels, ways=["apart"]).samples["apart"]
        guess, default, widest = (statistics.median(samples[way]) for way in modules)
        shares.append((default / guess, widest / default))
        cells = (op.name, *(with_spread(samples[way]) for way in modules), *(f"{share:.1%}" for share in shares[-1]))
        write(f"| {' | '.join(cells)} |")
    means = (f"**{statistics.geometric_mean(column):.1%}**" for column in zip(*shares, strict=True))
    write(f"| Geometric mean | | | | {' | '.join(means)} |")


if __name__ == "__main__":
    with table("efforts") as write:
        main(write, sys.argv[1])
