"""Measures one operation at a time, on compilers that a whole search shares."""

import dataclasses
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

from cutlass_gen.codegen import probes
from cutlass_gen.core.errors import Error
from cutlass_gen.core.target import Arch
from cutlass_gen.ops.intervals import COARSE, Choices, intervals
from cutlass_gen.ops.operation import Operation
from cutlass_gen.ops.ranged import Sizes
from cutlass_gen.profiler.bench import Binary
from cutlass_gen.profiler.halving import Compiling, SuccessiveHalving
from cutlass_gen.profiler.plan import SearchPlan
from cutlass_gen.profiler.progress import Advance
from cutlass_gen.profiler.pruning import pruned
from cutlass_gen.profiler.results import Result, Trial
from cutlass_gen.profiler.shortlist import Candidate
from cutlass_gen.profiler.supervisor import Team
from cutlass_gen.toolchain.compiler import Compiler

_NEW_KERNEL_MUST_WIN_BY = 1.015  # Less is noise.
_WORTH_RECORDING = 1.04  # Times an interval's winner. These may take its place when kernels are pruned.
_MOST_CARRIED = 3  # Of the winners of earlier intervals.


@dataclass(frozen=True)
class Task:
    op: Operation
    plans: Mapping[Sizes, SearchPlan | None]
    measured: Sequence[Trial] = ()  # By a search that was interrupted.


@dataclass(frozen=True)
class Tuner:
    gpu: str
    arch: Arch
    effort: str
    backend: str | None
    apart: bool
    compiler: Compiler
    stopped: threading.Event  # Once it is set, workers and compiles fail, and what was measured is the result.
    advance: Advance = lambda activity, steps: None

    def _compile(self, wanted: Sequence[tuple[Operation, Candidate]]) -> list[Compiling]:
        sources = [probes.candidate_probe(op, candidate.best_guess, self.arch) for op, candidate in wanted]
        started = zip(wanted, sources, self.compiler.probes([probe.unit for probe in sources]), strict=True)
        return [Compiling(candidate, probe.scope, library) for (_, candidate), probe, library in started]

    def start_compiling(self, tasks: Iterable[Task], best_guesses_first: bool) -> int:
        """Returns how many candidates there are to time."""
        plans = [plan for task in tasks for plan in task.plans.values() if plan]
        self.compiler.probes([plan.checker.unit for plan in plans])
        if best_guesses_first or self.effort == "first":  # Then each has a kernel however soon the search ends.
            self._compile([(plan.op, plan.candidates[0]) for plan in plans])
        if self.effort == "first":
            return len(plans)
        return len(self._compile([(plan.op, candidate) for plan in plans for candidate in plan.candidates]))

    def _screen(
        self, halving: SuccessiveHalving, team: Team, plan: SearchPlan, carried: Sequence[Candidate] = ()
    ) -> None:
        (checker,) = self.compiler.probes([plan.checker.unit])
        op, candidates = plan.op, [*plan.candidates, *carried]
        for worker in team:
            worker.turn_to(op, Binary(str(checker.result().path), plan.checker.scope), plan.expected_microseconds)
        for batch in ([candidate] for candidate in candidates) if self.effort == "first" else [candidates]:
            if not halving.has_winner:
                halving.screen(self._compile([(op, candidate) for candidate in batch]), self.advance)
        self.advance(f"{op.name}: comparing the fastest", 0)

    def measure(self, task: Task, team: Team, deadline: float | None) -> Result:
        if (plan := task.plans.get(())) is None:
            return self._measure_ranges(task, team, deadline)
        halving = SuccessiveHalving(task.op, self.arch, self.effort, team, deadline, task.measured, apart=self.apart)
        try:
            self._screen(halving, team, plan)
            return halving.decide(self.gpu)
        except Error:
            if self.stopped.is_set() and halving.has_winner:
                return halving.so_far(self.gpu)
            raise

    def _measure_interval(
        self, choices: Choices, upper: Sizes, plan: SearchPlan, team: Team, deadline: float | None
    ) -> tuple[list[Trial], bool]:
        """Its trials, led by the one that ships, and whether they are complete."""
        # A schedule that suited smaller sizes may not suit these, so each also brings the ones that it would have now.
        earlier = [Candidate((tuple(own.variants(plan.op, self.arch)), (own,))) for own in choices.usable_in(upper)]
        carried = sorted(earlier, key=lambda own: own.best_guess.estimate(plan.op, self.arch))[:_MOST_CARRIED]
        halving = SuccessiveHalving(plan.op, self.arch, self.effort, team, deadline, apart=self.apart)
        self._screen(halving, team, plan, carried)
        times = halving.finalists([group[0] for own in carried for group in own.groups])
        winner = choices.best(times, _NEW_KERNEL_MUST_WIN_BY)
        halving.time_afresh(winner)
        trials = halving.trials(winner)
        near = (trial for trial in trials if trial.config in times or trial.is_close(trials[0], _WORTH_RECORDING))
        own = (*near, *halving.dropped)
        return [dataclasses.replace(trial, sizes=choices.op.typical_sizes(upper)) for trial in own], halving.complete

    def _measure_ranges(self, task: Task, team: Team, deadline: float | None) -> Result:
        op, done = task.op, defaultdict[Sizes, list[Trial]](list)
        for trial in task.measured:
            done[trial.sizes].append(trial)
        choices, complete, left = Choices(op, self.arch, self.backend), True, dict(task.plans)
        measured: dict[Sizes, list[Trial]] = {}
        try:
            for upper, plan in task.plans.items():
                if plan is None or (measured and deadline is not None and time.monotonic() > deadline):
                    choices.guess(upper)
                    complete &= plan is None
                else:
                    own = done[op.typical_sizes(upper)]
                    if not own or any(trial.error for trial in own):
                        own, is_whole = self._measure_interval(choices, upper, plan, team, deadline)
                        complete &= is_whole
                    choices.pairs.append((upper, own[0].config))
                    measured[upper] = own
                del left[upper]
        except Error:
            if not (self.stopped.is_set() and measured):
                raise
            for upper in filter(left.__contains__, intervals(op, COARSE)):  # Few, since the user is waiting.
                choices.guess(upper)
        if not left:
            guessed = [config for upper, config in choices.pairs if upper not in measured]
            measured = pruned(measured, guessed)
            shipped = {upper: trials[0].config for upper, trials in measured.items()}
            choices.pairs = list((dict(choices.pairs) | shipped).items())
        trials, last = tuple(chain(*measured.values())), [*measured.values()][-1][0].microseconds or 0
        state = {"complete": complete and not left, "interrupted": bool(left), "apart": self.apart}
        return Result(op, self.gpu, choices.finish(), last, trials, self.effort, **state)
