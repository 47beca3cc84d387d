"""Profiles operations: answers from the cache, or compiles all candidates in the background while timing in turn."""

import dataclasses
import json
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from cutlass_gen import emitter
from cutlass_gen.errors import CompileError, DeviceError, ProfileError
from cutlass_gen.ops.intervals import Choices, best_guess
from cutlass_gen.ops.operation import Operation
from cutlass_gen.ops.ranged import Sizes
from cutlass_gen.profiler import records
from cutlass_gen.profiler.bench import Binary
from cutlass_gen.profiler.progress import Advance, log, progress_bar
from cutlass_gen.profiler.results import Result, Trial
from cutlass_gen.profiler.shortlist import HOPELESS, Contender
from cutlass_gen.profiler.supervisor import Supervisor
from cutlass_gen.profiler.survey import Contest, is_measurable, survey
from cutlass_gen.profiler.tournament import Compiling, Tournament
from cutlass_gen.target import Arch, Gpu
from cutlass_gen.toolchain.compiler import Compiler, Unit
from cutlass_gen.toolchain.discovery import find_toolchain

# Two searches on one GPU would spoil each other's times.
_ONE_AT_A_TIME = threading.Lock()
_NEW_KERNEL_MUST_WIN_BY = 1.03  # Less is noise.

Survey = Mapping[Sizes, Contest | None]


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
        keys = [json.dumps(op.key, sort_keys=True) for op in ops]
        results: dict[str, Result] = {}
        surveys: dict[str, tuple[Operation, Survey]] = {}
        with _ONE_AT_A_TIME:
            for op, key in zip(ops, keys, strict=True):
                record = records.find(op, self.arch, self.gpu.model, self.backend)
                if record and record.answers(self.effort):
                    results[key] = record.result
                elif not is_measurable(op):
                    guess = Result(
                        op, self.gpu.model, best_guess(op, self.arch, self.backend), 0, (), self.effort, True
                    )
                    results[key] = guess if op.dims else self._remember(guess)
                elif key not in surveys:
                    old_winner = record.result.config if record else None
                    surveys[key] = op, survey(op, self.arch, self.backend, self.effort, old_winner)
            if surveys:
                results.update(zip(surveys, self._measure(list(surveys.values()), deadline), strict=True))
        return {str(op.name): dataclasses.replace(results[key], op=op) for op, key in zip(ops, keys, strict=True)}

    def _remember(self, result: Result) -> Result:
        records.store(records.Record.fresh(result, self.arch, self.backend))
        return result

    def _measure(self, surveys: list[tuple[Operation, Survey]], deadline: float | None) -> list[Result]:
        toolchain = find_toolchain()
        contests = [contest for _, own in surveys for contest in own.values() if contest]
        total = sum(1 if self.effort == "first" else len(contest.contenders) for contest in contests)
        log.info("Profiling %d operation(s) on %s", len(surveys), self.gpu.model)
        results, failures = [], []
        with (
            Supervisor(self.gpu.ordinal, toolchain.nvcc.shared_runtime) as worker,
            Compiler(toolchain, self.arch, self.jobs) as compiler,
            progress_bar(total) as advance,
        ):
            venue = _Venue(self, compiler, worker, advance)
            venue.start_compiling(contests, best_guesses_first=deadline is not None)
            for index, (op, own) in enumerate(surveys):
                now = time.monotonic()
                share = None if deadline is None else now + (deadline - now) / (len(surveys) - index)
                try:
                    result = venue.measure(op, own, share)
                except ProfileError as error:
                    failures.append(str(error))
                except (CompileError, DeviceError) as error:
                    failures.append(f"{op.name}: {error}")
                else:
                    results.append(self._remember(result))
                    log.info("[%d/%d] %s: %.1f us", index + 1, len(surveys), op.name, result.microseconds)
        if failures:
            raise ProfileError("\n".join(failures))
        return results


@dataclass(frozen=True)
class _Venue:
    """The compilers and the worker that a search's tournaments share."""

    search: Search
    compiler: Compiler
    worker: Supervisor
    advance: Advance

    def _compile(self, wanted: Sequence[tuple[Operation, Contender]]) -> list[Compiling]:
        probes = [emitter.candidate_probe(op, contender.best_guess, self.search.arch) for op, contender in wanted]
        costs = (contender.best_guess.compile_cost for _, contender in wanted)
        units = [Unit(probe.code, cost.together, cost.memory) for probe, cost in zip(probes, costs, strict=True)]
        started = zip(wanted, probes, self.compiler.probes(units), strict=True)
        return [Compiling(contender, probe.scope, library) for (_, contender), probe, library in started]

    def start_compiling(self, contests: Sequence[Contest], best_guesses_first: bool) -> None:
        self.compiler.probes([Unit(contest.checker.code) for contest in contests])
        if best_guesses_first or self.search.effort == "first":  # Then each has a kernel however soon the search ends.
            self._compile([(contest.op, contest.contenders[0]) for contest in contests])
        if self.search.effort != "first":
            self._compile([(contest.op, contender) for contest in contests for contender in contest.contenders])

    def _screen(self, contest: Contest, contenders: Sequence[Contender], deadline: float | None) -> Tournament:
        (checker,) = self.compiler.probes([Unit(contest.checker.code)])
        op, effort = contest.op, self.search.effort
        self.worker.turn_to(op, Binary(str(checker.result()), contest.checker.scope), contest.expected_microseconds)
        tournament = Tournament(op, self.search.arch, effort, self.worker, deadline)
        for batch in ([contender] for contender in contenders) if effort == "first" else [contenders]:
            if not tournament.has_winner:
                tournament.screen(self._compile([(op, contender) for contender in batch]), self.advance)
        self.advance(f"{op.name}: comparing the fastest", 0)
        return tournament

    def measure(self, op: Operation, contests: Survey, deadline: float | None) -> Result:
        if whole := contests.get(()):
            return self._screen(whole, whole.contenders, deadline).decide(self.search.gpu.model)

        choices, trials, complete = Choices(op, self.search.arch, self.search.backend), list[Trial](), True
        for upper, contest in contests.items():
            is_late = bool(trials) and deadline is not None and time.monotonic() > deadline
            if contest is None or is_late:
                choices.guess(upper)
                complete &= contest is None
                continue
            limit = HOPELESS * contest.expected_microseconds
            earlier = [c for c in choices.usable_in(upper) if c.estimate(contest.op, self.search.arch) <= limit]
            tournament = self._screen(contest, [*contest.contenders, *map(Contender.alone, earlier)], deadline)
            times = tournament.finalists(earlier)
            winner, sizes = choices.choose(upper, times, _NEW_KERNEL_MUST_WIN_BY), op.typical_sizes(upper)
            microseconds = tournament.time_afresh(winner)
            runners_up = (Trial(config, time) for config, time in times.items() if config != winner)
            own = (Trial(winner, microseconds), *runners_up, *tournament.dropped)
            trials += (dataclasses.replace(trial, sizes=sizes) for trial in own)
            complete &= tournament.complete
        gpu, effort = self.search.gpu.model, self.search.effort
        return Result(op, gpu, choices.finish(), microseconds, tuple(trials), effort, complete)
