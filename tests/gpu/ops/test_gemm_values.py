"""Every kernel form that takes a case must get it right."""

import dataclasses
import itertools

import numpy as np
import pytest

import cutlass_gen as cg
from tests.gpu.harness import GUARD, Guarded, Libraries, assert_close, random_arguments
from tests.support import kernels_of, on_collective, on_hopper_and_mma


def common_layers():
    sizes, outputs = ((1820, 768, 768), (96, 64, 64)), ("float16", "float32")
    for (m, n, k), out_dtype, epilogue in itertools.product(sizes, outputs, ("acc", "bias", "bias_relu", "bias_gelu")):
        fields = {"m": m, "n": n, "k": k, "out_dtype": out_dtype, "epilogue": epilogue}
        yield cg.Gemm(**fields, name=f"layer{m}_{out_dtype}_{epilogue}")
        yield cg.GemmBatched(batch=8, **fields, name=f"batched{m}_{out_dtype}_{epilogue}")


def awkward_cases():
    for m, n, k in ((32, 16, 6), (16, 2, 15), (1, 105, 107), (96, 65, 64)):
        yield cg.Gemm(m=m, n=n, k=k, epilogue="bias_relu", name=f"unaligned{n}")
    yield cg.Gemm(m=1471, n=256, k=512, name="odd_rows")
    for axes in ("n", "m", "mn", "bn", "bmn"):
        yield cg.GemmBatched(batch=2, m=64, n=64, k=32, epilogue="acc + x", operands={"x": axes}, name=f"along_{axes}")
    for a, b, shared in itertools.product((False, True), (False, True), "ab"):
        layout = {"transpose_a": a, "transpose_b": b, "broadcast": shared}
        yield cg.GemmBatched(batch=3, m=136, n=72, k=200, **layout, name=f"layout{a:d}{b:d}_sharing_{shared}")
    for stride in ("lda", "ldb", "ldd"):
        yield cg.Gemm(m=512, n=512, k=512, **{stride: 1024}, name=f"view_{stride}")
    yield cg.Gemm(m=5, n=8, k=0, epilogue="gelu(acc + bias)", name="no_k")
    yield cg.Gemm(m=0, n=8, k=8, name="no_m")
    yield cg.Gemm(m=8, n=0, k=8, name="no_n")
    yield cg.GemmBatched(batch=0, m=8, n=8, k=8, name="no_batch")
    for batch in (65535, 65536, 65537):
        yield cg.GemmBatched(batch=batch, m=16, n=16, k=8, name=f"batch{batch}")


EVERY_FUNCTION = "sqrt(abs(acc) + 1) + log(2 + erf(acc)) * sigmoid(-acc) + exp(-relu(acc)) + gelu_tanh(tanh(acc))"
GELU = cg.Gemm(m=2048, n=64, k=8, out_dtype="float32", epilogue="gelu(residual)", name="gelu_alone")
RANDOM = on_hopper_and_mma(
    [
        *common_layers(),
        *awkward_cases(),
        cg.Gemm(m=64, n=64, k=64, out_dtype="float32", epilogue=EVERY_FUNCTION, name="every_function"),
    ]
)
# The examples and the sweep give it the other layouts and epilogues.
RANDOM |= on_collective(op for op in awkward_cases() if op.epilogue == "acc" and op.transpose_b and not op.transpose_a)
SPECIAL_CASES = [
    cg.Gemm(m=200, n=136, k=1024, epilogue="relu(acc) + residual", name="in_place"),
    cg.Gemm(m=65600, n=32768, k=16, name="huge"),
    cg.Gemm(m=16, n=16, k=16384, name="tenths"),
    cg.Gemm(m=16, n=16, k=1056, dtype="int8", name="integers"),
    cg.Gemm(m=128, n=128, k=16384, epilogue="bias_gelu", name="deep"),
    cg.Gemm(m=64, n=64, k=65536, dtype="float8_e4m3", out_dtype="float32", name="narrow"),
]
SPECIAL = on_hopper_and_mma([*SPECIAL_CASES, GELU]) | on_collective(SPECIAL_CASES)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return Libraries(RANDOM | SPECIAL, "values", tmp_path_factory.mktemp("values"))


@pytest.mark.parametrize("op", RANDOM, ids=lambda op: op.name)
def test_matches_float64(library, op):
    call = library.call(op.name)
    found = call.result()
    if op.out.size > 10**7 and op.epilogue == "bias_gelu":  # NumPy has no erf, so only the last matrix is compared.
        last = {name: array[-1:] if array.ndim == 3 else array for name, array in call.arguments.items()}
        assert not np.isnan(found).any()
        assert_close(dataclasses.replace(op, batch=1), found[-1:], last)
    else:
        assert_close(op, found, call.arguments)


@pytest.mark.parametrize("name", kernels_of("in_place", SPECIAL))
def test_residual_may_be_the_output(library, name):
    library.call(name).assert_right_in_place("residual")


@pytest.mark.parametrize("name", kernels_of("huge", SPECIAL))
def test_last_rows_of_over_two_billion_outputs(library, name):
    op = library.module[name].op
    arguments = random_arguments(op)
    a, b, out = (Guarded(tensor.span_bytes, tensor) for tensor in op.tensors)
    a.write(arguments["a"])
    b.write(arguments["b"])
    workspace = Guarded(library.module[name].workspace_size)
    assert library.function(name)(a.pointer, b.pointer, out.pointer, workspace.pointer, workspace.size, 0) == 0
    rows = 128  # They span element 2^31.
    tail = out.buffer.download(0, GUARD + (op.m - rows) * op.n * 2, rows * op.n * 2).view(np.float16)
    assert_close(dataclasses.replace(op, m=rows), tail.reshape(rows, op.n), arguments | {"a": arguments["a"][-rows:]})
    out.assert_guards_intact()


@pytest.mark.parametrize("name", kernels_of("tenths", SPECIAL))
def test_long_sums_are_kept_in_float32(library, name):
    tenths = np.full((16, 16384), 0.1, np.float16)
    assert (library.call(name, {"a": tenths, "b": tenths}).result() == 163.75).all()


@pytest.mark.parametrize("name", kernels_of("narrow", SPECIAL))
def test_long_float8_sums_keep_their_small_terms(library, name):
    """In 14 bits the sum would stall long before its end."""
    op = library.module[name].op
    values = np.abs(random_arguments(op)["a"])
    found = library.call(name, {"a": values, "b": values[::-1]}).result()
    np.testing.assert_allclose(found, op.reference(a=values, b=values[::-1]), rtol=2**-10)


@pytest.mark.parametrize("name", kernels_of("integers", SPECIAL))
def test_int32_results_are_exact_beyond_float32(library, name):
    values = np.zeros((16, 1056), np.int8)
    values[:, :1041] = 127
    assert (library.call(name, {"a": values, "b": values}).result() == 16790289).all()


@pytest.mark.parametrize("name", kernels_of("deep", SPECIAL))
def test_splits_apply_the_epilogue_once_and_repeat_their_bits(library, name):
    config = library.module[name].config
    assert config.form == "tiled" or config.splits > 1
    call = library.call(name)
    call.assert_right()
    assert len({call.result().tobytes() for _ in range(20)}) == 1


@pytest.mark.parametrize("name", kernels_of("gelu_alone", SPECIAL))
def test_gelu_is_as_exact_as_float32_allows(library, name):
    x = np.linspace(-20, 20, GELU.out.size, dtype=np.float32)
    x[:4] = np.nan, np.inf, 3e38, -3e38
    arguments = random_arguments(GELU) | {"residual": x.reshape(GELU.out.shape)}
    found = library.call(name, arguments).result()
    np.testing.assert_allclose(found, GELU.reference(**arguments), rtol=2**-23, atol=4e-7, equal_nan=True)
