"""Draws the README's chart from the tables of docs/results.md: python -m profiler.chart"""

import re
import statistics
from pathlib import Path

import jinja2

from cutlass_gen.report.scales import LogScale

RESULTS = Path(__file__).parents[1] / "docs/results.md"
CHART = RESULTS.with_suffix(".svg")
# By the heading of each table.
LANES = {
    "gemm.csv": "GEMM",
    "gemm_fused.csv": "GEMM with an epilogue",
    "llama3_8b.csv": "GEMM at untuned sizes",
    "gemm_fp8.csv": "Float8 GEMM",
    "gemm_fp8_fast.csv": "Float8 GEMM, fast sums",
    "attention.csv": "Attention",
    "attention_serving.csv": "Attention for serving",
    "resnet50.csv": "Convolution",
    "BERT-base": "BERT-base, whole",
}


def render() -> str:
    sections = (section.partition("\n") for section in re.split(r"^#+ ", RESULTS.read_text(), flags=re.MULTILINE))
    found = {heading: re.findall(r"\| \*\*([0-9.]+)\*\* \|", body) for heading, _, body in sections}
    lanes = {label: list(map(float, found[heading])) for heading, label in LANES.items()}
    x = LogScale.around((ratio for ratios in lanes.values() for ratio in ratios), 180, 740)
    source = Path(__file__).with_name("chart.svg.j2").read_text()
    template = jinja2.Template(source, trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined)
    return str(template.render(lanes=lanes, x=x, mean=statistics.geometric_mean))


if __name__ == "__main__":
    CHART.write_text(render())
