"""Paged attention with a score expression and lse, as a PyTorch operator."""

from dataclasses import replace

import numpy as np
import pytest

import cutlass_gen as cg

torch = pytest.importorskip("torch")
PAGE, HEADS, KV_HEADS, WIDTH = 16, 4, 2, 64
DECODING = cg.Attention(
    name="decoding",
    batch="1..4",
    seq_q=2,
    seq_kv="1..256",
    heads=HEADS,
    kv_heads=KV_HEADS,
    head_dim=WIDTH,
    causal="bottom_right",
    page_size=PAGE,
    pages="?",
    page_stride=2 * PAGE * KV_HEADS * WIDTH,
    score="cap * tanh(score / cap) + slope * (k_index - q_index)",
    operands={"cap": "scalar", "slope": "h:float32"},
    lse=True,
)
MIXED = replace(DECODING, name="mixed", varlen=True, seq_q=64, seq_kv=256)
# The keys of each sequence, its queries with varlen, and the pages of the pool. A compiled function meets each change.
BATCHES = [([40, 17], [40, 1], 9), ([250, 2, 33], [1, 2, 20], 30), *[([100, 0, 64, 3], [64, 0, 1, 3], 14)] * 3]


@pytest.fixture(scope="module")
def module():
    return cg.build([DECODING, MIXED], tune=False, name="paged_within_torch")


def operands(op, keys, queries, pages):
    width = -(-(op.seq_kv if op.varlen else max(keys)) // PAGE)
    table, is_used = np.full((len(keys), width), -1), np.arange(width) * PAGE < np.array(keys)[:, None]
    table[is_used] = torch.randperm(pages)[: is_used.sum()]
    indices = {"lengths_kv": keys, "page_table": table} | ({"offsets_q": np.cumsum([0, *queries])} if op.varlen else {})
    tokens = (sum(queries),) if op.varlen else (len(keys), op.seq_q)
    return {
        "q": torch.randn(*tokens, HEADS, WIDTH, device="cuda").half(),
        "pool": torch.randn(pages, 2, PAGE, KV_HEADS, WIDTH, device="cuda").half(),
        "slope": torch.rand(HEADS, device="cuda") / 8,
        **{name: torch.tensor(values, dtype=torch.int32, device="cuda") for name, values in indices.items()},
    }


def call(function, q, pool, **others):
    return function(q, pool[:, 0], pool[:, 1], cap=4.0, **others)


def assert_right(op, found, arguments):
    on_host = {name: tensor.cpu().numpy() for name, tensor in arguments.items()}
    expected = call(lambda q, k, v, **others: op.reference(q=q, k=k, v=v, **others), **on_host)
    assert [own.dtype for own in found] == [torch.float16, torch.float32]
    for own, right in zip(found, expected, strict=True):
        np.testing.assert_allclose(own.double().cpu().numpy(), right, rtol=4e-3, atol=4e-3, strict=True)


@pytest.mark.parametrize("op", [DECODING, MIXED], ids=lambda op: op.name)
@pytest.mark.parametrize("mode", ["eager", "default", "reduce-overhead"])
def test_an_operator_follows_the_batch_the_table_and_the_pool(module, op, mode):
    operator = cg.torch.register(module[op.name])
    torch.compiler.reset()

    def model(q, **others):
        out, lse = call(operator, -q, **others)
        return out.clone(), lse + 0  # The compiler must know both shapes.

    run = model if mode == "eager" else torch.compile(model, fullgraph=True, mode=mode)
    for batch in BATCHES:
        arguments = operands(op, *batch)
        assert_right(op, run(**arguments), arguments | {"q": -arguments["q"]})


@pytest.mark.parametrize("op", [DECODING, MIXED], ids=lambda op: op.name)
def test_an_operator_passes_pytorchs_own_checks(op):
    operator = cg.torch.register(cg.build(replace(op, page_stride=None), tune=False))  # The checks clone their inputs.
    named = call(lambda q, k, v, **others: {"q": q, "k": k, "v": v, **others}, **operands(op, *BATCHES[1]))
    named |= {role: named[role].contiguous() for role in "kv"}
    names = [*(tensor.name for tensor in op.inputs), *op.scalars]
    assert set(torch.library.opcheck(operator, tuple(named[name] for name in names)).values()) == {"SUCCESS"}


@pytest.mark.parametrize("compiled", [False, True])
def test_a_pool_is_used_where_it_lies(module, compiled):
    operator, arguments = cg.torch.register(module["decoding"]), operands(DECODING, [40, 17], None, 4096)
    torch.compiler.reset()
    run = torch.compile(call, fullgraph=True) if compiled else call
    run(operator, **arguments)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert_right(DECODING, run(operator, **arguments), arguments)
    assert torch.cuda.max_memory_allocated() - before < module.workspace_size + arguments["pool"].nbytes // 4


def test_a_pool_in_another_layout_is_refused_and_not_copied(module):
    arguments = operands(DECODING, [40, 17], None, 64)
    arguments["pool"] = arguments["pool"].transpose(0, 1).contiguous().transpose(0, 1)
    with pytest.raises(ValueError, match=r"^k: expected strides"):
        call(cg.torch.register(module["decoding"]), **arguments)
