"""The process in which candidates run. It answers each line of JSON on its input with one on its output."""

import ctypes
import json
import os
import signal
import sys
from typing import Any

from cutlass_gen import ops
from cutlass_gen.errors import DeviceError
from cutlass_gen.profiler.bench import Bench, Binary, Launch
from cutlass_gen.runtime import driver

_PR_SET_PDEATHSIG = 1


def _launch(fields: dict[str, Any]) -> Launch:
    return Launch(Binary(**fields["binary"]), tuple(fields["schedule"]), fields["workspace_size"])


def serve(device: int, runtime: str) -> None:
    # A hung kernel must not keep this process alive after its parent.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # Whatever a candidate prints must stay out of the replies.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    ctypes.CDLL(runtime, ctypes.RTLD_GLOBAL)
    with driver.on_device(device):
        stream, l2_bytes = driver.new_stream(), driver.current_gpu().l2_bytes
        bench: Bench | None = None
        for line in sys.stdin:
            reply: dict[str, object] = {"result": None}
            try:
                match json.loads(line):
                    case {"describe": _}:
                        reply["result"] = vars(driver.current_gpu())
                    case {"prepare": fields, "checker": checker}:
                        bench = None  # Frees the previous operation's memory first.
                        bench = Bench(ops.from_dict(fields), Binary(**checker), stream, l2_bytes)
                    case {"check": launch} if bench:
                        reply["result"] = bench.check(_launch(launch))
                    case {"time": launches, "options": options} if bench:
                        reply["result"] = bench.time([_launch(launch) for launch in launches], **options)
            except DeviceError as error:
                reply = {"error": str(error)}
            print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    serve(int(sys.argv[1]), sys.argv[2])
