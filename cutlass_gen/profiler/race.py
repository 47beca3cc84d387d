"""Narrows one operation's candidates down to a winner."""

import statistics
import threading
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

from cutlass_gen.core.errors import CompileError, CompilerKilledError, ProfileError
from cutlass_gen.core.target import Arch
from cutlass_gen.ops.config import Config
from cutlass_gen.ops.operation import Operation
from cutlass_gen.profiler.bench import Binary, Launch
from cutlass_gen.profiler.channel import CandidateError
from cutlass_gen.profiler.progress import Advance
from cutlass_gen.profiler.results import Result, Trial
from cutlass_gen.profiler.shortlist import Contender
from cutlass_gen.profiler.supervisor import Supervisor
from cutlass_gen.toolchain.compiler import Library


@dataclass(frozen=True)
class Heat:
    rounds: int
    sample: float  # Microseconds.


# A busy card's clock swings by a tenth as it meets its power limit. Screening cannot see through that, so each later
# heat interleaves fewer candidates for longer.
_SCREENING = Heat(rounds=2, sample=300)
_PRELIMINARY = Heat(rounds=4, sample=300)
_QUARTERFINAL = Heat(rounds=5, sample=1000)
_SEMIFINAL = Heat(rounds=5, sample=1500)
_FINAL = Heat(rounds=12, sample=8000)
# Each heat with the number of candidates that enter it. In the semifinal, their variants enter with them.
_FULL_COURSE = ((_QUARTERFINAL, 24), (_SEMIFINAL, 5), (_FINAL, 5))
# Among thousands, the fastest screening times are mostly the luckiest.
_LONG_COURSE = ((_PRELIMINARY, 300), *_FULL_COURSE)
_RIVALS = 3  # These go through the semifinal even where their variants do not.
_CLEARLY_SLOWER = 1.12
# A range holds dozens of tournaments. Their final's samples are still long enough to show what power draw costs.
_SHORT_FINAL = Heat(rounds=5, sample=6000)
_SHORT_COURSE = ((_QUARTERFINAL, 10), (_SEMIFINAL, 2), (_SHORT_FINAL, 3))
_SEEDS = 2


@dataclass(frozen=True)
class Compiling:
    contender: Contender
    scope: str
    library: Future[Library]


class Tournament:
    """All workers screen. Only the first holds the heats, since two cards of one model differ a little."""

    def __init__(
        self,
        op: Operation,
        arch: Arch,
        effort: str,
        workers: Sequence[Supervisor],
        deadline: float | None,
        screened: Iterable[Trial] = (),
    ) -> None:
        self._op, self._arch, self._effort, self._workers, self._deadline = op, arch, effort, workers, deadline
        self._screened = {trial.config: trial.microseconds for trial in screened}  # By an earlier search.
        self._binaries: dict[object, Binary] = {}
        self._warnings: dict[object, tuple[str, ...]] = {}
        self._groups: dict[Config, Sequence[Config]] = {}
        self._passed: dict[Config, Launch] = {}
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

    def screen(self, entrants: Sequence[Compiling], advance: Advance) -> None:
        """Times each contender as soon as its compile ends."""
        waiting, lock = list(entrants), threading.Lock()

        def next_ready() -> Compiling | None:
            with lock:
                while waiting and not self._out_of_time():
                    if ready := next((entrant for entrant in waiting if entrant.library.done()), None):
                        waiting.remove(ready)
                        return ready
                    advance(f"{self._op.name}: compiling", 0)
                    wait([entrant.library for entrant in waiting], self._seconds_left(), FIRST_COMPLETED)
            return None

        def serve(worker: Supervisor) -> None:
            while ready := next_ready():
                self._screen(ready, worker)
                advance(f"{self._op.name}: timing", 1)

        with ThreadPoolExecutor(len(self._workers)) as pool:
            list(pool.map(serve, self._workers))

    def _screen(self, entrant: Compiling, worker: Supervisor) -> None:
        first = entrant.contender.best_guess
        try:
            library = entrant.library.result()
        except CompileError as error:
            self._errors[first] = str(error)
            self.complete &= not isinstance(error, CompilerKilledError)
            return
        self._binaries[first.compiled_fields] = Binary(str(library.path), entrant.scope)
        own = (text.partition("::") for text in library.warnings)
        self._warnings[first.compiled_fields] = tuple(text for scope, _, text in own if scope == entrant.scope)
        for group in entrant.contender.groups:
            self._groups.setdefault(group[0], group)
            for config in group if self._effort == "max" else group[:1]:
                if (self._effort == "first" and self._times) or self._out_of_time():
                    return
                if microseconds := self._screened.get(config):
                    self._times[config] = microseconds
                else:
                    self._race([config], _SCREENING, worker)

    def _run(self, course: Sequence[tuple[Heat, int]], seeded: Sequence[Config] = ()) -> dict[Config, float]:
        """The times of the last heat. The fastest `seeded` candidates enter every heat, unless clearly slower."""
        ranking = dict(self._times)
        for heat, count in course:
            if self._effort == "first" or self._out_of_time() or not ranking:
                break
            runners = self._fastest(ranking, count)
            if heat is _SEMIFINAL:
                runners = [config for leader in runners for config in self._groups.get(leader, [leader])]
                runners += self._fastest(ranking, _RIVALS)
            close = _CLEARLY_SLOWER * min(ranking.values())
            seeds = {config: ranking[config] for config in seeded if ranking.get(config, close) < close}
            ranking = self._race(runners + self._fastest(seeds, _SEEDS if heat is course[-1][0] else 2 * _SEEDS), heat)
        return ranking

    def _failure(self) -> ProfileError:
        reasons = "".join(f"\n  {count} x {reason}" for reason, count in Counter(self._errors.values()).most_common(5))
        return ProfileError({self._op.name: f"every candidate failed:{reasons}"})

    def decide(self, gpu: str) -> Result:
        course = _LONG_COURSE if self._effort == "max" else _FULL_COURSE
        # The time that won is flattered by luck, so the one reported is taken afresh.
        for winner in self._fastest(self._run(course)) + self._fastest(self._times):
            if fresh := self._race([winner], _FINAL):
                # The winner is first even if a time from a shorter, noisier heat is lower.
                timed = (self.trial(c, self._times[c]) for c in dict.fromkeys([winner, *self._fastest(self._times)]))
                return Result(
                    self._op, gpu, winner, fresh[winner], (*timed, *self.dropped), self._effort, self.complete
                )
        raise self._failure()

    def so_far(self, gpu: str) -> Result:
        """After an interruption, and with a winner."""
        trials = tuple(self.trial(config, self._times[config]) for config in self._fastest(self._times))
        best = trials[0].config
        return Result(self._op, gpu, best, self._times[best], trials, self._effort, complete=False, interrupted=True)

    def finalists(self, seeded: Sequence[Config]) -> dict[Config, float]:
        """Times from a short course, for a caller that makes the choice itself."""
        if times := self._run(_SHORT_COURSE, seeded) or dict(self._times):
            return times
        raise self._failure()

    def time_afresh(self, config: Config) -> float:
        if fresh := self._race([config], _SEMIFINAL):
            return fresh[config]
        raise ProfileError({self._op.name: f"{config.label} passed once, then {self._errors[config]}"})

    def trial(self, config: Config, microseconds: float) -> Trial:
        return Trial(config, microseconds, warnings=self._warnings.get(config.compiled_fields, ()))

    @property
    def dropped(self) -> list[Trial]:
        return [Trial(config, error=error) for config, error in self._errors.items()]

    @staticmethod
    def _fastest(times: Mapping[Config, float], count: int | None = None) -> list[Config]:
        return sorted(times, key=times.__getitem__)[:count]

    def _drop(self, config: Config, reason: str) -> None:
        self._errors[config] = reason
        self.complete &= "OUT_OF_MEMORY" not in reason  # Whatever else filled the GPU may be gone next time.
        self._passed.pop(config, None)
        self._times.pop(config, None)

    def _passes(self, config: Config, worker: Supervisor) -> bool:
        if config not in self._passed and config not in self._errors:
            workspace_size = config.plan(self._op, self._arch).workspace_size
            launch = Launch(self._binaries[config.compiled_fields], tuple(config.schedule.values()), workspace_size)
            try:
                problem = worker.check(launch)
            except CandidateError as error:
                problem = str(error)
            if problem:
                self._drop(config, problem)
            else:
                self._passed[config] = launch
        return config in self._passed

    def _race(self, configs: Sequence[Config], heat: Heat, worker: Supervisor | None = None) -> dict[Config, float]:
        """Median times of those that pass their check, taken interleaved."""
        worker = worker or self._workers[0]
        runners = [config for config in dict.fromkeys(configs) if self._passes(config, worker)]
        if not runners:
            return {}
        try:
            samples = worker.time([self._passed[config] for config in runners], heat.rounds, heat.sample)
        except CandidateError as error:
            if len(runners) == 1:
                self._drop(runners[0], str(error))
                return {}
            # One at a time, to find the culprit.
            return {config: median for runner in runners for config, median in self._race([runner], heat).items()}
        medians = dict(zip(runners, map(statistics.median, samples), strict=True))
        self._times |= medians
        return medians
