import dataclasses
import random

import numpy as np
import pytest

import cutlass_gen as cg
from cutlass_gen.core.sizes import round_up
from cutlass_gen.core.target import HOPPER, parse_arch
from tests.gpu.harness import Libraries
from tests.gpu.sweep import assert_chain_needs_no_waits, compiling_sweeps, distinct_binaries, reschedule_product
from tests.support import MMA_ARCH

SHAPES_PER_KIND = 60
GROUPED, GATED, GATHERED = {"groups": 6}, {"gated": True}, {"groups": 6, "gather": True}
SCALED = {"dtype": "float8_e4m3", "scaling": "block"}
INT4, ZEROS, BF16 = {"b_dtype": "int4"}, {"b_dtype": "int4", "zero_points": True}, {"dtype": "bfloat16"}
OPERANDS = {"epilogue": "acc * row + bias + residual", "operands": {"row": "m:float32"}}
TYPED_OPERANDS = OPERANDS | {"operands": {"row": "m:float32", "bias": "n:float32", "residual": "mn:bfloat16"}}
GATED_OPERANDS = GATED | {"epilogue": "gelu(gate + bias) * up * each", "operands": {"each": "g"}}
KINDS = {
    "grouped": (GROUPED | BF16, {"grouped": 16}),
    "grouped_operands": (GROUPED | OPERANDS | {"transpose_b": False}, {"grouped": 6}),
    "grouped_float32_out": (GROUPED | OPERANDS | {"out_dtype": "float32"}, {"grouped": 3}),
    "grouped_gated": (GROUPED | GATED_OPERANDS, {"grouped": 8}),
    "grouped_int8": (GROUPED | {"dtype": "int8", "out_dtype": "bfloat16"}, {"grouped": 2}),
    "grouped_scaled": (GROUPED | SCALED, {"grouped": 8}),
    "grouped_int4": (GROUPED | ZEROS, {"grouped": 3}),
    "gathered": (GATHERED | GATED | BF16, {"grouped": 8}),
    "gathered_scaled": (GATHERED | SCALED | GATED, {"grouped": 4}),
    "gathered_int4": (GATHERED | INT4 | GATED, {"grouped": 3}),
    "scaled": (SCALED | TYPED_OPERANDS, {"tiled": 10, "swapped": 3, "split": 2}),
    "scaled_gated": (SCALED | GATED, {"tiled": 6, "swapped": 2, "split": 1}),
    "int4": (INT4, {"tiled": 8, "swapped": 5}),
    "int4_small_groups": (ZEROS | BF16 | OPERANDS | {"group_size": 32}, {"tiled": 4, "swapped": 4}),
    "int4_gated": (ZEROS | GATED | {"group_size": 64}, {"tiled": 4, "swapped": 4}),
    "int4_whole_rows": (INT4 | BF16 | {"group_size": None}, {"tiled": 2, "swapped": 2}),
}
MMA_KINDS = {
    name: (KINDS[name][0], {"mma": 6 if name in ("grouped", "int4") else 3})
    for name in KINDS
    if "scaled" not in name and "float32" not in name
}


class AnyGroups(cg.GemmGrouped):
    """Its groups are of any kind: even, mostly empty, all in the last, and with rows before and after them."""

    def sample_indices(self, random):
        shares = random.dirichlet(np.full(self.groups + 2, random.choice([0.02, 0.5, 50])))
        counts = random.multinomial(self.m, shares)
        counts[-2] += counts[-1] * random.integers(2) if random.integers(8) else self.m
        drawn = {"offsets": counts.cumsum()[:-1].clip(0, self.m), "a_index": random.integers(self.m, size=self.m)}
        return {name: own.astype(np.int32) for name, own in drawn.items() if self.gather or name == "offsets"}


def describe(fields, **sizes):
    fields = fields | sizes | ({"group_size": sizes["k"]} if fields.get("group_size", 0) is None else {})
    return (AnyGroups if "groups" in fields else cg.GemmBatched)(**fields)


def ragged(fields, chance):
    def size(most, multiple):
        return multiple * chance.randint(1, max(1, min(most, chance.choice((40, 300, most, most))) // multiple))

    # Binaries for a gated product's block scales count on the alignment of n.
    n = size(2000, chance.choice((8, 128)) if "scaling" in fields else 8)
    group_size = fields.get("group_size", 128) if "b_dtype" in fields else 16
    k = size(3000, group_size) if group_size else 128 + size(3000, 8)
    if "groups" in fields:
        groups = chance.choice((1, 3, 8, 33, 256))
        op = describe(fields, groups=groups, m=size(3000, 1), n=n if groups < 50 else min(n, 256), k=k)
    else:
        op = describe(
            fields, batch=chance.choice((1, 1, 3)), m=size(1500, 1), n=n, k=k, broadcast=chance.choice((None, "a", "b"))
        )
    lda, ldb, ldd = (round_up(matrix.shape[-1], 16) + chance.choice((0, 0, 32)) for matrix in op.matrices)
    return dataclasses.replace(op, lda=lda, ldb=ldb, ldd=ldd)


def seeds(fields):
    batch = {} if "groups" in fields else {"batch": 2}
    return [describe(fields, m=m, n=2048, k=2048, **batch) for m in (16, 48, 416, 4096)]


def reschedule(op, config, chance):
    found = reschedule_product(op, config, chance)
    return dataclasses.replace(found, splits=1) if op.is_grouped and "splits" in found else found


@pytest.fixture(scope="module")
def sweep_of():
    with compiling_sweeps(KINDS, seeds) as sweeps:
        yield sweeps


@pytest.mark.parametrize("kind", KINDS)
def test_random_candidates_on_ragged_shapes(sweep_of, kind):
    sweep_of(kind).run(SHAPES_PER_KIND, ragged, reschedule)


@pytest.fixture(scope="module")
def mma_sweep_of():
    with compiling_sweeps(MMA_KINDS, seeds, parse_arch(MMA_ARCH)) as sweeps:
        yield sweeps


@pytest.mark.parametrize("kind", MMA_KINDS)
def test_random_mma_candidates_on_ragged_shapes(mma_sweep_of, kind):
    mma_sweep_of(kind).run(SHAPES_PER_KIND, ragged, reschedule)


def test_each_launch_of_a_chain_sees_the_previous_output(tmp_path):
    chance, configs = random.Random(0), {}
    fields = {"m": 200, "n": 1024, "k": 1024, "epilogue": "tanh(acc - residual)"}
    for op, counts in (
        (cg.GemmGrouped(**fields, **GROUPED), {"grouped": 2}),
        (cg.GemmGrouped(**fields, **GATHERED), {"grouped": 2}),
        (cg.Gemm(**fields, **ZEROS), {"tiled": 1, "swapped": 1}),
    ):
        for arch, own in ((HOPPER, counts), (parse_arch(MMA_ARCH), {"mma": 1})):
            for config in distinct_binaries([op], own, chance, arch):
                configs[dataclasses.replace(op, name=f"chain{len(configs)}")] = next(config.variants(op, arch))
    library = Libraries(configs, "chains", tmp_path)
    for name in library.module:
        assert_chain_needs_no_waits(
            library.call(name),
            ("a", "out", "residual"),
            lambda previous, out, older: {"a": previous, "residual": older, "out": out},
        )
