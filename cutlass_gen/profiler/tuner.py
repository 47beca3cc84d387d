"""Measures one operation at a time, on compilers that a whole search shares."""

import dataclasses
import threading
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from cutlass_gen.codegen import operations as emitter
from cutlass_gen.core.errors import Error
from cutlass_gen.core.target import Arch
from cutlass_gen.ops.intervals import COARSE, Choices, intervals
from cutlass_gen.ops.operation import Operation
from cutlass_gen.ops.ranged import Sizes
from cutlass_gen.profiler.bench import Binary
from cutlass_gen.profiler.plan import Contest
from cutlass_gen.profiler.progress import Advance
from cutlass_gen.profiler.race import Compiling, Tournament
from cutlass_gen.profiler.results import Result, Trial
from cutlass_gen.profiler.shortlist import HOPELESS, Contender
from cutlass_gen.profiler.supervisor import Supervisor
from cutlass_gen.toolchain.compiler import Compiler, Unit

_NEW_KERNEL_MUST_WIN_BY = 1.015  # Less is noise.

Team = Sequence[Supervisor]


@dataclass(frozen=True)
class Task:
    op: Operation
    contests: Mapping[Sizes, Contest | None]
    measured: Sequence[Trial] = ()  # By a search that was interrupted.


@dataclass(frozen=True)
class Venue:
    gpu: str
    arch: Arch
    effort: str
    backend: str | None
    compiler: Compiler
    advance: Advance
    stopped: threading.Event  # Once it is set, workers and compiles fail, and what was measured is the result.

    def _compile(self, wanted: Sequence[tuple[Operation, Contender]]) -> list[Compiling]:
        probes = [emitter.candidate_probe(op, contender.best_guess, self.arch) for op, contender in wanted]
        costs = (contender.best_guess.compile_cost for _, contender in wanted)
        units = [Unit(probe.code, cost.together, cost.memory) for probe, cost in zip(probes, costs, strict=True)]
        started = zip(wanted, probes, self.compiler.probes(units), strict=True)
        return [Compiling(contender, probe.scope, library) for (_, contender), probe, library in started]

    def start_compiling(self, contests: Sequence[Contest], best_guesses_first: bool) -> None:
        self.compiler.probes([Unit(contest.checker.code) for contest in contests])
        if best_guesses_first or self.effort == "first":  # Then each has a kernel however soon the search ends.
            self._compile([(contest.op, contest.contenders[0]) for contest in contests])
        if self.effort != "first":
            self._compile([(contest.op, contender) for contest in contests for contender in contest.contenders])

    def _screen(self, tournament: Tournament, team: Team, contest: Contest, guests: Sequence[Contender] = ()) -> None:
        (checker,) = self.compiler.probes([Unit(contest.checker.code)])
        op, contenders = contest.op, [*contest.contenders, *guests]
        for worker in team:
            worker.turn_to(op, Binary(str(checker.result().path), contest.checker.scope), contest.expected_microseconds)
        for batch in ([contender] for contender in contenders) if self.effort == "first" else [contenders]:
            if not tournament.has_winner:
                tournament.screen(self._compile([(op, contender) for contender in batch]), self.advance)
        self.advance(f"{op.name}: comparing the fastest", 0)

    def measure(self, task: Task, team: Team, deadline: float | None) -> Result:
        if (contest := task.contests.get(())) is None:
            return self._measure_ranges(task, team, deadline)
        tournament = Tournament(task.op, self.arch, self.effort, team, deadline, task.measured)
        try:
            self._screen(tournament, team, contest)
            return tournament.decide(self.gpu)
        except Error:
            if self.stopped.is_set() and tournament.has_winner:
                return tournament.so_far(self.gpu)
            raise

    def _measure_interval(
        self, choices: Choices, upper: Sizes, contest: Contest, team: Team, deadline: float | None
    ) -> tuple[list[Trial], bool]:
        """Its trials, led by the one that ships, and whether they are complete."""
        limit = HOPELESS * contest.expected_microseconds
        earlier = [config for config in choices.usable_in(upper) if config.estimate(contest.op, self.arch) <= limit]
        # A schedule that suited smaller sizes may not suit these, so each also brings the ones that it would have now.
        guests = [Contender((tuple(config.variants(contest.op, self.arch)), (config,))) for config in earlier]
        tournament = Tournament(contest.op, self.arch, self.effort, team, deadline)
        self._screen(tournament, team, contest, guests)
        times = tournament.finalists([group[0] for guest in guests for group in guest.groups])
        winner = choices.best(times, _NEW_KERNEL_MUST_WIN_BY)
        runners_up = (tournament.trial(config, time) for config, time in times.items() if config != winner)
        own = (tournament.trial(winner, tournament.time_afresh(winner)), *runners_up, *tournament.dropped)
        return [dataclasses.replace(trial, sizes=choices.op.typical_sizes(upper)) for trial in own], tournament.complete

    def _measure_ranges(self, task: Task, team: Team, deadline: float | None) -> Result:
        op, done = task.op, defaultdict[Sizes, list[Trial]](list)
        for trial in task.measured:
            done[trial.sizes].append(trial)
        choices, trials, complete, microseconds = Choices(op, self.arch, self.backend), list[Trial](), True, 0.0
        left = dict(task.contests)
        try:
            for upper, contest in task.contests.items():
                if contest is None or (trials and deadline is not None and time.monotonic() > deadline):
                    choices.guess(upper)
                    complete &= contest is None
                else:
                    own = done[op.typical_sizes(upper)]
                    if not own or any(trial.error for trial in own):
                        own, is_whole = self._measure_interval(choices, upper, contest, team, deadline)
                        complete &= is_whole
                    choices.pairs.append((upper, own[0].config))
                    trials, microseconds = trials + own, own[0].microseconds or 0
                del left[upper]
        except Error:
            if not (self.stopped.is_set() and trials):
                raise
            for upper in filter(left.__contains__, intervals(op, COARSE)):  # Few, since the user is waiting.
                choices.guess(upper)
        config = choices.finish()
        return Result(op, self.gpu, config, microseconds, tuple(trials), self.effort, complete and not left, bool(left))
