"""Attention's peers, their operands and the benchmark's check, on PyTorch's CPU."""

import contextlib
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import cutlass_gen as cg

torch = pytest.importorskip("torch")
ALIBI = {"score": "score + slope * (k_index - q_index)", "operands": {"slope": "h:float32"}}
CAPPED = {"score": "2 * tanh(score / 2)"}
PAGED = {"page_size": 4, "causal": "bottom_right"}
SDPA = {"cuDNN", "flash", "efficient"}
MASKED = SDPA | {"cuDNN, folded", "efficient, folded"}
FLEX, BOTH_FLEX = {"FlexAttention"}, {"FlexAttention", "FlexAttention, approximate tanh"}
CASES = [
    ({"seq_q": 1, "page_size": 1}, MASKED | {"flash, folded"}),
    ({"seq_q": 1, **PAGED, "window": 9, "kv_dtype": "float8_e4m3"}, MASKED | {"flash, folded"}),
    ({"seq_q": 1, "causal": "top_left", "kv_lengths": True}, MASKED | {"flash, folded"}),
    ({**PAGED, "layout": "bhsd", "lse": True}, MASKED | FLEX),
    ({**PAGED, "pages": 9, "page_stride": 600, "bias": "hk", "window": 7}, SDPA | FLEX),
    ({"causal": "top_left", "kv_dtype": "float8_e4m3", "layout": "bhsd"}, MASKED),
    ({"seq_q": 22, "layout": "stacked", "causal": True, "kv_heads": 4}, SDPA),
    ({"seq_q": 30, **PAGED, "lse": True}, FLEX),
    ({**PAGED, **ALIBI, "window": 11}, FLEX),
    ({**PAGED, **CAPPED, "sinks": True, "lse": True, "bias": "bq"}, BOTH_FLEX),
    (
        {
            "score": "where(k_index < q_index + 9, clamp(score, -top, 1) * gain, -2) + shift * k_index / 32",
            "operands": {"top": "b:int32", "gain": "scalar", "shift": ":float32"},
        },
        FLEX,
    ),
]


def small(**fields):
    return cg.Attention(**{"batch": 3, "seq_q": 5, "seq_kv": 22, "heads": 4, "kv_heads": 2, "head_dim": 16} | fields)


def operands_and_reference(op, lengths=None):
    from cutlass_gen.profiler.peers.attention_operands import realistic

    def drawn(tensor):
        values = torch.randn(tensor.span, generator=chance).to(getattr(torch, tensor.dtype.array_name))
        return values.as_strided(tensor.shape, tensor.strides)

    def on_host(value):
        return (value.double() if value.is_floating_point() else value).numpy() if torch.is_tensor(value) else value

    chance = torch.Generator().manual_seed(0)
    arguments = realistic(op, {t.name: drawn(t) for t in op.tensors} | dict.fromkeys(op.scalars, 0.75), lengths)
    expected = op.reference(**{name: on_host(value) for name, value in arguments.items()})
    return arguments, expected if op.lse else (expected,)


@pytest.mark.parametrize(("fields", "names"), CASES, ids=[str(fields) for fields, _ in CASES])
def test_every_peer_gives_the_reference(fields, names, monkeypatch):
    from cutlass_gen.profiler.peers import attention
    from cutlass_gen.profiler.peers.attention_operands import with_unpaged
    from profiler.checks import CHECKS

    monkeypatch.setattr(attention, "sdpa_kernel", lambda _: contextlib.nullcontext())  # The CPU has its own.
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    op = small(**fields)
    arguments, expected = operands_and_reference(op)
    peers, check = attention.peers(op) | attention.to_compile(op), CHECKS["attention"](op, arguments)
    assert set(peers) == names
    for name, peer in peers.items():
        found = peer(with_unpaged(op, arguments))
        np.testing.assert_allclose(found.double(), expected[0], atol=4e-3, err_msg=name)
        check(found, True)
        with torch.compiler.set_stance("fail_on_recompile"):  # Further sets are first met within a capture.
            peer(with_unpaged(op, operands_and_reference(op)[0]))


@pytest.mark.parametrize(
    ("fields", "lengths"),
    [
        *((fields, None) for fields, _ in CASES),
        ({**PAGED, "lse": True}, [3, 22, 0]),
        ({**PAGED, **ALIBI, "varlen": True, "lse": True}, [9, 22, 7]),
        ({"varlen": True, "kv_lengths": True}, None),
    ],
    ids=str,
)
def test_the_check_passes_the_reference_and_fails_a_wrong_head(fields, lengths):
    from profiler.checks import CHECKS

    op = small(**fields)
    arguments, expected = operands_and_reference(op, lengths)
    check = CHECKS["attention"](op, arguments)
    right = [
        torch.tensor(own).to(arguments[tensor.name].dtype) for own, tensor in zip(expected, op.outputs, strict=True)
    ]
    check(tuple(right) if op.lse else right[0], False)
    for index, head_axis in enumerate([1 if op.layout == "bhsd" else -2, -2][: len(right)]):
        wrong = [own.clone() for own in right]
        wrong[index].select(head_axis, -1).add_(0.03)
        with pytest.raises(AssertionError):
            check(tuple(wrong) if op.lse else wrong[0], False)


def test_sequences_are_full_and_their_pages_shuffled():
    arguments, _ = operands_and_reference(small(**PAGED, **ALIBI, kv_dtype="float8_e4m3"))
    pages = arguments["page_table"].flatten().tolist()
    assert arguments["lengths_kv"].tolist() == [22] * 3 and pages != sorted(pages) == list(range(18))
    assert arguments["slope"].tolist() == [2**-2, 2**-4, 2**-6, 2**-8]
    assert min(arguments["k_scale"], arguments["v_scale"]) > 0
    arguments, _ = operands_and_reference(small(**PAGED, pages=7))
    assert arguments["lengths_kv"].tolist() == [8] * 3


def test_companions_differ_in_one_feature_and_share_the_searches_of_other_rows():
    from profiler.companions import LARGER_PAGES, UNPAGED, WIDE, companions

    ops = {op.name: op for op in cg.read_workload(Path(__file__).parents[3] / "profiler/workloads/attention_paged.csv")}
    assert companions(ops["decode_token_pages"])[LARGER_PAGES].key == ops["decode_many"].key
    assert companions(ops["prefill_float8"])[WIDE].key == ops["prefill_small_pages"].key
    assert replace(companions(ops["alibi"])[UNPAGED], page_size=64).key == ops["alibi"].key
    assert not companions(small())


def test_uneven_batches_are_compared_with_the_same_work():
    from profiler.batches import cases

    for case in cases():
        assert case.launch.bytes_moved == sum(other.bytes_moved for other in case.others)
        for launch in (case.launch, *case.others):
            assert len(launch.keys) == launch.op.batch and max(launch.keys) <= launch.op.seq_kv
