"""PyTorch's models as graphs, and kernels in PyTorch, for inference under torch.compile and CUDA graphs."""

import importlib.metadata

from cutlass_gen.core.errors import Error

try:
    import torch  # noqa: F401
except ImportError as missing:
    raise Error('cg.torch needs PyTorch: pip install ".[torch]"') from missing

from cutlass_gen.torch.exported import to_graph
from cutlass_gen.torch.linear import Linear
from cutlass_gen.torch.operators import register

__all__ = ["Linear", "register", "to_graph"]

# A checkout that is not installed has no entry point.
if not importlib.metadata.entry_points(group="torch_dynamo_backends", name="cutlass_gen"):
    from torch._dynamo import register_backend

    from cutlass_gen.torch.backend import compile_graph

    register_backend(compile_graph, name="cutlass_gen")
