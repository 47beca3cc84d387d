"""Keeps a worker process, and replaces it when a candidate crashes, faults the GPU or hangs."""

import dataclasses
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

from cutlass_gen.core.errors import DeviceError
from cutlass_gen.ops.operation import Operation
from cutlass_gen.profiler.bench import Binary, KernelLaunch
from cutlass_gen.profiler.channel import CandidateError, Channel, WorkerLostError
from cutlass_gen.profiler.timing import Round

PATIENCE_SECONDS = 15.0  # On top of a generous multiple of the expected time.
_SLOWDOWN = 100
_RETRIES = 3


class UnusableWorkerError(DeviceError):
    """No candidate is to blame, so another worker may do better."""

    def __init__(self, worker: "Supervisor", reason: str) -> None:
        super().__init__(reason)
        self.worker = worker


class Supervisor:
    """Use it in a `with`. The worker starts at once, so that it is ready when the first compile ends."""

    def __init__(self, start: Callable[[], Channel]) -> None:
        # A worker dies with the thread that started it, so one thread starts them all and outlives them.
        self._starter, self._start = ThreadPoolExecutor(1), start
        self._lock, self._stopped = threading.Lock(), False
        self._channel: Channel | None = None
        self._open()
        self._preparation: dict[str, object] = {}
        self._prepared = False
        self._expected_microseconds = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._discard()
        self._starter.shutdown()

    def stop(self) -> None:
        """From any thread. Every request then fails, one that is waiting too."""
        with self._lock:
            self._stopped = True
            if self._channel:
                self._channel.kill()

    def _open(self) -> Channel:
        with self._lock:
            if self._stopped:
                raise DeviceError("the search was stopped")
            self._channel = self._channel or self._starter.submit(self._start).result()
            return self._channel

    def _discard(self) -> None:
        with self._lock:
            channel, self._channel, self._prepared = self._channel, None, False
        if channel:
            channel.close()

    def turn_to(self, op: Operation, checker: Binary, expected_microseconds: float) -> None:
        self._preparation = {"prepare": op.to_dict(), "checker": dataclasses.asdict(checker)}
        self._prepared = False
        self._expected_microseconds = expected_microseconds

    def check(self, launch: KernelLaunch) -> str | None:
        problem: str | None = self._ask({"check": dataclasses.asdict(launch)}, 2 * self._expected_microseconds)
        if problem:
            self._discard()  # A wrong kernel may also have overwritten the inputs or the bounds.
        return problem

    def time(self, launches: Sequence[KernelLaunch], length: Round, apart: bool) -> list[list[float]]:
        expected = self._expected_microseconds
        request = {"time": list(map(dataclasses.asdict, launches)), "expected": expected, "round": vars(length)}
        duration = len(launches) * (length.samples + 3) * max(length.sample_microseconds, 2 * expected)
        times: list[list[float]] = self._ask(request | {"apart": apart}, duration)
        return times

    def _ask(self, request: dict[str, object], expected_microseconds: float, retries: int = _RETRIES) -> Any:
        channel = self._open()
        try:
            if not self._prepared:
                # The reference is float64 without tensor cores, which some cards do thousands of times slower.
                channel.ask(self._preparation, 120 + self._expected_microseconds / 100)
                self._prepared = True
            return channel.ask(request, PATIENCE_SECONDS + _SLOWDOWN * expected_microseconds / 1e6)
        except DeviceError as error:
            was_prepared = self._prepared
            self._discard()
            if self._stopped:
                raise DeviceError("the search was stopped") from None
            if isinstance(error, WorkerLostError) and retries:
                return self._ask(request, expected_microseconds, retries - 1)
            if not isinstance(error, CandidateError):
                raise UnusableWorkerError(self, str(error)) from None
            if not was_prepared:
                raise UnusableWorkerError(self, f"the inputs and the reference could not be set up: {error}") from None
            raise


Team = Sequence[Supervisor]  # The workers that share one operation.
