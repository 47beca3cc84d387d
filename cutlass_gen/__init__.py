"""Generates, tunes and packages CUTLASS kernels. Only the names in `__all__` are public."""

import importlib
from typing import Any

from cutlass_gen import graph
from cutlass_gen.api import build, candidates, emit, load, profile
from cutlass_gen.core.errors import Error, SkippedRowsWarning, SlowAttentionWarning, StaleWinnerWarning
from cutlass_gen.core.sizes import Dim
from cutlass_gen.ops.attention.description import Attention
from cutlass_gen.ops.conv.description import Conv2d
from cutlass_gen.ops.gemm.description import Gemm, GemmBatched
from cutlass_gen.ops.gemm.grouped_description import GemmGrouped
from cutlass_gen.ops.gemm.int4 import pack_int4
from cutlass_gen.ops.gemm.int4_formats import from_awq, from_compressed_tensors, from_gptq
from cutlass_gen.workload import read_workload

__version__ = "0.1.0"
__all__ = [
    "Attention",
    "Conv2d",
    "Dim",
    "Error",
    "Gemm",
    "GemmBatched",
    "GemmGrouped",
    "SkippedRowsWarning",
    "SlowAttentionWarning",
    "StaleWinnerWarning",
    "build",
    "candidates",
    "emit",
    "from_awq",
    "from_compressed_tensors",
    "from_gptq",
    "graph",
    "load",
    "pack_int4",
    "profile",
    "read_workload",
]


def __getattr__(name: str) -> Any:
    """`torch` is public too, and imports PyTorch only when it is used."""
    if name == "torch":
        return importlib.import_module(f"{__name__}.torch")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
