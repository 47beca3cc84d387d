"""The line to one worker process."""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, Protocol

from cutlass_gen.core.errors import DeviceError
from cutlass_gen.profiler.worker import Worker
from cutlass_gen.runtime import driver

WORKER_MODULE = "cutlass_gen.profiler.worker_main"


class CandidateError(DeviceError):
    """The worker crashed, faulted or hung while it ran a candidate."""


class WorkerLostError(DeviceError):
    """The worker went away for a reason that says nothing about the candidate."""


class Channel(Protocol):
    def ask(self, request: dict[str, Any], seconds: float) -> Any: ...

    def kill(self) -> None:
        """From any thread. An `ask` that is waiting then fails."""

    def close(self) -> None: ...


class WorkerProcess:
    """A worker on this machine. It dies with the thread that started it."""

    def __init__(self, module: str, device: int, runtime: str) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        search_path = [str(Path(__file__).parents[2]), *map(os.path.abspath, sys.path)]
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, str(device), runtime],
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
        end = signal.strsignal(-status) or "signal" if status < 0 else f"exit status {status}"
        return ": ".join([end, *last_words])

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        self.kill()
        with contextlib.suppress(BrokenPipeError):
            self._process.communicate()
        self._log.close()


class WorkerHere:
    """A worker within this process, for a GPU that no other may use. Nothing contains a crash or a hang."""

    def __init__(self, device: int, runtime: str) -> None:
        self._device, self._is_killed = device, False
        with driver.on_device(device):
            self._worker = Worker(runtime)

    def ask(self, request: dict[str, Any], seconds: float) -> Any:
        if self._is_killed:
            raise CandidateError("the worker was stopped")
        try:
            with driver.on_device(self._device):
                return self._worker.answer(request)
        except DeviceError as error:
            raise CandidateError(str(error)) from None

    def kill(self) -> None:
        self._is_killed = True

    def close(self) -> None:
        with contextlib.suppress(DeviceError), driver.on_device(self._device):
            self._worker.close()
