"""GEMM shapes drawn from a seed, to which nothing can have been fitted."""

import random

import cutlass_gen as cg
from cutlass_gen.ops.operation import Operation

COUNT = 60
LARGEST, NARROWEST = 16384, 256
MOST_FLOPS = 1e12  # About 1.5 ms on Hopper.
# By what each adds to a name: transpose_a, transpose_b, and its weight in the draw.
LAYOUTS = {"": (False, True, 16), "_b_kn": (False, False, 3), "_a_km_b_kn": (True, False, 1)}


def _size(low: int, share: float, unit: int) -> int:
    return max(1, round(float(low * (LARGEST / low) ** share) / unit)) * unit


def drawn_shapes(seed: int) -> list[Operation]:
    """Spread over the logarithms of their sizes, in order of m. In every third, n and k are any multiples of 8."""
    chance = random.Random(seed)
    shapes: list[Operation] = []
    while (index := len(shapes)) < COUNT:
        (layout,) = chance.choices(list(LAYOUTS), [weight for *_, weight in LAYOUTS.values()])
        transpose_a, transpose_b, _ = LAYOUTS[layout]
        m = _size(1, (index + chance.random()) / COUNT, 8 if transpose_a else 1)
        n, k = (_size(NARROWEST, chance.random(), chance.choice((64, 256)) if index % 3 else 8) for _ in "nk")
        dtype = chance.choice(("float16", "bfloat16"))
        if 2 * m * n * k <= MOST_FLOPS:
            name = f"s{index + 1}_{dtype}{layout}"
            shapes.append(
                cg.Gemm(name=name, m=m, n=n, k=k, dtype=dtype, transpose_a=transpose_a, transpose_b=transpose_b)
            )
    return shapes
