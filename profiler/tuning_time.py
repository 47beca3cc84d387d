"""Times a new process from an empty cache to a callable: python -m profiler.tuning_time"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from cutlass_gen.runtime import driver
from cutlass_gen.toolchain.capacity import usable_cores
from cutlass_gen.toolchain.discovery import find_nvcc
from profiler.tables import table

BERT_BASE = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_attention_heads": 12,
    "num_hidden_layers": 12,
    "max_position_embeddings": 512,
    "vocab_size": 30522,
    "type_vocab_size": 2,
    "layer_norm_eps": 1e-12,
}
CASES = {
    "gemm": "cg.Gemm(m=1820, n=768, k=768, epilogue='bias_gelu')",
    "attention": "cg.Attention(batch=8, seq_q=2048, heads=16, head_dim=128, causal=True)",
    "range": "cg.Gemm(m='1..6000', n=4096, k=4096)",
    "bert": "bert.encoder(BERT_BASE)",
}


def seconds_to_build(case: str, cache: str, checkout: Path) -> float:
    start = time.monotonic()
    program = f"import cutlass_gen as cg; from examples import bert; BERT_BASE = {BERT_BASE}; cg.build({CASES[case]})"
    environment = {**os.environ, "CUTLASS_GEN_CACHE": cache}
    subprocess.run([sys.executable, "-c", program], env=environment, cwd=checkout, check=True)
    return time.monotonic() - start


def main(write: Callable[[str], None], other: Path | None, other_cases: Sequence[str]) -> None:
    write(f"{driver.current_gpu().model}, {usable_cores()} cores, nvcc {find_nvcc().version}.\n")
    write(f"| Work | From an empty cache, s | Again, s |{f' {other.name}, s | Ratio |' if other else ''}")
    write("|---" + "|--:" * (4 if other else 2) + "|")
    for case, what in CASES.items():
        with tempfile.TemporaryDirectory() as cache:
            first, again = (seconds_to_build(case, cache, Path(__file__).parents[1]) for _ in range(2))
        cells = [f"`{what}`", f"{first:.1f}", f"{again:.1f}"]
        if other and case in other_cases:
            with tempfile.TemporaryDirectory() as cache:
                before = seconds_to_build(case, cache, other)
            cells += [f"{before:.1f}", f"{first / before:.2f}"]
        elif other:
            cells += ["", ""]
        write(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", nargs="?", type=Path, help="another revision, to time on the same host")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), help="those that it is timed on")
    arguments = parser.parse_args()
    with table("tuning_time") as write:
        main(write, arguments.checkout, arguments.cases)
