"""Seeded sweeps for races: many candidates over ragged shapes, checked on the device and compared bit for bit."""

import ctypes
import dataclasses
import random
from contextlib import contextmanager

import numpy as np

import cutlass_gen as cg
from cutlass_gen.codegen.probes import candidate_probe, checker_probe
from cutlass_gen.core.target import HOPPER
from cutlass_gen.profiler.bench import Bench, Binary, KernelLaunch
from cutlass_gen.runtime import driver
from cutlass_gen.toolchain.compiler import Compiler
from cutlass_gen.toolchain.discovery import find_toolchain
from tests.gpu.harness import compiling_for_hopper


def distinct_binaries(ops, counts, chance, arch=HOPPER):
    found = {config.compiled_fields: config for op in ops for config in cg.candidates(op, arch.name)}
    by_form = {form: [config for config in found.values() if config.form == form] for form in counts}
    return [config for form, count in counts.items() for config in chance.sample(by_form[form], count)]


def reschedule_product(op, config, chance):
    choices = {"band": (1, 2, 3, 100), "overlap": (False, True), "prefetch": (0, 3), "splits": (1, 1, 2, 3, 5, 8)}
    choices |= {"swizzle": (1, 1, 2, 4, 8), "along_n": (False, True), "early": (False, True)}
    choices["wide_reads"] = (False, False, True)
    if config.form == "split":
        choices["splits"] += (13, 30)
    if config.get("stream_k") is False:
        choices["splits"] = (1,)
    return dataclasses.replace(config, **{name: chance.choice(choices[name]) for name in config.run_time_fields})


@dataclasses.dataclass
class Sweep:
    """The binaries of one kind of operation, which differs from `compiled_for` only in its sizes."""

    kind: str
    fields: dict
    compiled_for: object
    checker: Binary
    binaries: dict
    arch: object

    def run(self, shapes, ragged, reschedule):
        chance = random.Random(self.kind)
        ops = [ragged(self.fields, chance) for _ in range(shapes)]
        problems, checked, stream = [], 0, driver.new_stream()
        for seed, op in enumerate(ops):
            bench = Bench(op, self.checker, stream, seed=seed)
            for compiled, binary in self.binaries.items():
                config = reschedule(op, compiled, chance)
                if config.rejection(op, self.arch):
                    continue
                plan = config.plan(op, self.arch)
                if plan.constants == config.plan(self.compiled_for, self.arch).constants:
                    checked += 1
                    launch = KernelLaunch(binary, tuple(config.schedule.values()), plan.workspace_size)
                    if problem := bench.check(launch, runs=3):
                        problems.append(f"{op.summary} {op.strides} {config}: {problem}")
        assert not problems, f"{len(problems)} of {checked}:\n" + "\n".join(problems[:8])
        assert checked >= 8 * len(self.binaries)


@contextmanager
def compiling_sweeps(kinds, seeds, arch=HOPPER):
    """`kinds` maps a name to its fields, and how many candidates of each form to draw from `seeds(fields)`."""
    toolchain = find_toolchain()
    ctypes.CDLL(toolchain.nvcc.shared_runtime, ctypes.RTLD_GLOBAL)
    checkers, probes, units = {}, {}, []
    for kind, (fields, counts) in kinds.items():
        ops = seeds(fields)
        configs = distinct_binaries(ops, counts, random.Random(kind), arch)
        probes[kind] = {config: candidate_probe(ops[-1], config, arch) for config in configs}
        checkers[kind] = checker_probe(ops[-1])
        units += [probe.unit for probe in (*probes[kind].values(), checkers[kind])]
    with compiling_for_hopper(), Compiler(toolchain, arch) as compiler:
        libraries = dict(zip((unit.code for unit in units), compiler.probes(units), strict=True))

        def binary(probe):
            return Binary(str(libraries[probe.unit.code].result().path), probe.scope)

        def sweep_of(kind):
            fields, _ = kinds[kind]
            binaries = {config: binary(probe) for config, probe in probes[kind].items()}
            return Sweep(kind, fields, seeds(fields)[-1], binary(checkers[kind]), binaries, arch)

        yield sweep_of


def assert_chain_needs_no_waits(call, roles, rotate):
    """Rotates the buffers of `roles` through 28 launches, so that each reads what the one before it wrote."""
    stream, ring = driver.new_stream(), [call.memory[role].pointer for role in roles]

    def chain(between):
        for step in range(28):
            shift = step % len(ring)
            assert call.launch(stream, **rotate(*ring[shift:], *ring[:shift])) == 0
            between()

    chain(lambda: driver.synchronise(stream))
    expected = call.out.read(stream)
    assert np.isfinite(expected).all()
    graph = driver.CudaGraph(stream, lambda: chain(lambda: None))
    for _ in range(3):
        call.set_arguments(call.arguments)
        graph.replay()
        assert call.out.read(stream).tobytes() == expected.tobytes(), call.op.name
