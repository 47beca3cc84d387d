"""Profiles operations: answers from the cache, or compiles all candidates in the background while timing in turn."""

import dataclasses
import json
import math
import numbers
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass

from cutlass_gen.errors import Error, InputError, ProfileError
from cutlass_gen.ops.candidates import check_runnable
from cutlass_gen.ops.config import check_backend
from cutlass_gen.ops.intervals import best_guess
from cutlass_gen.ops.operation import Operation
from cutlass_gen.profiler import records
from cutlass_gen.profiler.executor import Executor
from cutlass_gen.profiler.progress import log, progress_bar
from cutlass_gen.profiler.results import EFFORTS, Result
from cutlass_gen.profiler.supervisor import Supervisor
from cutlass_gen.profiler.survey import is_measurable, survey
from cutlass_gen.profiler.venue import Task, Team, Venue
from cutlass_gen.storage import caching
from cutlass_gen.target import Arch, arch_of
from cutlass_gen.toolchain.capacity import check_jobs
from cutlass_gen.values import ceil_div, one_of

# Two searches on one GPU would spoil each other's times.
_ONE_AT_A_TIME = threading.Lock()

Outcome = Result | str  # Or why there is none.


@dataclass(frozen=True)
class Search:
    effort: str = "default"
    backend: str | None = None
    jobs: int | None = None
    budget: float | None = None

    def __post_init__(self) -> None:
        one_of("effort", self.effort, EFFORTS)
        check_backend(self.backend)
        check_jobs(self.jobs)
        if self.budget is not None and not (isinstance(self.budget, numbers.Real) and 0 <= self.budget < math.inf):
            raise InputError(f"budget: expected a number of seconds, got {self.budget!r}")

    def run(self, ops: Sequence[Operation], executor: Executor) -> dict[str, Result]:
        """Results by name. An operation that fails is reported after the others have been measured and cached."""
        deadline = None if self.budget is None else time.monotonic() + self.budget
        arch = arch_of(executor.gpu)
        check_runnable(ops, arch, self.backend)
        keys = [json.dumps(op.key, sort_keys=True) for op in ops]
        outcomes: dict[str, Outcome] = {}
        tasks: dict[str, Task] = {}
        with _ONE_AT_A_TIME:
            for op, key in zip(ops, keys, strict=True):
                if key not in outcomes and key not in tasks:
                    if isinstance(found := self._result_or_task(op, arch, executor.gpu.model), Task):
                        tasks[key] = found
                    else:
                        outcomes[key] = found
            if tasks:
                outcomes |= self._measure(tasks, executor, arch, deadline)
        named = [(op, outcomes[key]) for op, key in zip(ops, keys, strict=True)]
        results = {str(op.name): dataclasses.replace(own, op=op) for op, own in named if isinstance(own, Result)}
        if failures := {str(op.name): own for op, own in named if isinstance(own, str)}:
            raise ProfileError(failures, results)
        return results

    def _result_or_task(self, op: Operation, arch: Arch, model: str) -> Result | Task:
        record = records.find(op, arch, model, self.backend)
        if record and record.answers(self.effort):
            return record.result
        if not is_measurable(op):
            guess = Result(op, model, best_guess(op, arch, self.backend), 0, (), self.effort, True)
            return guess if op.dims else self._remember(guess, arch)
        contests = survey(op, arch, self.backend, self.effort, record.result.config if record else None)
        resumes = record and record.can_resume(self.effort, self.backend)
        return Task(op, contests, record.result.trials if record and resumes else ())

    def _remember(self, result: Result, arch: Arch) -> Result:
        with caching():
            records.store(records.Record.fresh(result, arch, self.backend))
        return result

    def _measure(
        self, tasks: Mapping[str, Task], executor: Executor, arch: Arch, deadline: float | None
    ) -> dict[str, Outcome]:
        contests = [contest for task in tasks.values() for contest in task.contests.values() if contest]
        total = sum(1 if self.effort == "first" else len(contest.contenders) for contest in contests)
        model, stopped = executor.gpu.model, threading.Event()
        waiting, outcomes = deque(tasks), dict[str, Outcome]()

        def serve(team: Team) -> None:
            while not stopped.is_set():
                try:
                    key = waiting.popleft()
                except IndexError:
                    return
                now, turns = time.monotonic(), ceil_div(len(waiting) + 1, len(teams))
                share = None if deadline is None else now + (deadline - now) / turns
                outcomes[key] = outcome = self._outcome(venue, tasks[key], team, share)
                if isinstance(outcome, Result) and not outcome.interrupted:
                    log.info("[%d/%d] %s: %.1f us", len(outcomes), len(tasks), outcome.op.name, outcome.microseconds)

        # Leaving stops the workers, then the compiles, and then waits for the threads to store what they have.
        with ExitStack() as stack:
            workers = [stack.enter_context(Supervisor(start)) for start in executor.workers()]
            log.info("Profiling %d operation(s) on %d x %s", len(tasks), len(workers), model)
            teams = [workers[first :: len(tasks)] for first in range(min(len(tasks), len(workers)))]
            advance = stack.enter_context(progress_bar(total))
            threads = stack.enter_context(ThreadPoolExecutor(len(teams)))
            compiler = stack.enter_context(executor.compiler(arch, self.jobs))
            for worker in workers:
                stack.callback(worker.stop)
            stack.callback(stopped.set)
            venue = Venue(model, arch, self.effort, self.backend, compiler, advance, stopped)
            venue.start_compiling(contests, best_guesses_first=deadline is not None)
            list(threads.map(serve, teams))
        return outcomes

    def _outcome(self, venue: Venue, task: Task, team: Team, deadline: float | None) -> Outcome:
        try:
            return self._remember(venue.measure(task, team, deadline), venue.arch)
        except ProfileError as error:
            return error.failures[task.op.name]
        except Error as error:
            return str(error)
