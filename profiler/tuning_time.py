"""Measures what tuning costs, each figure in a new process: python -m profiler.tuning_time WORKLOAD

The workload is tuned into the cache in use, which must be empty, so that a benchmark can follow without tuning again.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

from cutlass_gen.storage import cache_root
from cutlass_gen.toolchain.capacity import usable_cores

BUILD_ONE = "import cutlass_gen as cg; cg.build(cg.Gemm(m=1820, n=768, k=768, epilogue='bias_gelu'))"
TIME_THE_CALL = "import time, cutlass_gen; start = time.monotonic(); {}; print(time.monotonic() - start)"


def run(*arguments: str, env: Mapping[str, str] | None = None) -> tuple[float, str]:
    """Wall seconds, and the output."""
    start = time.monotonic()
    command = [sys.executable, *arguments]
    done = subprocess.run(command, env={**os.environ, **(env or {})}, stdout=subprocess.PIPE, text=True, check=True)
    return time.monotonic() - start, done.stdout


def main(workload: str) -> None:
    if any(cache_root().glob("*/*")):
        sys.exit(f"{cache_root()} is not empty: set CUTLASS_GEN_CACHE to a new folder")
    print(f"| On {usable_cores()} cores | |\n|---|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        own_cache = {"CUTLASS_GEN_CACHE": scratch}
        seconds, _ = run("-c", BUILD_ONE, env=own_cache)
        print(f"| One GEMM, from an empty cache to a kernel | {seconds:.1f} s |", flush=True)
        seconds, call = run("-c", TIME_THE_CALL.format(BUILD_ONE), env=own_cache)
        print(
            f"| The same again in a new process: `cg.build`; the whole process | {float(call):.2f} s; {seconds:.2f} s |"
        )
        seconds, _ = run("-m", "cutlass_gen", "build", workload, "-o", f"{scratch}/out")
        print(f"| `cutlass-gen build {Path(workload).name}` from an empty cache | {seconds:.0f} s |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
