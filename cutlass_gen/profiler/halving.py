"""Narrows one operation's candidates down to a winner, in rounds of fewer and fewer."""

import math
import statistics
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import NamedTuple

from cutlass_gen.core.errors import CompileError, CompilerKilledError, ProfileError
from cutlass_gen.core.target import Arch
from cutlass_gen.ops.config import Config
from cutlass_gen.ops.operation import Operation
from cutlass_gen.profiler.bench import Binary, KernelLaunch
from cutlass_gen.profiler.channel import CandidateError
from cutlass_gen.profiler.progress import Advance
from cutlass_gen.profiler.results import Result, Trial
from cutlass_gen.profiler.shortlist import Candidate
from cutlass_gen.profiler.supervisor import Supervisor, Team
from cutlass_gen.profiler.timing import FINAL, Round
from cutlass_gen.toolchain.compiler import Library

# A busy card's clock swings by a tenth as it meets its power limit. Screening cannot see through that, so each later
# round interleaves fewer candidates for longer.
_SCREENING = Round(2, 300)


class _Stage(NamedTuple):
    length: Round
    entrants: int
    with_variants: int = 0  # So many of the fastest bring their variants.


_ROUNDS = (_Stage(Round(5, 1000), 24), _Stage(Round(5, 1500), 5, with_variants=5), _Stage(FINAL, 5))
_ROUNDS_OF_THOUSANDS = (_Stage(Round(4, 300), 300), *_ROUNDS)  # There the fastest screening times are the luckiest.
_ROUNDS_OF_AN_INTERVAL = (_Stage(Round(3, 600), 7, with_variants=1), _Stage(Round(5, 2000), 3))  # A range has dozens.
# Long kernels run at the power limit, and only long samples show which of them draws less.
_ROUNDS_OF_A_LONG_INTERVAL = (_Stage(Round(4, 1500), 7, with_variants=2), _Stage(Round(5, 6000), 4))
_LONG_MICROSECONDS = 60
_CLEARLY_SLOWER = 1.12
_MOST_FAVOURED = 2

# A kernel that is tuned apart may still be launched back to back, so one short chained round settles near ties.
_TIE_BREAK = _Stage(Round(4, 1500), 6)
_TIED = 1.02
_OVERLAP_MATTERS_MICROSECONDS = 100  # Chaining saves about 2, which a short round cannot see in a longer kernel.


@dataclass(frozen=True)
class Compiling:
    candidate: Candidate
    scope: str
    library: Future[Library]


def _fastest(times: Mapping[Config, float], count: int | None = None) -> list[Config]:
    return sorted(times, key=times.__getitem__)[:count]


class SuccessiveHalving:
    """All workers screen. Only the first runs the later rounds, since two cards of one model differ a little."""

    def __init__(
        self,
        op: Operation,
        arch: Arch,
        effort: str,
        team: Team,
        deadline: float | None,
        screened: Iterable[Trial] = (),
        *,
        apart: bool,
    ) -> None:
        self._op, self._arch, self._effort, self._team, self._deadline = op, arch, effort, team, deadline
        self._apart = apart
        self._screened = {trial.config: trial.microseconds for trial in screened}  # By an earlier search.
        self._binaries: dict[object, Binary] = {}
        self._warnings: dict[object, tuple[str, ...]] = {}
        self._groups: dict[Config, Sequence[Config]] = {}
        self._passed: dict[Config, KernelLaunch] = {}
        self._times: dict[Config, float] = {}
        self._errors: dict[Config, str] = {}
        self.complete = True

    @property
    def has_winner(self) -> bool:
        return bool(self._times)

    def _seconds_left(self) -> float | None:
        """No budget ends a search before one candidate has passed."""
        return max(0.0, self._deadline - time.monotonic()) if self._deadline is not None and self._times else None

    def _out_of_time(self) -> bool:
        if self._seconds_left() == 0:
            self.complete = False
            return True
        return False

    def screen(self, compiles: Sequence[Compiling], advance: Advance) -> None:
        """Times each candidate as soon as its compile ends."""
        waiting, lock = list(compiles), threading.Lock()

        def next_ready() -> Compiling | None:
            with lock:
                while waiting and not self._out_of_time():
                    if ready := next((compiling for compiling in waiting if compiling.library.done()), None):
                        waiting.remove(ready)
                        return ready
                    advance(f"{self._op.name}: compiling", 0)
                    wait([compiling.library for compiling in waiting], self._seconds_left(), FIRST_COMPLETED)
            return None

        def serve(worker: Supervisor) -> None:
            while ready := next_ready():
                self._screen(ready, worker)
                advance(f"{self._op.name}: timing", 1)

        with ThreadPoolExecutor(len(self._team)) as pool:
            list(pool.map(serve, self._team))

    def _screen(self, compiling: Compiling, worker: Supervisor) -> None:
        first = compiling.candidate.best_guess
        try:
            library = compiling.library.result()
        except CompileError as error:
            self._errors[first] = str(error)
            self.complete &= not isinstance(error, CompilerKilledError)
            return
        self._binaries[first.compiled_fields] = Binary(str(library.path), compiling.scope)
        own = (text.partition(": ") for text in library.warnings)
        suffix = compiling.scope.rpartition("_")[2]  # A library holds several candidates.
        self._warnings[first.compiled_fields] = tuple(text for entry, _, text in own if entry.endswith(suffix))
        for group in compiling.candidate.groups:
            for config in self._to_screen(group):
                if (self._effort == "first" and self._times) or self._out_of_time():
                    return
                if microseconds := self._screened.get(config):
                    self._times[config] = microseconds
                else:
                    self._times.update(self._medians([config], _SCREENING, worker, self._apart))

    def _to_screen(self, group: Sequence[Config]) -> Iterator[Config]:
        """The first, and apart also one without PDL, which can cost a short kernel in clusters microseconds there."""
        first, *others = group
        self._groups.setdefault(first, group)
        yield first
        if self._effort == "max":
            yield from others
        elif self._apart and self._times.get(first, math.inf) < _OVERLAP_MATTERS_MICROSECONDS:
            for config in [config for config in others if not config.get("overlap", True)][:1]:
                self._groups.setdefault(config, group)
                yield config

    def _narrow(self, rounds: Sequence[_Stage], favoured: Sequence[Config] = ()) -> dict[Config, float]:
        """The times of the last round. The fastest `favoured` candidates enter every round, unless clearly slower."""
        ranking = dict(self._times)
        for length, count, with_variants in rounds:
            if self._effort == "first" or self._out_of_time() or not ranking:
                break
            kept, close = _fastest(ranking, count), _CLEARLY_SLOWER * min(ranking.values())
            kept += [config for leader in kept[:with_variants] for config in self._groups.get(leader, ())]
            near = {config: ranking[config] for config in favoured if ranking.get(config, close) < close}
            ranking = self._time(kept + _fastest(near, _MOST_FAVOURED), length)
        return self._with_ties_broken(ranking) if self._apart and ranking else ranking

    def _with_ties_broken(self, ranking: dict[Config, float]) -> dict[Config, float]:
        """Those close to the fastest rank by the geometric mean of their times apart and chained, relative to its."""
        (leader,) = _fastest(ranking, 1)
        # Variants that only help a chained launch tie apart, so some of them left in an earlier round.
        close = {config: own for config, own in self._times.items() if own <= _TIED * ranking[leader]}
        if len(close) < 2 or ranking[leader] > _OVERLAP_MATTERS_MICROSECONDS or self._seconds_left() == 0:
            return ranking
        tied = [leader, *_fastest(close, _TIE_BREAK.entrants)]
        chained = self._medians(tied, _TIE_BREAK.length, self._team[0], apart=False)
        if leader in chained:
            scale = ranking[leader] / chained[leader]
            ranking = ranking | {config: math.sqrt(close[config] * own * scale) for config, own in chained.items()}
        return {config: own for config, own in ranking.items() if config not in self._errors}

    def _failure(self) -> ProfileError:
        reasons = "".join(f"\n  {count} x {reason}" for reason, count in Counter(self._errors.values()).most_common(5))
        return ProfileError({self._op.name: f"every candidate failed:{reasons}"})

    def decide(self, gpu: str) -> Result:
        finalists = self._narrow(_ROUNDS_OF_THOUSANDS if self._effort == "max" else _ROUNDS)
        # The time that won is flattered by luck, so the one reported is taken afresh.
        for winner in _fastest(finalists) + _fastest(self._times):
            if fresh := self._time([winner], FINAL):
                trials = (*self.trials(winner), *self.dropped)
                return Result(
                    self._op, gpu, winner, fresh[winner], trials, self._effort, self.complete, apart=self._apart
                )
        raise self._failure()

    def so_far(self, gpu: str) -> Result:
        """After an interruption, and with a winner."""
        trials = tuple(self.trials(best := _fastest(self._times)[0]))
        state = {"complete": False, "interrupted": True, "apart": self._apart}
        return Result(self._op, gpu, best, self._times[best], trials, self._effort, **state)

    def finalists(self, favoured: Sequence[Config]) -> dict[Config, float]:
        """Times from short rounds, for a caller that makes the choice itself."""
        is_long = min(self._times.values(), default=0) > _LONG_MICROSECONDS
        rounds = _ROUNDS_OF_A_LONG_INTERVAL if is_long else _ROUNDS_OF_AN_INTERVAL
        if times := self._narrow(rounds, favoured) or dict(self._times):
            return times
        raise self._failure()

    def time_afresh(self, config: Config) -> None:
        if not self._time([config], _ROUNDS_OF_AN_INTERVAL[0].length):
            raise ProfileError({self._op.name: f"{config.label} passed once, then {self._errors[config]}"})

    def trials(self, winner: Config) -> list[Trial]:
        """Of the winner, then of all others that passed, the fastest first."""
        ordered = dict.fromkeys([winner, *_fastest(self._times)])
        return [Trial(own, self._times[own], warnings=self._warnings.get(own.compiled_fields, ())) for own in ordered]

    @property
    def dropped(self) -> list[Trial]:
        return [Trial(config, error=error) for config, error in self._errors.items()]

    def _drop(self, config: Config, reason: str) -> None:
        self._errors[config] = reason
        self.complete &= "OUT_OF_MEMORY" not in reason  # Whatever else filled the GPU may be gone next time.
        self._passed.pop(config, None)
        self._times.pop(config, None)

    def _passes(self, config: Config, worker: Supervisor) -> bool:
        if config not in self._passed and config not in self._errors:
            binary, plan = self._binaries[config.compiled_fields], config.plan(self._op, self._arch)
            launch = KernelLaunch(binary, tuple(config.schedule.values()), plan.workspace_size)
            try:
                problem = worker.check(launch)
            except CandidateError as error:
                problem = str(error)
            if problem:
                self._drop(config, problem)
            else:
                self._passed[config] = launch
        return config in self._passed

    def _medians(
        self, configs: Sequence[Config], length: Round, worker: Supervisor, apart: bool
    ) -> dict[Config, float]:
        """Of those that pass their check, taken interleaved."""
        passing = [config for config in dict.fromkeys(configs) if self._passes(config, worker)]
        try:
            samples = worker.time([self._passed[config] for config in passing], length, apart) if passing else []
        except CandidateError as error:
            if len(passing) == 1:
                self._drop(passing[0], str(error))
                return {}
            # One at a time, to find the culprit.
            return {c: median for own in passing for c, median in self._medians([own], length, worker, apart).items()}
        return dict(zip(passing, map(statistics.median, samples), strict=True))

    def _time(self, configs: Sequence[Config], length: Round) -> dict[Config, float]:
        """Longer samples run at a lower clock, so the times of those left out move as the times of these did."""
        medians = self._medians(configs, length, self._team[0], self._apart)
        if changes := [median / self._times[config] for config, median in medians.items() if config in self._times]:
            change = statistics.median_high(changes)
            self._times = {config: earlier * change for config, earlier in self._times.items()}
        self._times |= medians
        return medians
