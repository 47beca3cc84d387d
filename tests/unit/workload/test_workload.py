import json
import re
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cutlass_gen as cg
from cutlass_gen import ops
from cutlass_gen.core.errors import InputError
from cutlass_gen.workload import parse_inline
from tests.support import FIXTURES, ROOT, all_examples, run_cli

EXPECTED = [
    cg.Gemm(name="ffn", m=1820, n=768, k=768, epilogue="clamp(acc * scale, 0, 6)", operands={"scale": "m:float32"}),
    cg.GemmBatched(batch=8, m=64, n=32, k=16, dtype="bfloat16", transpose_b=False, broadcast="b"),
    cg.Attention(batch="?", seq_q=cg.Dim("tokens", 1, 512), heads=4, head_dim=64, scale=0.5, causal="top_left"),
    cg.Gemm(m=16, n=64, k=128, dtype="float8_e4m3", math="fast"),
    cg.Conv2d(batch=2, height=28, width=30, in_channels=3, out_channels=45, kernel=(3, 5), stride=2, padding=1),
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
        ("w.csv", "m,n,dtype\n1,1,half", "op: required"),
        ("w.csv", "op,m,n,k\n", "no operations"),
        ("w.toml", "[[ops]]\nop = 'gemm'\nm = 1\nn = 1", "operation 1: k: required"),
        ("w.toml", "[[ops]\n", "line 1"),
        ("w.json", "{}", "ops: expected a list"),
        ("w.json", '{"ops": [3]}', "operation 1: expected an operation"),
        ("w.json", '{"format": 2, "ops": []}', "later version"),
        ("w.yaml", "", r"\.csv, .*\.toml, \.json"),
    ],
)
def test_errors_name_the_file_the_place_and_the_field(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=message) as raised:
        cg.read_workload(tmp_path / name)
    assert name in str(raised.value)


CLEAN = "op,name,m,n,k,dtype,transpose_b,epilogue\ngemm,Up,4096,3072,768,float16,false,gelu(acc + bias)\n"
UP = cg.Gemm(name="Up", m=4096, n=3072, k=768, transpose_b=False, epilogue="gelu(acc + bias)")


def read(folder, content, name="w.csv"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return cg.read_workload(folder / name)


@pytest.mark.parametrize(
    "content",
    [
        *(CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32")),
        *(CLEAN.replace("\n", ending) for ending in ("\r\n", "\r", ",,\n", "\n\n,,,\n")),
        *(CLEAN.replace(",", delimiter) for delimiter in (";", "\t", " , ", "\xa0,")),
        "sep=;\n" + CLEAN.replace(",", ";").replace("4096", "4096,0"),
        "Größen für März, 2 Karten\n\n".encode("cp1252") + CLEAN.encode(),
        'An "unclosed title\n# op,m,n\n' + CLEAN + "# The end\n" + CLEAN.splitlines()[0],
        CLEAN.replace("\ngemm", '\n# A screen of 27, "wide\ngemm') + "\ufeff" + CLEAN.upper().splitlines()[0],
        CLEAN.upper().replace("UP", "Up").replace("TRANSPOSE_B", "Transpose B"),
        *(CLEAN.replace("4096", number) for number in ('"4,096"', "4096.0", '"4,096.00"', "4 096", "4_096")),
        *(CLEAN.replace("float16", name) for name in ("fp16", "half", "F16", "torch.float16", "np.half")),
    ],
    ids=repr,
)
def test_a_file_as_people_write_it_equals_the_clean_one(tmp_path, content):
    assert read(tmp_path, content) == [UP]


def test_other_formats_take_the_same_spellings(tmp_path):
    fields = {"OP": "Gemm", "m": 4096.0, "n": "3,072", "k": " tokens = 1..1,024", "dtype": "FP8", "lda": None}
    fields |= {"epilogue": "ACC * Scale + Bias", "operands": {"Scale": "M:fp32", "BIAS": "n: bf16"}}
    operands = {"Scale": "m:float32", "bias": "n:bfloat16"}
    sizes = {"m": 4096, "n": 3072, "k": "tokens=1..1024"}
    expected = cg.Gemm(**sizes, dtype="float8_e4m3", epilogue="acc * Scale + bias", operands=operands)
    assert read(tmp_path, json.dumps({"ops": [fields]}).encode("utf-16"), "w.JSON") == [expected]
    assert parse_inline(["GEMM", "M=1,024", "n=8", "k=8", "dtype=bf16"]) == cg.Gemm(m=1024, n=8, k=8, dtype="bfloat16")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("op,m,n,k\ngemm,4.096,8,8", "line 2: m: 4.096 is ambiguous"),
        ("op,m,n,k\ngemm,4.000,8,8", "line 2: m: 4.000 is ambiguous"),
        ("op;m;n;k\ngemm;4,000;8;8", "line 2: m: 4,000 is ambiguous"),
        ("op,m,n,k,lda\ngemm,4,096,8,8", "line 2: 4,096 is ambiguous"),
        ("op,m,n,k,lda\ngemm,8,8,8,\ngemm,8,192,8,8,", "line 3: 8,192 is ambiguous"),
        ("op,m,n,k\ngemm,1.2E+06,8,8", "line 2: m: expected a whole number"),
        ("op;batch;seq_q;heads;head_dim;scale\nattention;1;8;1;8;1,250", "line 2: scale: 1,250 is ambiguous"),
        ('op,m,n,k\ngemm,"4,00",8,8', "line 2: m: expected a whole number"),
        ("m,op,n,k\n#REF!,gemm,8,8\n#N/A,gemm,8,8\n####,gemm,8,8", r"(?s)line 2: m: .*line 3: m: .*line 4: m: "),
        ("op,m,n,k,dtype\ngemm,,8,8,fp17", r"line 2: dtype: .*\n.*line 2: m: required"),
        ("op;kernel;padding\nconv2d;3;3,0", "line 2: padding: 3,0 is ambiguous"),
        ("gemm,8,8,8\nop,m,n,k\ngemm,8,8,8", "line 1: an operation comes before any header"),
    ],
)
def test_nothing_ambiguous_is_guessed(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text)


def test_every_mistake_is_listed_at_once(tmp_path):
    rows = ["Title", "op,name,m,n,k,dtyp,out_dtype", "gemm,a,x,8,y,,flaot16", "gemm,b,8,8,8", "", "gemm,b,8,8,8"]
    (tmp_path / "w.csv").write_text("\n".join(rows))
    done = run_cli("build", tmp_path / "w.csv", "-o", tmp_path / "out")
    expected = [
        "line 2: column: 'dtyp' .* Did you mean 'dtype'",
        "line 3: m: ",
        "line 3: k: ",
        "line 3: out_dtype: .* Did you mean 'float16'",
        "line 6: name: 'b' is given twice, first in line 4",
    ]
    assert done.returncode == 2 and not (tmp_path / "out").exists()
    for line, pattern in zip(done.stderr.splitlines(), expected, strict=True):
        assert re.search(rf"w\.csv, {pattern}", line)


def test_every_operation_that_cannot_run_is_listed_at_once():
    ops = [cg.Gemm(m=8, n=8, k=8, dtype=dtype, name=f"in_{dtype}") for dtype in ("bfloat16", "float16", "float8_e4m3")]
    with pytest.raises(ValueError, match=r"^arch: cannot run in_bfloat16.*\narch: cannot run in_float8_e4m3.*$"):
        cg.emit(ops, "sm_75")


def test_documents_give_lines(tmp_path):
    with pytest.raises(ValueError, match="line 7, operation 2: m: "):
        read(tmp_path, "[[ops]]\nop = 'gemm'\nm = 1\nn = 1\nk = 1\n\n[[ops]]\nop = 'gemm'\nm = 1.5", "w.toml")


@pytest.mark.parametrize("write", ["to_csv", "to_csv twice", "to_json"])
def test_what_pandas_writes(tmp_path, write):
    pandas = pytest.importorskip("pandas")
    expected = [op for op in EXPECTED if not getattr(op, "operands", None)]
    frame = pandas.DataFrame([op.to_dict() | {"name": None, "Notes": 'für "x", y;\n#2'} for op in expected])
    path = tmp_path / ("w.json" if write == "to_json" else "w.csv")
    frame.to_json(path, orient="records") if write == "to_json" else frame.to_csv(path)
    if write == "to_csv twice":
        pandas.read_csv(path).to_csv(path, na_rep="NaN")
    assert cg.read_workload(path) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("M,N,K\n1,2,3", cg.Gemm(m=1, n=2, k=3)),
        ("Shapes\nB;M;N;K\n4;1;2;3", cg.GemmBatched(batch=4, m=1, n=2, k=3)),
        (",B,M,N,K,name,comment\n1,NA,100,2,3,NA,slow", cg.Gemm(m=100, n=2, k=3)),
        ('"","m","n","k","lda"\n"1",1,2,3,<NA>', cg.Gemm(m=1, n=2, k=3)),
        ("batch,seq_q,heads,head_dim\n1,2,3,4", cg.Attention(batch=1, seq_q=2, heads=3, head_dim=4)),
        ("From tunableop_results.csv, in March\nop,m,n,k\ngemm,1,2,3", cg.Gemm(m=1, n=2, k=3)),
    ],
)
def test_the_columns_tell_the_kind(tmp_path, text, expected):
    assert read(tmp_path, text) == [expected]


@pytest.mark.parametrize("column", ["epilog", "activation", "d_type", "bais", "nots"])
def test_any_other_column_is_still_refused(tmp_path, column):
    with pytest.raises(ValueError, match=f"column: '{column}' is not one of"):
        read(tmp_path, f"M,N,K,{column}\n1,2,3,relu")


def test_limits_are_refused_before_any_operation_is_read(tmp_path):
    with pytest.raises(ValueError, match=r"more than 100000 operations$"):
        read(tmp_path, "op,m,n,k\n" + "gemm,x,8,8\n" * 100_001)
    (tmp_path / "endless.csv").symlink_to("/dev/zero")
    with pytest.raises(ValueError, match="larger than 64 MB"):
        cg.read_workload(tmp_path / "endless.csv")


def test_ten_times_the_operations_cost_about_ten_times_as_much(tmp_path):
    def seconds(count):
        rows = "".join(f"gemm,{index % 50 + 1},64,64\n" for index in range(count))
        start = time.process_time()
        header = cg.emit(read(tmp_path, "op,m,n,k\n" + rows), "sm_75").header
        assert header.count("_workspace_size(void)") == count + 1
        return time.process_time() - start

    assert seconds(10_000) < 20 * seconds(1000)


PIECES = [
    "op",
    "m",
    "gemm",
    "conv2d",
    "4,096",
    "1..",
    "?",
    "=",
    ":",
    "0",
    "-1",
    "1e999",
    "(",
    '"',
    "\0",
    "\n",
    ",",
    ";",
]
pieces = st.sampled_from(PIECES) | st.text(max_size=3)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.lists(pieces, max_size=3).map("".join),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(pieces, inner, max_size=2),
    max_leaves=4,
)


def assert_read_or_refused(folder, content, name):
    try:
        operations = read(folder, content, name)
    except InputError as error:
        assert name in str(error)
    else:
        assert [ops.from_dict(op.to_dict()).key for op in operations] == [op.key for op in operations]


@settings(max_examples=400)
@given(st.sampled_from(["csv", "toml", "json"]), st.data())
def test_a_damaged_file_is_read_or_refused(tmp_path_factory, suffix, data):
    content = (FIXTURES / f"workload_1.{suffix}").read_bytes()
    for _ in range(data.draw(st.integers(1, 3))):
        start = data.draw(st.integers(0, len(content)))
        patch = data.draw(pieces.map(str.encode) | st.binary(max_size=3))
        content = content[:start] + patch + content[start + data.draw(st.integers(0, 6)) :]
    assert_read_or_refused(tmp_path_factory.getbasetemp(), content, f"damaged.{suffix}")


@settings(max_examples=600)
@given(st.sampled_from(all_examples()), st.data())
def test_any_value_of_any_field_is_read_or_refused(tmp_path_factory, op, data):
    field = data.draw(st.sampled_from(["op", *op.__dataclass_fields__]))
    content = json.dumps({"ops": [op.to_dict() | {field: data.draw(values)}]})
    assert_read_or_refused(tmp_path_factory.getbasetemp(), content, "any.json")
