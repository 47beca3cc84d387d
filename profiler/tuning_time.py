"""Times a new process from an empty cache to a callable: python -m profiler.tuning_time [CASE...]"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence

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


def seconds_to_build(what: str, cache: str) -> float:
    start = time.monotonic()
    program = f"import cutlass_gen as cg; from examples import bert; BERT_BASE = {BERT_BASE}; cg.build({what})"
    subprocess.run([sys.executable, "-c", program], env={**os.environ, "CUTLASS_GEN_CACHE": cache}, check=True)
    return time.monotonic() - start


def main(write: Callable[[str], None], cases: Sequence[str]) -> None:
    write(f"| On {len(os.sched_getaffinity(0))} cores | From an empty cache, s | Again, s |\n|---|--:|--:|")
    for case in cases or CASES:
        with tempfile.TemporaryDirectory() as cache:
            first, again = (seconds_to_build(CASES[case], cache) for _ in range(2))
        write(f"| `{CASES[case]}` | {first:.1f} | {again:.1f} |")


if __name__ == "__main__":
    with table("tuning_time") as write:
        main(write, sys.argv[1:])
