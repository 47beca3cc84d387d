"""Draws the README's chart from the tables in docs/results: python -m profiler.chart"""

import re
import statistics
from pathlib import Path

import jinja2

from cutlass_gen.report.scales import LogScale
from profiler.tables import FOLDER

CHART = FOLDER.with_suffix(".svg")
# By the file of each table.
LANES = {
    "gemm_drawn_3": "Drawn GEMMs",
    "gemm_awkward": "Awkward GEMMs",
    "gemm": "Model GEMMs",
    "gemm_fused": "GEMM with an epilogue",
    "gemm_gated": "Gated GEMM",
    "llama3_8b": "GEMM at untuned sizes",
    "gemm_tf32": "tf32 GEMM",
    "gemm_fp8": "Float8 GEMM",
    "gemm_block_scaled": "Block-scaled GEMM",
    "gemm_int4": "4-bit GEMM",
    "gemm_grouped": "Grouped GEMM",
    "attention": "Attention",
    "attention_serving": "Attention for serving",
    "attention_paged": "Paged attention",
    "resnet50": "ResNet-50",
    "convnext_t": "ConvNeXt-T",
    "bert": "BERT-base, by hand",
    "models": "Imported models",
}


def speedups(table: str) -> dict[str, list[float]]:
    """The bold figures of each column, by its heading."""
    headings, *rows = (line.split("|") for line in table.splitlines() if line.startswith("| "))
    columns: dict[str, list[float]] = {}
    for row in rows:
        for heading, cell in zip(headings, row, strict=True):
            if bold := re.fullmatch(r" \*\*([0-9.]+)\*\* ", cell):
                columns.setdefault(heading.strip(), []).append(float(bold[1]))
    return columns


def render() -> str:
    lanes: dict[str, list[float]] = {}
    for name, label in LANES.items():
        columns = speedups((FOLDER / f"{name}.md").read_text())
        lanes |= {f"{label}, {way.lower()}" if len(columns) > 1 else label: own for way, own in columns.items()}
    x = LogScale.around((ratio for ratios in lanes.values() for ratio in ratios), 230, 740)
    source = Path(__file__).with_name("chart.svg.j2").read_text()
    template = jinja2.Template(source, trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined)
    return str(template.render(lanes=lanes, x=x, mean=statistics.geometric_mean))


if __name__ == "__main__":
    CHART.write_text(render())
