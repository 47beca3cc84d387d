"""Kernels in PyTorch, for inference under torch.compile and CUDA graphs."""

from cutlass_gen.core.errors import Error

try:
    import torch  # noqa: F401
except ImportError as missing:
    raise Error('cg.torch needs PyTorch: pip install ".[torch]"') from missing

from cutlass_gen.torch.linear import Linear
from cutlass_gen.torch.operators import register

__all__ = ["Linear", "register"]
