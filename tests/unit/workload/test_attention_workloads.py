"""Attention's fields for servers, in every kind of workload file."""

import json

import pytest

import cutlass_gen as cg

LAYER = cg.Attention(
    name="layer",
    batch=8,
    seq_q=1,
    seq_kv="1..4096",
    heads=8,
    head_dim=64,
    page_size=16,
    pages="1..2000",
    page_stride=16384,
    kv_dtype="float8_e4m3",
    score="min(score, Cap) + slope * (k_index - q_index)",
    operands={"Cap": "scalar", "slope": "h:float32"},
    sinks=True,
    lse=True,
)
HEADER = "name,op,batch,seq_q,seq_kv,heads,head_dim,page_size,pages,page_stride,kv_dtype,score,operands,sinks,lse\n"
ROW = (
    "layer,attention,8,1,1..4096,8,64,16,1..2000,16384,float8_e4m3,"
    '"min(score, Cap) + slope * (k_index - q_index)",Cap=scalar slope=h:float32,true,true\n'
)
FROM_A_SPREADSHEET = (
    "\ufeffName;Op;Batch;Seq Q;Seq KV;Heads;Head Dim;Page Size;Pages;Page-Stride;KV dtype;Score;Operands;Sinks;LSE\r\n"
    "layer;Attention;8;1;1..4096;8;64;16,0;1..2000;16 384;FP8;"
    "MIN(Score, Cap) + slope * (K_Index - Q_INDEX);Cap = Scalar, slope = H:FP32;TRUE;Yes\r\n"
)
TOML = """[[ops]]
name = "layer"
op = "attention"
batch = 8
seq_q = 1
seq_kv = "1..4096"
heads = 8
head_dim = 64
page_size = 16
pages = "1..2000"
page_stride = 16_384
kv_dtype = "torch.float8_e4m3fn"
score = "min(score, Cap) + slope * (k_index - q_index)"
operands = { Cap = "scalar", slope = "h:float32" }
sinks = true
lse = true
"""
FILES = {"a.csv": HEADER + ROW, "b.csv": FROM_A_SPREADSHEET, "c.toml": TOML, "d.json": json.dumps([LAYER.to_dict()])}


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_operation(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name].encode())
    assert cg.read_workload(tmp_path / name) == [LAYER]


def test_empty_cells_are_the_defaults(tmp_path):
    (tmp_path / "a.csv").write_text(HEADER + "plain,attention,8,1,99,8,64,,,,,,,,FALSE\n")
    expected = cg.Attention(name="plain", batch=8, seq_q=1, seq_kv=99, heads=8, head_dim=64)
    assert cg.read_workload(tmp_path / "a.csv") == [expected]


@pytest.mark.parametrize(
    ("right", "wrong", "field"),
    [
        (",16,", ",24,", "page_size"),
        ("1..2000", "2000..1", "pages"),
        ("16384", "16.384", "page_stride"),
        ("float8_e4m3", "e5m2", "kv_dtype"),
        ("+ slope", "+ Slope", "operands"),
        ("+ slope", "+ Slope + slope", "score"),
        ("h:float32", "k:float32", "operands"),
        ("true,true", "4,true", "sinks"),
        ("true\n", "maybe\n", "lse"),
    ],
)
def test_a_bad_cell_is_named_with_its_line(tmp_path, right, wrong, field):
    (tmp_path / "a.csv").write_text(HEADER + ROW.replace(right, wrong))
    with pytest.raises(ValueError, match=rf"\b2: {field}: "):
        cg.read_workload(tmp_path / "a.csv")
