"""Profiles operations: answers from the cache, or compiles all candidates in the background while timing in turn."""

import dataclasses
import json
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

from cutlass_gen import emitter
from cutlass_gen.emitter import Entry, Probe
from cutlass_gen.errors import CompileError, DeviceError, ProfileError
from cutlass_gen.ops.candidates import ranked
from cutlass_gen.ops.operation import Operation
from cutlass_gen.profiler import records
from cutlass_gen.profiler.bench import Binary
from cutlass_gen.profiler.progress import Advance, log, progress_bar
from cutlass_gen.profiler.results import Result
from cutlass_gen.profiler.shortlist import Contender, shortlist
from cutlass_gen.profiler.supervisor import Supervisor
from cutlass_gen.profiler.tournament import Compiling, Tournament
from cutlass_gen.target import Arch, Gpu
from cutlass_gen.toolchain.compiler import Compiler, Unit
from cutlass_gen.toolchain.discovery import find_toolchain

# Two searches on one GPU would spoil each other's times.
_ONE_AT_A_TIME = threading.Lock()


@dataclass(frozen=True)
class Search:
    gpu: Gpu
    arch: Arch
    effort: str = "default"
    backend: str | None = None
    jobs: int | None = None
    budget: float | None = None

    def run(self, ops: Sequence[Operation]) -> dict[str, Result]:
        """Results by name. An operation that fails is reported after the others have been measured and cached."""
        deadline = None if self.budget is None else time.monotonic() + self.budget
        keys = [json.dumps(op.identity, sort_keys=True) for op in ops]
        results: dict[str, Result] = {}
        tasks: dict[str, _Task] = {}
        with _ONE_AT_A_TIME:
            for op, key in zip(ops, keys, strict=True):
                record = records.find(op, self.arch, self.gpu.model, self.backend)
                if record and record.answers(self.effort):
                    results[key] = record.result
                elif op.out.size == 0:  # Nothing is launched, so there is nothing to time.
                    config = next(iter(ranked(op, self.arch, self.backend)))
                    results[key] = self._remember(Result(op, self.gpu.model, config, 0.0, (), self.effort, True))
                elif key not in tasks:
                    estimates = ranked(op, self.arch, self.backend)
                    contenders = shortlist(estimates, self.effort, record.result.config if record else None)
                    tasks[key] = _Task(op, contenders, min(estimates.values()), emitter.checker_probe(op))
            if tasks:
                results.update(zip(tasks, self._measure(list(tasks.values()), deadline), strict=True))
        return {str(op.name): dataclasses.replace(results[key], op=op) for op, key in zip(ops, keys, strict=True)}

    def _remember(self, result: Result) -> Result:
        records.store(records.Record.fresh(result, self.arch, self.backend))
        return result

    def _measure(self, tasks: list["_Task"], deadline: float | None) -> list[Result]:
        toolchain = find_toolchain()
        memory = max(contender.best_guess.compile_cost.memory for task in tasks for contender in task.contenders)
        total = len(tasks) if self.effort == "first" else sum(len(task.contenders) for task in tasks)
        log.info("Profiling %d operation(s) on %s", len(tasks), self.gpu.model)
        results, failures = [], []
        with (
            Supervisor(self.gpu.ordinal, toolchain.nvcc.shared_runtime) as worker,
            Compiler(toolchain, self.arch, memory, self.jobs) as compiler,
            progress_bar(total) as advance,
        ):
            checkers = compiler.probes([Unit(task.checker.code) for task in tasks])
            if deadline is not None or self.effort == "first":
                # Every operation's best guess goes first, so that each has a kernel however soon the search ends.
                self._compile(compiler, [(task.op, task.contenders[0]) for task in tasks])
            everyone = [] if self.effort == "first" else [(task.op, c) for task in tasks for c in task.contenders]
            compiling = iter(self._compile(compiler, everyone))
            for index, (task, checker) in enumerate(zip(tasks, checkers, strict=True)):
                entrants = [next(compiling) for _ in task.contenders] if everyone else []
                now = time.monotonic()
                share = None if deadline is None else now + (deadline - now) / (len(tasks) - index)
                try:
                    result = self._hold_tournament(task, checker, entrants, compiler, worker, share, advance)
                except ProfileError as error:
                    failures.append(str(error))
                except (CompileError, DeviceError) as error:
                    failures.append(f"{task.op.name}: {error}")
                else:
                    results.append(self._remember(result))
                    log.info("[%d/%d] %s: %.1f us", index + 1, len(tasks), task.op.name, result.microseconds)
        if failures:
            raise ProfileError("\n".join(failures))
        return results

    def _compile(self, compiler: Compiler, wanted: Sequence[tuple[Operation, Contender]]) -> list[Compiling]:
        guesses = [Entry(op, contender.best_guess, self.arch) for op, contender in wanted]
        probes = [emitter.candidate_probe(entry) for entry in guesses]
        units = [
            Unit(probe.code, entry.config.compile_cost.together) for probe, entry in zip(probes, guesses, strict=True)
        ]
        started = zip(wanted, probes, compiler.probes(units), strict=True)
        return [Compiling(contender, probe.scope, library) for (_, contender), probe, library in started]

    def _hold_tournament(
        self,
        task: "_Task",
        checker: Future[Path],
        entrants: list[Compiling],
        compiler: Compiler,
        worker: Supervisor,
        deadline: float | None,
        advance: Advance,
    ) -> Result:
        worker.turn_to(task.op, Binary(str(checker.result()), task.checker.scope), task.expected_microseconds)
        tournament = Tournament(task.op, self.arch, self.effort, worker, deadline)
        if entrants:
            tournament.screen(entrants, advance)
        else:
            for contender in task.contenders:
                tournament.screen(self._compile(compiler, [(task.op, contender)]), advance)
                if tournament.has_winner:
                    break
        advance(f"{task.op.name}: comparing the fastest", 0)
        return tournament.decide(self.gpu.model)


@dataclass(frozen=True)
class _Task:
    op: Operation
    contenders: list[Contender]
    expected_microseconds: float
    checker: Probe
