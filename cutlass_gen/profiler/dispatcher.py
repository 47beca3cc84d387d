"""Deals operations to workers."""

import threading
import time
from collections import deque
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from cutlass_gen.core.errors import Error, ProfileError, log
from cutlass_gen.core.sizes import ceil_div
from cutlass_gen.profiler import records
from cutlass_gen.profiler.results import Result
from cutlass_gen.profiler.supervisor import Team, UnusableWorkerError
from cutlass_gen.profiler.tuner import Task, Tuner

Outcome = Result | str  # Or why there is none.


class Dispatcher:
    """Each worker takes whole operations in turn. Where there are too few of those, workers form teams."""

    def __init__(self, tuner: Tuner, tasks: Mapping[str, Task], workers: Team, deadline: float | None) -> None:
        self._tuner, self._tasks, self._deadline = tuner, tasks, deadline
        self._workers, self._waiting, self._lock = list(workers), deque(tasks), threading.Lock()
        self._outcomes: dict[str, Outcome] = {}

    def run(self, threads: ThreadPoolExecutor) -> dict[str, Outcome]:
        while self._waiting:  # Again, if a worker gave its operation back after the others had ended.
            count = min(len(self._waiting), len(self._workers))
            list(threads.map(self._serve, [self._workers[first::count] for first in range(count)]))
        return self._outcomes

    def _next(self) -> tuple[str, float | None] | None:
        """An operation, and the end of its share of the budget."""
        with self._lock:
            if self._tuner.stopped.is_set() or not self._waiting:
                return None
            now, turns = time.monotonic(), ceil_div(len(self._waiting), len(self._workers))
            return self._waiting.popleft(), None if self._deadline is None else now + (self._deadline - now) / turns

    def _gives_back(self, key: str, error: UnusableWorkerError) -> bool:
        """The last worker stays, since the fault may be the operation's."""
        with self._lock:
            if len(self._workers) == 1:
                return False
            self._workers.remove(error.worker)
            self._waiting.append(key)
        error.worker.stop()
        log.warning("Leaving out a GPU that failed at %s: %s", self._tasks[key].op.name, error)
        return True

    def _serve(self, team: Team) -> None:
        while found := self._next():
            key, share = found
            name = self._tasks[key].op.name
            try:
                result = self._tuner.measure(self._tasks[key], team, share)
                self._outcomes[key] = records.remember(result, self._tuner.arch, self._tuner.backend)
            except Error as error:
                if isinstance(error, UnusableWorkerError) and self._gives_back(key, error):
                    return
                self._outcomes[key] = error.failures[name] if isinstance(error, ProfileError) else str(error)
            else:
                if not result.interrupted:
                    log.info("[%d/%d] %s: %s", len(self._outcomes), len(self._tasks), name, result.config.label)
