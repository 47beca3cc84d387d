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

from cutlass_gen import read_workload
from cutlass_gen.core.storage import cache_root
from cutlass_gen.toolchain.capacity import usable_cores

LONE_OPERATIONS = {
    "gemm": "Gemm(m=1820, n=768, k=768, epilogue='bias_gelu')",
    "attention": "Attention(batch=8, seq_q=2048, heads=16, head_dim=128, causal=True)",
}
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
    lone = LONE_OPERATIONS[read_workload(workload)[0].family]
    build_one = f"import cutlass_gen as cg; cg.build(cg.{lone})"
    print(f"| On {usable_cores()} cores | |\n|---|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        own_cache = {"CUTLASS_GEN_CACHE": scratch}
        seconds, _ = run("-c", build_one, env=own_cache)
        print(f"| `{lone}`, from an empty cache to a kernel | {seconds:.1f} s |", flush=True)
        seconds, call = run("-c", TIME_THE_CALL.format(build_one), env=own_cache)
        print(f"| The same in a new process: `cg.build`; the whole process | {float(call):.2f} s; {seconds:.2f} s |")
        seconds, _ = run("-m", "cutlass_gen", "build", workload, "-o", f"{scratch}/out")
        print(f"| `cutlass-gen build {Path(workload).name}` from an empty cache | {seconds:.0f} s |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
