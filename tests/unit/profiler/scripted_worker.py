"""A worker without a GPU. A binary's path says how it behaves: a time in microseconds, or a way to fail.

Two with a slash between them are for launches apart, and chained. What follows "or" is for a launch without PDL.
"""

import json
import os
import sys
import time

FAILURES = {"crash": os.abort, "hang": lambda: time.sleep(60)}


def script_of(launch):
    _, overlap, *_ = launch["schedule"]
    return launch["binary"]["path"].split(" or ")[0 if overlap else -1]


for line in sys.stdin:
    request, result = json.loads(line), None
    if "check" in request:
        script = request["check"]["binary"]["path"]
        result = "outputs are wrong" if script == "wrong" else FAILURES.get(script, lambda: None)()
    if "time" in request:
        scripts = [script_of(launch).split("/")[0 if request["apart"] else -1] for launch in request["time"]]
        if "late crash" in scripts and len(scripts) > 1:
            os.abort()
        times = [{"wrong": 0.1, "late crash": 50.0}.get(script) or float(script) for script in scripts]
        result = [[microseconds] * request["round"]["samples"] for microseconds in times]
    print(json.dumps({"result": result}), flush=True)
