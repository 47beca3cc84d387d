"""Profiles operations: answers from the cache, or compiles all candidates in the background while timing in turn."""

import dataclasses
import importlib.util
import json
import math
import numbers
import re
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass

from cutlass_gen.core.checks import one_of
from cutlass_gen.core.errors import Error, InputError, ProfileError, log
from cutlass_gen.core.target import Arch, arch_to_tune, parse_arch
from cutlass_gen.ops.candidates import check_runnable
from cutlass_gen.ops.config import check_backend
from cutlass_gen.ops.intervals import best_guess
from cutlass_gen.ops.operation import Operation
from cutlass_gen.ops.ranged import AnyConfig
from cutlass_gen.profiler import records
from cutlass_gen.profiler.dispatcher import Dispatcher, Outcome
from cutlass_gen.profiler.executor import Executor, local_executor, local_gpus
from cutlass_gen.profiler.plan import is_measurable, plan_search
from cutlass_gen.profiler.progress import progress_bar
from cutlass_gen.profiler.results import EFFORTS, Result
from cutlass_gen.profiler.supervisor import Supervisor
from cutlass_gen.profiler.tuner import Task, Tuner
from cutlass_gen.toolchain.capacity import check_jobs
from cutlass_gen.toolchain.discovery import find_nvcc

# Two searches on one GPU would spoil each other's times.
_ONE_AT_A_TIME = threading.Lock()

_Unknown = tuple[Operation, AnyConfig | None]  # With the winner of a stale or narrower search.


@dataclass(frozen=True)
class Search:
    effort: str = "default"
    backend: str | None = None
    jobs: int | None = None
    budget: float | None = None
    apart: bool = True  # As a kernel runs in someone else's program. A graph's run chained.
    arch: object = None  # One whose code the GPU runs. By default its own.

    def __post_init__(self) -> None:
        one_of("effort", self.effort, EFFORTS)
        check_backend(self.backend)
        check_jobs(self.jobs)
        if self.arch is not None:
            parse_arch(self.arch)
        if self.budget is not None and not (isinstance(self.budget, numbers.Real) and 0 <= self.budget < math.inf):
            raise InputError(f"budget: expected a number of seconds, got {self.budget!r}")

    def run(self, ops: Sequence[Operation], executor: Executor) -> dict[str, Result]:
        """Results by name. An operation that fails is reported after the others have been measured and cached."""
        deadline = None if self.budget is None else time.monotonic() + self.budget
        arch = arch_to_tune(executor.gpu, self.arch)
        check_runnable(ops, arch, self.backend)
        keys = [json.dumps(op.key, sort_keys=True) for op in ops]
        distinct: dict[str, Operation] = {}
        for key, op in zip(keys, ops, strict=True):
            distinct.setdefault(key, op)
        outcomes: dict[str, Outcome] = {}
        unknown: dict[str, _Unknown] = {}
        with _ONE_AT_A_TIME:
            for key, op in distinct.items():
                record = records.find(op, arch, executor.gpu.model, self.backend, self.apart)
                if record and record.answers(self.effort):
                    outcomes[key] = record.result
                elif is_measurable(op):
                    unknown[key] = op, record.result.config if record else None
                else:
                    config = best_guess(op, arch, self.backend)
                    guess = Result(op, executor.gpu.model, config, 0, (), self.effort, True, apart=self.apart)
                    outcomes[key] = guess if op.dims else records.remember(guess, arch, self.backend)
            if unknown:
                outcomes |= self._measure(unknown, executor, arch, deadline)
        named = [(op, outcomes[key]) for op, key in zip(ops, keys, strict=True)]
        results = {str(op.name): dataclasses.replace(own, op=op) for op, own in named if isinstance(own, Result)}
        if failures := {str(op.name): own for op, own in named if isinstance(own, str)}:
            raise ProfileError(failures, results)
        return results

    def _measure(
        self, unknown: Mapping[str, _Unknown], executor: Executor, arch: Arch, deadline: float | None
    ) -> dict[str, Outcome]:
        executor.gpu.check_driver("nvcc", find_nvcc().major)
        model, stopped = executor.gpu.model, threading.Event()
        # Leaving stops the workers, then the compiles, and then waits for the threads to store what they have.
        with ExitStack() as stack:
            workers = [stack.enter_context(Supervisor(start)) for start in executor.workers()]
            log.info("Profiling %d operation(s) on %d x %s", len(unknown), len(workers), model)
            threads = stack.enter_context(ThreadPoolExecutor(len(workers)))
            compiler = stack.enter_context(executor.compiler(arch, self.jobs))
            for worker in workers:
                stack.callback(worker.stop)
            stack.callback(stopped.set)
            tuner = Tuner(model, arch, self.effort, self.backend, self.apart, compiler, stopped)
            tasks: dict[str, Task] = {}
            for key, (op, old_winner) in unknown.items():
                plans = plan_search(op, arch, self.backend, self.effort, old_winner)
                tasks[key] = Task(op, plans, records.progress(op, arch, model, self.backend, self.apart, self.effort))
                if len(tasks) == 1 and deadline is None:  # It compiles while the others are planned.
                    tuner.start_compiling(tasks.values(), best_guesses_first=False)
            total = tuner.start_compiling(tasks.values(), best_guesses_first=deadline is not None)
            tuner = dataclasses.replace(tuner, advance=stack.enter_context(progress_bar(total)))
            return Dispatcher(tuner, tasks, workers, deadline).run(threads)


def executor_for(devices: object, ray: object, gpu: str | None) -> AbstractContextManager[Executor]:
    if ray is None:
        local = local_executor(local_gpus(devices))
        if gpu not in (None, local.gpu.model):
            raise InputError(f"gpu: {gpu!r} is asked for, but the device is {local.gpu.model}")
        return nullcontext(local)
    if devices is not None:
        raise InputError("devices: names GPUs of this machine, so it cannot be used with ray")
    # Ray takes "local" and "" as orders to start a cluster.
    if not isinstance(ray, str) or not re.fullmatch(r"auto|\S+:[0-9]+", ray):
        raise InputError(f"ray: expected a cluster's address as host:port, or auto, got {ray!r}")
    if importlib.util.find_spec("ray") is None:
        raise Error('ray: Ray is not installed; install the extra: pip install ".[ray]"')
    from cutlass_gen.profiler import cluster

    return cluster.connected(ray, gpu)
