"""A peer's PyTorch calls, through torch.compile."""

from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from cutlass_gen.profiler.peers.epilogue import Arguments, Peer


def compiled(peer: Peer) -> Peer:
    """It is traced first, so that the compiler sees only tensor operations, as it would in a model."""
    functions: dict[object, Any] = {}

    def run(arguments: Arguments) -> Any:
        tensors = {name: value for name, value in arguments.items() if torch.is_tensor(value)}
        scalars = tuple(value for name, value in arguments.items() if name not in tensors)
        if scalars not in functions:
            traced = make_fx(lambda *own: peer({**arguments, **dict(zip(tensors, own, strict=True))}))
            functions[scalars] = torch.compile(traced(*tensors.values()).forward, dynamic=False, fullgraph=True)
        return functions[scalars](*tensors.values())

    return run
