"""Answers as a worker does, from a hash of each candidate. It notes each request in the folder PRETEND_LOGS.

An operation's name says how it behaves: every candidate of `broken` is wrong, and `stuck` hangs at its fourth
candidate for as long as that folder has a file named `hold`. A file named `full1` makes GPU 1 useless.
"""

import json
import os
import sys
import time
import zlib
from pathlib import Path

MODEL = "Pretended <b>card</b>"


def described(device):
    return {
        "ordinal": device,
        "model": os.environ.get("PRETEND_MODEL", MODEL),
        "capability": 90,
        "l2_bytes": 0,
        "multiprocessors": 132,
        "driver_version": [int(os.environ.get("PRETEND_DRIVER", "13")), 0],
    }


def serve(device):
    folder, name, checked = Path(os.environ["PRETEND_LOGS"]), None, 0
    for line in sys.stdin:
        request, result = json.loads(line), None
        (kind,) = request.keys() & {"describe", "prepare", "check", "time"}
        if kind == "describe":
            result = described(device)
        if kind == "prepare":
            name, checked = request["prepare"]["name"], 0
        launches = [request["check"]] if kind == "check" else request.get("time", [])
        for launch in launches:
            assert f"run_{launch['binary']['scope']}".encode() in Path(launch["binary"]["path"]).read_bytes()
        checked += kind == "check"
        is_stuck = name == "stuck" and checked == 4
        with (folder / "requests").open("a") as log:
            event = {"kind": "stuck" if is_stuck and kind == "check" else kind, "name": name, "device": device}
            event |= {
                "launches": [f"{own['binary']['scope']} {own['schedule']}" for own in launches],
                "pid": os.getpid(),
                "apart": request.get("apart"),
            }
            log.write(json.dumps(event | request.get("round", {}) | {"model": os.environ.get("PRETEND_MODEL")}) + "\n")
        while is_stuck and (folder / "hold").exists():
            time.sleep(0.05)
        if kind == "check" and name == "broken":
            result = "<script>outputs</script> are wrong"
        if kind == "time":
            time.sleep(0.02)
            result = [
                [10 + zlib.crc32(own.encode()) % 100 / 10] * request["round"]["samples"] for own in event["launches"]
            ]
        is_full = (folder / f"full{device}").exists()
        print(json.dumps({"error": "OUT_OF_MEMORY"} if is_full else {"result": result}), flush=True)


if __name__ == "__main__":
    serve(int(sys.argv[1]))
