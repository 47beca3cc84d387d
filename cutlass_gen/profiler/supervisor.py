"""Keeps a worker process, and replaces it when a candidate crashes, faults the GPU or hangs."""

import contextlib
import dataclasses
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from cutlass_gen.errors import DeviceError
from cutlass_gen.ops.operation import Operation
from cutlass_gen.profiler.bench import Binary, Launch

WORKER_MODULE = "cutlass_gen.profiler.worker"
PATIENCE_SECONDS = 15.0  # On top of a generous multiple of the expected time.
_SLOWDOWN = 100


class CandidateError(DeviceError):
    """The worker was lost while it ran a candidate."""


class _Process:
    def __init__(self, arguments: Sequence[str]) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        search_path = [str(Path(__file__).parents[2]), *map(os.path.abspath, sys.path)]
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", WORKER_MODULE, *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(search_path), "OPENBLAS_NUM_THREADS": "1"},
            text=True,
            process_group=0,
        )

    def ask(self, request: dict[str, object], seconds: float) -> Any:
        requests, replies = self._process.stdin, self._process.stdout
        assert requests and replies
        with contextlib.suppress(BrokenPipeError):  # The missing reply tells the same story, with the cause.
            print(json.dumps(request), file=requests, flush=True)
        if not select.select([replies], [], [], seconds)[0]:
            raise CandidateError(f"hung: no answer in {seconds:.0f} s")
        if not (line := replies.readline()).endswith("\n"):
            raise CandidateError(f"crashed: {self._cause_of_death()}")
        reply = json.loads(line)
        if "error" in reply:
            raise CandidateError(reply["error"])
        return reply["result"]

    def _cause_of_death(self) -> str:
        status = self._process.wait()
        self._log.seek(0)
        last_words = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
        return ": ".join(
            [signal.strsignal(-status) or "signal" if status < 0 else f"exit status {status}", *last_words]
        )

    def kill(self) -> None:
        self._process.kill()
        with contextlib.suppress(BrokenPipeError):
            self._process.communicate()
        self._log.close()


class Supervisor:
    """Use it in a `with`. The worker starts at once, so that it is ready when the first compile ends."""

    def __init__(self, device: int, runtime: str) -> None:
        self._arguments = (str(device), runtime)
        self._process: _Process | None = _Process(self._arguments)
        self._preparation: dict[str, object] = {}
        self._prepared = False
        self._expected_microseconds = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._discard()

    def _discard(self) -> None:
        if self._process:
            self._process.kill()
        self._process, self._prepared = None, False

    def turn_to(self, op: Operation, checker: Binary, expected_microseconds: float) -> None:
        self._preparation = {"prepare": op.to_dict(), "checker": dataclasses.asdict(checker)}
        self._prepared = False
        self._expected_microseconds = expected_microseconds

    def check(self, launch: Launch) -> str | None:
        problem: str | None = self._ask({"check": dataclasses.asdict(launch)}, 2 * self._expected_microseconds)
        if problem:
            self._discard()  # A wrong kernel may also have overwritten the inputs or the bounds.
        return problem

    def time(self, launches: Sequence[Launch], rounds: int, sample: float) -> list[list[float]]:
        expected = self._expected_microseconds
        options = {"expected_microseconds": expected, "rounds": rounds, "sample": sample}
        duration = len(launches) * (rounds + 2) * max(sample, 2 * expected)
        times: list[list[float]] = self._ask(
            {"time": list(map(dataclasses.asdict, launches)), "options": options}, duration
        )
        return times

    def _ask(self, request: dict[str, object], expected_microseconds: float) -> Any:
        process = self._process = self._process or _Process(self._arguments)
        try:
            if not self._prepared:
                # The reference is float64 without tensor cores, which some cards do thousands of times slower.
                process.ask(self._preparation, 120 + self._expected_microseconds / 100)
                self._prepared = True
            return process.ask(request, PATIENCE_SECONDS + _SLOWDOWN * expected_microseconds / 1e6)
        except CandidateError as error:
            was_prepared = self._prepared
            self._discard()
            if was_prepared:
                raise
            raise DeviceError(f"the inputs and the reference could not be set up: {error}") from None
