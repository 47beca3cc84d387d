"""Sizes given at each call."""

import dataclasses
import itertools
import random
import subprocess

import numpy as np
import pytest

import cutlass_gen as cg
from cutlass_gen.profiler import records
from tests.gpu.harness import Library, assert_close, random_arguments
from tests.support import build_deployment_example

SIZE_OUT_OF_RANGE = 7
SPLIT = cg.Gemm(m="tokens=1..300", n=64, k=2047, epilogue="bias", name="split")
OPS = [
    cg.Gemm(m="tokens=1..3000", n=520, k=264, epilogue="gelu(acc + bias) + residual", name="rows"),
    cg.Gemm(m="0..200", n="0..200", k="0..1500", transpose_a=True, epilogue="bias", name="everything"),
    cg.Gemm(m=9, n="?", k="?", name="any_size"),
    cg.GemmBatched(batch="0..40", m="size=1..150", n="size=1..150", k=64, broadcast="b", name="squares"),
    cg.Attention(
        batch="1..4",
        seq_q="1..70",
        seq_kv="0..900",
        heads=4,
        head_dim=64,
        bias="bqk",
        causal="bottom_right",
        name="biased",
    ),
    cg.Attention(batch="1..9", seq_q="1..200", heads=4, kv_heads=2, head_dim=32, varlen=True, name="packed"),
]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return Library(cg.build([SPLIT, *OPS], tune=False, name="ranges"), tmp_path_factory.mktemp("ranges"))


def test_the_stated_workspace_suffices_for_every_size_and_none_outside_is_taken(library):
    assert library.module["split"].workspace_size > 0
    for tokens in range(1, 301):
        call = library.call("split", sizes=[tokens])
        call.assert_right()
    assert {call.launch(tokens=tokens) for tokens in (-1, 0, 301, 2**32 + 8)} == {SIZE_OUT_OF_RANGE}


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
def test_random_sizes_and_the_edges_of_each_interval(library, op):
    chance, kernel = random.Random(op.name), library.module[op.name]
    limits = [(dim.low, dim.high or 1100) for dim in op.dims]
    edges = [[size + step for size in upper] for upper, _ in kernel.config for step in (0, 1)]
    drawn = [[chance.randint(*limit) // step * step for limit in limits] for step in (1, 2, 4, 8, 8, 8) * 6]
    for wanted in (*itertools.product(*limits), *edges, *drawn):
        sizes = [max(low, min(size, high)) for size, (low, high) in zip(wanted, limits, strict=True)]
        call = library.call(op.name, sizes=sizes)
        call.assert_right()
        assert_close(call.op, kernel(**call.arguments), call.arguments)


def test_python_refuses_sizes_that_disagree_or_are_out_of_range(library):
    arguments = random_arguments(OPS[0].at([5]))
    with pytest.raises(ValueError, match=r"^residual: expected shape \(5, 520\)"):
        library.module["rows"](**arguments | {"residual": arguments["residual"][:4]})
    with pytest.raises(ValueError, match=r"^tokens: must be from 1 to 3000"):
        library.module["rows"](**arguments | {"a": np.zeros((3001, 264), np.float16)})


def test_a_range_is_measured_throughout_and_its_winners_ship(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "folder", lambda: tmp_path / "winners")
    op = cg.Gemm(m="tokens=1..200", n=1024, k=1024)
    result = cg.profile(op)
    assert result.complete and not any(trial.error for trial in result.trials)
    assert {8, 64, 200} <= {trial.sizes[0] for trial in result.trials}
    kernel = cg.build(dataclasses.replace(op, m="rows=1..200"), require_tuned=True)
    assert kernel.config == result.config
    for rows in (1, 17, 99, 200):
        arguments = random_arguments(op.at([rows]))
        assert_close(op.at([rows]), kernel(**arguments), arguments)


@pytest.mark.parametrize("from_source", [False, True])
def test_the_deployment_example(tmp_path, from_source):
    done = subprocess.run([build_deployment_example(tmp_path, from_source)], capture_output=True, text=True)
    assert (done.returncode, done.stdout[:19]) == (0, "0 outputs are wrong"), done.stdout + done.stderr
    assert "of 0 bytes" not in done.stdout


def test_stream_k_stays_within_the_stated_workspace_over_a_range(tmp_path):
    op = cg.Gemm(m="rows=1..5000", n=1024, k=2048, dtype="int8", name="shared")
    shared = next(config for config in cg.candidates(op.typical, backend="collective") if config.stream_k)
    library = Library(cg.build([op], config=shared), tmp_path)
    for rows in (1, 129, 2113, 4223, 5000):
        library.call("shared", sizes=[rows]).assert_right()
