"""Seeded sweeps for races: many candidates over ragged shapes, checked on the device and compared bit for bit."""

import ctypes
import dataclasses
import random

import numpy as np
import pytest

import cutlass_gen as cg
from cutlass_gen import emitter
from cutlass_gen.profiler.bench import Bench, Binary, Launch
from cutlass_gen.runtime import driver
from cutlass_gen.target import HOPPER
from cutlass_gen.toolchain.compiler import Compiler, Unit
from cutlass_gen.toolchain.discovery import find_toolchain
from tests.gpu.harness import Library
from tests.support import build_each

SHAPES_PER_KIND = 50
ALL_OPERANDS = {"epilogue": "acc * row + bias + residual", "operands": {"row": "bm:float32", "bias": "bn"}}
DIRECT = {"tiled": 18, "swapped": 6}
KINDS = {
    "plain": ({"dtype": "bfloat16"}, {"tiled": 48, "swapped": 12, "classic": 3}),
    "gelu": ({"epilogue": "bias_gelu", "transpose_b": False}, DIRECT | {"classic": 3}),
    "float32_out": ({"out_dtype": "float32", "transpose_a": True, **ALL_OPERANDS}, DIRECT),
    "operands": ({"transpose_a": True, "transpose_b": False, **ALL_OPERANDS}, DIRECT | {"classic": 3}),
    "float32": ({"dtype": "float32", "transpose_a": True}, {"classic": 3}),
    "tf32": ({"dtype": "float32", "math": "tf32"}, {"classic": 3}),
    "3xtf32": ({"dtype": "float32", "math": "3xtf32", "transpose_b": False}, {"classic": 2}),
    "int8": ({"dtype": "int8"}, {"classic": 3}),
}


def distinct_binaries(ops, counts, chance):
    found = {config.compiled_fields: config for op in ops for config in cg.candidates(op, "sm_90a")}
    by_form = {form: [config for config in found.values() if config.form == form] for form in counts}
    return [config for form, count in counts.items() for config in chance.sample(by_form[form], count)]


def ragged(fields, chance):
    """Sizes are often no multiple of anything; strides stay aligned, so that the same binaries apply."""
    multiples = chance.choice(((16,), (1, 8, 8)))

    def size(most):
        multiple = chance.choice(multiples)
        return multiple * chance.randint(1, min(most, chance.choice((40, 300, most, most))) // multiple)

    batch = chance.choice((1, 1, 2, 5, 150))
    most = 200 if batch > 5 else 3000
    op = cg.GemmBatched(batch=batch, m=size(most), n=size(most), k=size(1200), **fields)
    padded = [-(-matrix.shape[-1] // 16) * 16 + chance.choice((0, 0, 32)) for matrix in op.matrices]
    shared = chance.choice((None, None, "a", "b"))
    return dataclasses.replace(op, lda=padded[0], ldb=padded[1], ldd=padded[2], broadcast=shared)


def reschedule(config, chance):
    choices = {"band": (1, 2, 3, 100), "overlap": (False, True), "prefetch": (0, 3), "splits": (1, 1, 2, 3, 5, 8)}
    return dataclasses.replace(config, **{name: chance.choice(choices[name]) for name in config.run_time_fields})


def seeds(fields):
    return [cg.GemmBatched(batch=2, m=m, n=4096, k=1024, **fields) for m in (16, 48, 96, 4096)]


@pytest.fixture(scope="module")
def compiling():
    """Every kind's checker and candidates, compiling in the background."""
    toolchain = find_toolchain()
    ctypes.CDLL(toolchain.nvcc.shared_runtime, ctypes.RTLD_GLOBAL)
    probes, units = {}, []
    for kind, (fields, counts) in KINDS.items():
        op = seeds(fields)[-1]
        configs = distinct_binaries(seeds(fields), counts, random.Random(kind))
        probes[kind] = {config: emitter.candidate_probe(emitter.Entry(op, config, HOPPER)) for config in configs}
        units += [Unit(probe.code, config.compile_cost.together) for config, probe in probes[kind].items()]
        probes[kind]["checker"] = emitter.checker_probe(op)
        units.append(Unit(probes[kind]["checker"].code))
    with Compiler(toolchain, HOPPER, 2**30) as compiler:
        libraries = dict(zip((unit.code for unit in units), compiler.probes(units), strict=True))
        yield lambda kind: {key: Binary(str(libraries[p.code].result()), p.scope) for key, p in probes[kind].items()}


@pytest.mark.parametrize("kind", KINDS)
def test_random_candidates_on_ragged_shapes(compiling, kind):
    fields, chance, stream = KINDS[kind][0], random.Random(kind), driver.new_stream()
    binaries = compiling(kind)
    checker, seed_op = binaries.pop("checker"), seeds(fields)[-1]
    problems, checked = [], 0
    for index in range(SHAPES_PER_KIND):
        op = ragged(fields, chance)
        bench = Bench(op, checker, stream, seed=index)
        for compiled, binary in binaries.items():
            config = reschedule(compiled, chance)
            if config.refusal(op, HOPPER) or config.flaw(op, HOPPER):
                continue
            plan = config.plan(op, HOPPER)
            if plan.constants == config.plan(seed_op, HOPPER).constants:
                checked += 1
                if problem := bench.check(Launch(binary, tuple(config.schedule.values()), plan.workspace_size), runs=3):
                    problems.append(f"{op.summary} {op.strides} {config}: {problem}")
    assert not problems, f"{len(problems)} of {checked}:\n" + "\n".join(problems[:8])
    assert checked >= 8 * len(binaries)


def test_each_launch_of_a_chain_sees_the_previous_output(tmp_path):
    chance, configs = random.Random(0), {}
    for m, width in ((24, 1024), (520, 520), (3000, 1024)):
        op = cg.Gemm(m=m, n=width, k=width, epilogue="tanh(acc + bias - residual)")
        for config in distinct_binaries([op], {"tiled": 6, "swapped": 3, "classic": 1}, chance):
            chosen = chance.choice(
                [c for c in cg.candidates(op) if c.compiled_fields == config.compiled_fields and c.get("overlap", 1)]
            )
            configs[dataclasses.replace(op, name=f"chain{len(configs)}")] = chosen
    library, stream = Library(build_each(configs, "chains"), tmp_path), driver.new_stream()

    for name in library.module:
        call = library.call(name)

        def chain(between, call=call):
            ring = [call.memory[role].pointer for role in ("a", "out", "residual")]
            for step in range(28):
                previous, out, older = (ring[(step + offset) % 3] for offset in range(3))
                assert call.launch(stream, a=previous, bias=previous, residual=older, out=out) == 0
                between()

        chain(lambda: driver.synchronise(stream))
        expected = call.out.read(stream)
        assert np.isfinite(expected).all()
        graph = driver.Graph(stream, lambda chain=chain: chain(lambda: None))
        for _ in range(3):
            call.set_arguments(call.arguments)
            graph.replay()
            assert call.out.read(stream).tobytes() == expected.tobytes(), library.module[name].config
