"""Compares fused kernels with a device copy: python -m profiler.bandwidth"""

import statistics
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch.nn import functional

import cutlass_gen as cg
from cutlass_gen import graph as G
from cutlass_gen.profiler.peers.comparison import OURS, Stopwatch
from cutlass_gen.runtime.module import Model
from profiler.benchmark import describe_machine
from profiler.race import PUBLISHED
from profiler.tables import table

ELEMENTS = 2**26
# Each takes the graph's functions or PyTorch's, then the inputs that it names.
CASES: dict[str, tuple[tuple[str, ...], Callable[..., Any]]] = {
    "chain": (("x", "y", "bias"), lambda f, x, y, bias: f.relu(f.silu(x + bias) * y - 0.5) * 2 + x),
    "layer norm": (("x", "weight", "bias"), lambda f, x, weight, bias: f.layer_norm(x, weight.shape, weight, bias)),
    "RMS norm": (("x", "weight"), lambda f, x, weight: f.rms_norm(x, weight.shape, weight, 1e-6)),
    "add, layer norm": (("x", "y", "weight", "bias"), lambda f, x, y, w, bias: f.layer_norm(x + y, w.shape, w, bias)),
    "softmax": (("x",), lambda f, x: f.softmax(x, -1)),
}
SHAPES = (("float16", 768), ("bfloat16", 4096), ("float32", 1024), ("bfloat16", 16384))


def shapes_of(case: str, width: int) -> dict[str, tuple[int, ...]]:
    return {name: (ELEMENTS // width, width) if name in ("x", "y") else (width,) for name in CASES[case][0]}


def build(case: str, dtype: str, width: int) -> Model:
    g = G.Graph()
    g.output("result", CASES[case][1](G, *(g.input(name, own, dtype) for name, own in shapes_of(case, width).items())))
    return cg.build(g)


def compare(model: Model, case: str, dtype: str, width: int) -> str:
    function, shapes, rows = CASES[case][1], shapes_of(case, width), ELEMENTS // width
    inputs = [torch.randn(shape, device="cuda", dtype=getattr(torch, dtype)) for shape in shapes.values()]
    result = torch.full_like(inputs[0], torch.nan)
    moved = sum(tensor.nbytes for tensor in (*inputs, result))
    source = torch.randn(ELEMENTS, device="cuda")  # Copies of odd sizes are slower, which would flatter.
    copy = torch.empty_like(source)

    def ours(_: Mapping[str, Any]) -> Any:
        return model(*inputs, out={"result": result})["result"]

    expected = function(functional, *(tensor.float() for tensor in inputs))
    torch.testing.assert_close(ours({}), expected.to(result.dtype))
    samples = Stopwatch([{}]).measure({OURS: ours, "copy": lambda _: copy.copy_(source)}, PUBLISHED)
    own, peer = (statistics.median(samples[name]) for name in (OURS, "copy"))
    cells = (
        case,
        f"{dtype}, {rows} x {width}",
        f"{own:.1f}",
        f"{moved / own / 1e6:.2f}",
        f"**{moved / own / (2 * source.nbytes / peer):.0%}**",
    )
    return f"| {' | '.join(cells)} |"


def main(write: Callable[[str], None]) -> None:
    torch.manual_seed(0)
    write(f"{describe_machine()}\n\n| Work | Tensors | Time, µs | TB/s | Of a copy |\n|---|---|--:|--:|--:|")
    rows = [(case, *shape) for case in CASES for shape in SHAPES]
    with ThreadPoolExecutor() as pool:
        models = list(pool.map(lambda row: build(*row), rows))
    for model, row in zip(models, rows, strict=True):
        write(compare(model, *row))


if __name__ == "__main__":
    with table("bandwidth") as write:
        main(write)
