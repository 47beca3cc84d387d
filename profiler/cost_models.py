"""Gives the `direct` kernels' cost models their constants: python -m profiler.cost_models measure|fit [FAMILY]

`measure` needs a Hopper GPU, and times candidates of drawn shapes. `fit` needs SciPy, and rewrites ops/costs.toml.
With `--arch sm_80` both are about the kernels on mma.sync.
"""

import argparse
import ctypes
import json
import math
import random
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cutlass_gen import ops
from cutlass_gen.codegen.probes import Probe, candidate_probe, checker_probe
from cutlass_gen.core.target import HOPPER, Arch, Feature, Gpu, arch_to_tune
from cutlass_gen.ops.candidates import backends, ranked
from cutlass_gen.ops.config import Config
from cutlass_gen.ops.costs import COSTS, COSTS_FILE
from cutlass_gen.ops.operation import Operation
from cutlass_gen.profiler.bench import Bench, Binary, KernelLaunch
from cutlass_gen.profiler.timing import Round
from cutlass_gen.runtime import driver
from cutlass_gen.toolchain.compiler import Compiler
from cutlass_gen.toolchain.discovery import find_toolchain

Kinds = Sequence[tuple[dict[str, object], int]]  # Fields, and how many shapes to draw with them.
Times = Mapping[Operation, Mapping[Config, float]]

MEASUREMENTS = {
    HOPPER.name: Path(__file__).with_name("cost_measurements.jsonl"),
    "sm_80": Path(__file__).with_name("cost_measurements_mma.jsonl"),
}
# For each shape: the best estimates, those of each sort of kernel, and a draw from those within twice the best.
LEADERS, OF_A_SORT, OTHERS = 18, 2, 5
LONGEST_MICROSECONDS = 400
FOLDS = 3
FAMILIES = ("gemm", "attention")
GEMMS: Kinds = (
    ({}, 130),
    ({"transpose_b": False}, 12),
    ({"transpose_a": True, "transpose_b": False}, 6),
    ({"epilogue": "bias_gelu"}, 14),
    ({"epilogue": "acc + bias + residual"}, 14),
    ({"gated": True}, 8),
    ({"dtype": "float8_e4m3"}, 10),
    ({"dtype": "int8"}, 4),
    ({"dtype": "float32"}, 10),
)
CONVOLUTIONS: Kinds = (({"kernel": 3, "padding": 1}, 14), ({"kernel": 3, "padding": 1, "stride": 2}, 6))
ATTENTIONS: Kinds = (
    ({"head_dim": 64}, 8),
    ({"head_dim": 128}, 6),
    ({"head_dim": 128, "causal": True}, 8),
    ({"head_dim": 128, "seq_q": 1, "heads": 32, "kv_heads": 8}, 8),
    ({"head_dim": 64, "bias": "bk"}, 4),
)


def family_of(op: Operation) -> str:
    """Convolutions run on the GEMM kernels."""
    return "gemm" if op.family == "conv" else op.family


def drawn_operations(family: str, card: Arch, chance: random.Random) -> Iterator[Operation]:
    """Spread over the logarithms of their sizes."""

    def size(low: int, high: int, unit: int = 1) -> int:
        return max(1, round(low * (high / low) ** chance.random() / unit)) * unit

    def gemm(**fields: object) -> Operation:
        units = chance.choices(((64, 256), (8,), (1,)), (13, 6, 1))[0]
        n, k = (
            size(256, 16384, chance.choice(units)),
            size(256, chance.choice((16384, 16384, 65536)), chance.choice(units)),
        )
        m = size(chance.choice((1, 1, 64, 256)), 16384, 8 if fields.get("transpose_a") else 1)
        return ops.from_dict({"op": "gemm", "m": m, "n": n, "k": k} | fields)

    def convolution(**fields: object) -> Operation:
        side, channels = size(6, 100), {name: size(64, 1024, 64) for name in ("in_channels", "out_channels")}
        return ops.from_dict({"op": "conv2d", "batch": size(1, 64), "height": side, "width": side} | channels | fields)

    def attention(**fields: object) -> Operation:
        keys = size(128, 16384, 8)
        sizes = {"batch": size(1, 64), "seq_q": keys, "seq_kv": keys, "heads": size(8, 32, 4)}
        return ops.from_dict({"op": "attention"} | sizes | fields)

    for draw, kinds in ((gemm, GEMMS), (convolution, CONVOLUTIONS)) if family == "gemm" else ((attention, ATTENTIONS),):
        for fields, count in kinds:
            while count and "direct" in backends(op := draw(**fields), card):
                if min(ranked(op, card, "direct").values()) < LONGEST_MICROSECONDS:
                    count -= 1
                    yield op


def sampled_candidates(op: Operation, card: Arch, chance: random.Random) -> list[Config]:
    estimates = ranked(op, card, "direct")
    limit, sorts = 2 * min(estimates.values()), defaultdict[object, list[Config]](list)
    for config in (near := [config for config in estimates if estimates[config] < limit]):
        cluster = config.get("cluster_m", 1) * config.get("cluster_n", 1)
        sorts[config.form, cluster, *map(config.get, ("early", *config.style_fields))].append(config)
    chosen = dict.fromkeys([*near[:LEADERS], *(config for own in sorts.values() for config in own[:OF_A_SORT])])
    others = [config for config in near if config not in chosen]
    return [*chosen, *chance.sample(others, min(OTHERS, len(others)))]


def measure(wanted: Mapping[Operation, Sequence[Config]], card: Arch) -> None:
    """Times them chained and apart. Other families keep their measurements."""
    toolchain = find_toolchain()
    ctypes.CDLL(toolchain.nvcc.shared_runtime, ctypes.RTLD_GLOBAL)
    probes = {op: [checker_probe(op), *(candidate_probe(op, own, card) for own in wanted[op])] for op in wanted}
    families, earlier = set(map(family_of, wanted)), MEASUREMENTS[card.name].read_text().splitlines()[1:]
    lines = [json.dumps(vars(driver.gpu_at(0)))]
    lines += [line for line in earlier if family_of(ops.from_dict(json.loads(line)["op"])) not in families]
    with Compiler(toolchain, card) as compiler, driver.on_device(0):
        compiler.probes([probe.unit for own in probes.values() for probe in own])
        stream = driver.new_stream()

        def binary(probe: Probe) -> Binary:
            return Binary(str(compiler.probes([probe.unit])[0].result().path), probe.scope)

        for op, configs in wanted.items():
            checker, *binaries = map(binary, probes[op])
            launches = [
                KernelLaunch(own, tuple(config.schedule.values()), config.plan(op, card).workspace_size)
                for own, config in zip(binaries, configs, strict=True)
            ]
            bench = Bench(op, checker, stream, is_timed=True)
            expected = configs[0].estimate(op, card)
            samples = [bench.time(launches, expected, Round(4, 700), apart=apart) for apart in (False, True)]
            rows = [
                [
                    [round(statistics.median(each), 2) for each in own],
                    config.form,
                    *(int(getattr(config, name)) for name in config.declared_fields()),
                ]
                for config, *own in zip(configs, *samples, strict=True)
            ]
            lines.append(json.dumps({"op": op.to_dict(), "times": rows}, separators=(",", ":")))
    MEASUREMENTS[card.name].write_text("\n".join(lines) + "\n")


def measured_card(arch: str) -> Arch:
    """The first line describes it."""
    return arch_to_tune(Gpu(**json.loads(MEASUREMENTS[arch].read_text().partition("\n")[0])), arch)


def _config(kernel: Any, values: Sequence[int]) -> Any:
    return kernel(*(field.type(value) for field, value in zip(kernel.declared_fields().values(), values, strict=False)))


def read_measurements(arch: str) -> Times:
    """One estimate serves both ways of running a kernel, so these are the means of chained and apart."""
    found = {}
    for entry in map(json.loads, MEASUREMENTS[arch].read_text().splitlines()[1:]):
        op = ops.from_dict(entry["op"])
        kernels = {kernel.form: kernel for kernel in ops.FAMILIES[op.family].kernels}
        found[op] = {_config(kernels[form], fields): statistics.fmean(times) for times, form, *fields in entry["times"]}
    return found


def share_of_best_speed(times: Times, card: Arch, count: int) -> list[float]:
    """For each shape, what timing the `count` best estimates would reach."""
    orders = {op: sorted(own, key=lambda config: config.estimate(op, card)) for op, own in times.items()}
    return [min(own.values()) / min(map(own.__getitem__, orders[op][:count])) for op, own in times.items()]


def fit(times: Times, card: Arch, names: Sequence[str]) -> None:
    """Changes these constants, starting from their present values."""
    from scipy.optimize import least_squares

    start = np.log([COSTS[name] for name in names])
    measured = [np.array(list(own.values())) for own in times.values()]

    def residuals(logarithms: NDArray[np.float64]) -> NDArray[np.float64]:
        COSTS.update(zip(names, map(math.exp, logarithms), strict=True))
        parts = [0.3 * (logarithms - start)]  # A constant moves only as far as the measurements demand.
        for (op, own), actual in zip(times.items(), measured, strict=True):
            errors = np.log([config.estimate(op, card) for config in own] / actual)
            # What counts is the order of one shape's fastest candidates.
            weights = (actual.min() / actual) ** 4
            parts.append((errors - 0.85 * np.average(errors, weights=weights)) * np.sqrt(weights))
        return np.concatenate(parts)

    residuals(least_squares(residuals, start, loss="soft_l1", f_scale=0.03, ftol=1e-3).x)


def fit_all(times: Times, card: Arch, families: Sequence[str]) -> None:
    of_card = [name for name in COSTS if name.startswith("mma") != card.has(Feature.WGMMA)]
    for family in families:
        names = [name for name in of_card if ("attention" in name) == (family == "attention")]
        own, before = [op for op in times if family_of(op) == family], dict(COSTS)
        shares: dict[int, list[float]] = {1: [], 6: [], 24: []}
        for fold in range(FOLDS):
            fit({op: times[op] for index, op in enumerate(own) if index % FOLDS != fold}, card, names)
            for count, found in shares.items():
                found += share_of_best_speed({op: times[op] for op in own[fold::FOLDS]}, card, count)
            COSTS.update(before)
        reached = (f"the best {count} reach {statistics.fmean(found):.1%}" for count, found in shares.items())
        print(f"{family}, on shapes left out of the fit: {', '.join(reached)}")
        fit({op: times[op] for op in own}, card, names)
    rounded = {name: f"{float(f'{value:.3g}'):g}" for name, value in COSTS.items()}
    COSTS_FILE.write_text(re.sub(r"(?m)^(\w+) = \S+", lambda m: f"{m[1]} = {rounded[m[1]]}", COSTS_FILE.read_text()))


def drawn_candidates(family: str, card: Arch) -> dict[Operation, list[Config]]:
    chance = random.Random(1)
    return {op: sampled_candidates(op, card, chance) for op in list(drawn_operations(family, card, chance))}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=("measure", "fit"))
    parser.add_argument("family", nargs="?", choices=FAMILIES)
    parser.add_argument("--arch", choices=MEASUREMENTS, default=HOPPER.name)
    arguments = parser.parse_args()
    chosen = [arguments.family] if arguments.family else FAMILIES
    if arguments.command == "measure":
        present = arch_to_tune(driver.gpu_at(0), arguments.arch)
        measure({op: own for family in chosen for op, own in drawn_candidates(family, present).items()}, present)
    else:
        fit_all(read_measurements(arguments.arch), measured_card(arguments.arch), chosen)
