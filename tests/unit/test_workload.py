import pytest

import cutlass_gen as cg
from cutlass_gen.workload import parse_inline
from tests.support import FIXTURES, ROOT

EXPECTED = [
    cg.Gemm(name="ffn", m=1820, n=768, k=768, epilogue="clamp(acc * scale, 0, 6)", operands={"scale": "m:float32"}),
    cg.GemmBatched(batch=8, m=64, n=32, k=16, dtype="bfloat16", transpose_b=False, broadcast="b"),
    cg.Attention(batch="?", seq_q=cg.Dim("tokens", 1, 512), heads=4, head_dim=64, scale=0.5, causal="top_left"),
]


@pytest.mark.parametrize("suffix", ["csv", "toml", "json"])
def test_format_1(suffix):
    assert cg.read_workload(FIXTURES / f"workload_1.{suffix}") == EXPECTED


def test_inline():
    words = ["gemm", "name=ffn", "m=1820", "n=768", "k=768", "epilogue=clamp(acc * scale, 0, 6)"]
    assert parse_inline([*words, "operands=scale=m:float32"]) == EXPECTED[0]


@pytest.mark.parametrize("path", sorted((ROOT / "profiler/workloads").iterdir()), ids=lambda path: path.name)
def test_shipped_workloads_emit(path):
    ops = cg.read_workload(path)
    header = cg.emit(ops).header
    assert all(f"int {op.name}(" in header for op in ops)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("w.csv", "op,m,n,k\ngemm,1,x,1\ngemm,1,1,1\ngem,1,1,1", r"(?s)line 2: n: .*line 4: op: .*Did you mean 'gemm'"),
        ("w.csv", "op,m,n,k,epilogue\ngemm,1,1,1,max(acc, 0)", "line 2: .*quotes"),
        ("w.csv", "op,m,m\ngemm,1,1", "m: given twice"),
        ("w.csv", "m,n,k\n1,1,1", "op: required"),
        ("w.csv", "op,m,n,k\n", "no operations"),
        ("w.toml", "[[ops]]\nop = 'gemm'\nm = 1\nn = 1", "operation 1: k: required"),
        ("w.toml", "[[ops]\n", "line 1"),
        ("w.json", "[]", "ops: expected a list"),
        ("w.json", '{"ops": [3]}', "operation 1: expected an operation"),
        ("w.json", '{"format": 2, "ops": []}', "later version"),
        ("w.yaml", "", r"\.csv, \.toml, \.json"),
    ],
)
def test_errors_name_the_file_the_place_and_the_field(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=message) as raised:
        cg.read_workload(tmp_path / name)
    assert name in str(raised.value)
