"""The process in which candidates run. It answers each line of JSON on its input with one on its output."""

import ctypes
import json
import os
import signal
import sys
from typing import Any

from cutlass_gen import ops
from cutlass_gen.core.errors import DeviceError
from cutlass_gen.profiler.bench import Bench, Binary, KernelLaunch
from cutlass_gen.profiler.timing import Round
from cutlass_gen.runtime import driver

_PR_SET_PDEATHSIG = 1


def _launch(fields: dict[str, Any]) -> KernelLaunch:
    return KernelLaunch(Binary(**fields["binary"]), tuple(fields["schedule"]), fields["workspace_size"])


class Worker:
    """Checks and times on the current device."""

    def __init__(self, runtime: str) -> None:
        ctypes.CDLL(runtime, ctypes.RTLD_GLOBAL)
        self._stream = driver.new_stream()
        self._bench: Bench | None = None

    def answer(self, request: dict[str, Any]) -> Any:
        match request:
            case {"describe": _}:
                return vars(driver.current_gpu())
            case {"prepare": fields, "checker": checker}:
                self._bench = None  # Frees the previous operation's memory first.
                self._bench = Bench(ops.from_dict(fields), Binary(**checker), self._stream, is_timed=True)
            case {"check": launch} if self._bench:
                return self._bench.check(_launch(launch))
            case {"time": launches, "expected": expected, "round": length, "apart": apart} if self._bench:
                return self._bench.time(list(map(_launch, launches)), expected, Round(**length), apart=apart)
        return None

    def close(self) -> None:
        self._bench = None
        driver.destroy_stream(self._stream)


def serve(device: int, runtime: str) -> None:
    # A hung kernel must not keep this process alive after its parent.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # Whatever a candidate prints must stay out of the replies.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    with driver.on_device(device):
        worker = Worker(runtime)
        for line in sys.stdin:
            try:
                reply = {"result": worker.answer(json.loads(line))}
            except DeviceError as error:
                reply = {"error": str(error)}
            print(json.dumps(reply), file=replies, flush=True)
