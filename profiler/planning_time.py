"""Times a large graph from its first node to its source: python -m profiler.planning_time"""

import time
from collections.abc import Callable

import cutlass_gen as cg
from cutlass_gen import graph as G
from profiler.tables import table

NODES = 5000
# Each is repeated until there are enough nodes. The number is how many it adds.
BLOCKS: dict[str, tuple[int, Callable[[G.Value, G.Value], G.Value]]] = {
    "Elementwise chain": (2, lambda x, w: G.tanh(x) + w),
    "Transposes and reshapes": (5, lambda x, w: x.T.reshape(128, -1)[::-1].reshape(64, -1) + x),
    "Products and residuals": (4, lambda x, w: x + G.relu(x @ w) * w),
    "Softmaxes": (2, lambda x, w: G.softmax(x * w)),
}


def main(write: Callable[[str], None]) -> None:
    write(f"| {NODES} nodes | Building, s | Passes, plan and source, s |\n|---|--:|--:|")
    for name, (nodes, block) in BLOCKS.items():
        start, g = time.monotonic(), G.Graph()
        x, w = (g.input(own, (64, 64)) for own in "xw")
        for _ in range(NODES // nodes):
            x = block(x, w)
        g.output("y", x)
        built = time.monotonic()
        cg.emit(g, "sm_90a")
        write(f"| {name} | {built - start:.1f} | {time.monotonic() - built:.1f} |")


if __name__ == "__main__":
    with table("planning_time") as write:
        main(write)
