"""Grouped, block-scaled and 4-bit products on the inputs that have hurt others' users, on every kind of kernel."""

import numpy as np
import pytest

import cutlass_gen as cg
from cutlass_gen.runtime import driver
from tests.gpu.harness import Libraries, Library, assert_close, random_arguments
from tests.support import kernels_of, on_hopper_and_mma

SCALED = {"dtype": "float8_e4m3", "scaling": "block"}
GROUPS = {"groups": 256, "m": 600, "n": 200, "k": 144}
OPS = [
    cg.GemmGrouped(name="groups", **GROUPS, epilogue="acc + bias + residual"),
    cg.GemmGrouped(name="gathered", **GROUPS, dtype="bfloat16", gated=True, gather=True),
    cg.GemmGrouped(name="scaledgroups", **GROUPS, **SCALED, gather=True),
    cg.Gemm(name="blocks", m=130, n=576, k=7168 + 64, **SCALED),
    cg.Gemm(name="gatedblocks", m=50, n=200, k=400, gated=True, **SCALED),
    cg.Gemm(name="nibbles", m=256, n=200, k=256, b_dtype="int4", group_size=32, zero_points=True),
    cg.Gemm(name="widenibbles", m=256, n=200, k=256, b_dtype="int4", zero_points=True, dtype="bfloat16"),
]
CONFIGS = on_hopper_and_mma(OPS)
GROUPED = [op.name for op in CONFIGS if op.is_grouped]
COUNTS = {
    "all in the last": [0] * 255 + [600],
    "mostly empty": [0, 0, 299] + [0] * 200 + [1, 300] + [0] * 51,
    "one row each": [1] * 256,
    "no rows": [0] * 256,
    "ends inside tiles": [7, 129, 1, 65, 15, 17, 255, 33] + [0] * 248,
}


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return Libraries(CONFIGS, "quantised", tmp_path_factory.mktemp("quantised"))


def offsets_of(counts):
    return np.cumsum([0, *counts], dtype=np.int32)


@pytest.mark.parametrize("name", GROUPED)
def test_a_captured_graph_follows_the_groups_and_writes_no_other_row(library, name):
    call, stream = library.call(name), driver.new_stream()
    call.assert_right()
    graph = driver.CudaGraph(stream, lambda: call.launch(stream))
    for counts in COUNTS.values():
        call.set_arguments(call.arguments | {"offsets": offsets_of(counts)})
        call.out.poison()
        graph.replay()
        assert_close(call.op, call.outputs(stream), call.arguments)


@pytest.mark.parametrize("name", GROUPED)
def test_garbage_offsets_and_indices_stay_within_the_tensors(library, name):
    call, random = library.call(name), np.random.default_rng(0)
    for offsets in (np.resize([0, 600], 257), random.integers(-(2**31), 2**31, 257), random.integers(-50, 700, 257)):
        call.set_arguments(call.arguments | {"offsets": offsets, "a_index": random.integers(-(2**31), 2**31, 600)})
        call.out.write(0)
        # Everything around the inputs is NaN, so a stray read would show.
        assert np.isfinite(call.result().astype(np.float32)).all()


@pytest.mark.parametrize("name", [op.name for op in CONFIGS if op.gather])
def test_gathered_rows_may_repeat_or_lie_outside_a_short_input(library, name):
    arguments = random_arguments(library.module[name].op)
    arguments |= {own: arguments[own][:5] for own in arguments.keys() & {"a", "a_scale"}}
    library.call(name, arguments | {"a_index": np.resize(np.arange(-7, 8, dtype=np.int32), 600)}).assert_right()


@pytest.mark.parametrize("name", kernels_of("groups", CONFIGS))
def test_groups_may_update_their_residual_in_place(library, name):
    library.call(name).assert_right_in_place("residual")


@pytest.mark.parametrize("name", kernels_of("blocks", CONFIGS) + kernels_of("gatedblocks", CONFIGS))
def test_ragged_blocks_and_blocks_of_zeros(library, name):
    arguments = random_arguments(library.module[name].op)
    arguments["a"][5, 128:256] = arguments["b"][128:256, :128] = arguments["a_scale"][5, 1] = arguments["b_scale"][
        1, 0
    ] = 0
    library.call(name, arguments).assert_right()


@pytest.mark.parametrize("name", kernels_of("nibbles", CONFIGS) + kernels_of("widenibbles", CONFIGS))
def test_every_value_at_every_place_in_a_word_is_exact(library, name):
    op = library.module[name].op
    values, groups = (np.arange(op.n)[:, None] + np.arange(op.k) // 3) % 16, op.k // op.group_size
    zeros, scales = (np.resize(own, (groups, op.n)) for own in ([0, 15, 8, 0, 15, 3, 12], [1, 0.25, -3]))
    arguments = {"a": np.eye(op.k), "b": cg.pack_int4(values), "b_scale": scales, "b_zero": zeros}
    expected = (values.T - zeros.repeat(op.group_size, 0)) * scales.repeat(op.group_size, 0)
    np.testing.assert_array_equal(library.call(name, arguments).result().astype(float), expected)


RANGED = [
    cg.Gemm(name="nibbles", m="0..4096", n=200, k=512, b_dtype="int4", gated=True),
    cg.Gemm(name="scaled", m="0..4096", n=200, k=400, **SCALED),
    cg.GemmGrouped(name="grouped", groups=16, m="0..4096", n=200, k=136),
]


@pytest.mark.parametrize("op", RANGED, ids=lambda op: op.name)
def test_ranges_of_rows(op, tmp_path):
    library = Library(cg.build([op], tune=False, name="ranged"), tmp_path)
    for m in (0, 1, 2, 9, 17, 64, 65, 300, 1025, 4096):
        library.call(op.name, sizes=[m]).assert_right()
