import re

import pytest

import cutlass_gen as cg
from cutlass_gen.core.errors import Error
from profiler import chart
from tests.support import ROOT


def test_the_chart_shows_the_published_results():
    assert chart.CHART.read_text() == chart.render(), "run python -m profiler.chart"


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\(([^)#:]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


PRODUCT = {"m": 256, "n": 256, "k": 256, "gated": True}
IMAGES = {"batch": 4, "height": 16, "width": 16, "in_channels": 128, "out_channels": 128, "kernel": 3}
SEQUENCES = {"batch": 4, "seq_q": 128, "heads": 4, "kv_heads": 2, "head_dim": 64, "causal": "bottom_right"}
SERVING = {"bias": "hk", "varlen": True, "page_size": 16, "score": "tanh(score)", "sinks": True, "lse": True}
WITH_FEATURES = {
    "GEMM": (cg.GemmBatched, PRODUCT | {"batch": 2}),
    "Grouped GEMM": (cg.GemmGrouped, PRODUCT | {"groups": 4, "gather": True}),
    "Convolution": (cg.Conv2d, IMAGES | {"groups": 2, "epilogue": "bias_relu"}),
    "Depthwise convolution": (cg.Conv2d, IMAGES | {"groups": 128, "epilogue": "bias_relu"}),
    "Attention": (cg.Attention, SEQUENCES | SERVING),
}
INPUTS = {
    "tf32": {"dtype": "float32", "math": "tf32"},
    "3xtf32": {"dtype": "float32", "math": "3xtf32"},
    "float8": {"dtype": "float8_e4m3"},
    "block-scaled float8": {"dtype": "float8_e4m3", "scaling": "block"},
    "int4 weights": {"b_dtype": "int4"},
    "float8 cache": {"kv_dtype": "float8_e4m3"},
}


def best_kernels(op, arch):
    try:
        return "Own" if any(config["backend"] == "direct" for config in cg.candidates(op, arch)) else "Stock"
    except Error:
        return ""


def test_the_table_of_what_works_with_what_is_true():
    table = re.search(r"(^\|.*\n)+", (ROOT / "docs/support.md").read_text(), re.MULTILINE)[0]
    headings, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
    claimed, found, operation = {}, {}, None
    for first, inputs, *cells in rows:
        operation = re.sub(r"\[|\].*", "", first) or operation
        kind, fields = WITH_FEATURES[operation]
        for name in inputs.split(", "):
            op = kind(**fields, **INPUTS.get(name, {"dtype": name}))
            for archs, cell in zip(headings[2:], cells, strict=True):
                for arch in archs.split(", "):
                    claimed[operation, name, arch], found[operation, name, arch] = cell, best_kernels(op, arch)
    assert found == claimed
    assert {arch for *_, arch in found} == set(re.findall(r"^\| `(sm_\w+)`", (ROOT / "docs/gpus.md").read_text(), re.M))
