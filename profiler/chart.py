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
    "gemm": "GEMM",
    "gemm_fused": "GEMM with an epilogue",
    "llama3_8b": "GEMM at untuned sizes",
    "gemm_fp8": "Float8 GEMM",
    "gemm_fp8_fast": "Float8 GEMM, fast sums",
    "attention": "Attention",
    "attention_serving": "Attention for serving",
    "resnet50": "Convolution",
    "bert": "BERT-base, whole",
}


def render() -> str:
    texts = {label: (FOLDER / f"{name}.md").read_text() for name, label in LANES.items()}
    lanes = {label: list(map(float, re.findall(r"\| \*\*([0-9.]+)\*\* \|", text))) for label, text in texts.items()}
    x = LogScale.around((ratio for ratios in lanes.values() for ratio in ratios), 180, 740)
    source = Path(__file__).with_name("chart.svg.j2").read_text()
    template = jinja2.Template(source, trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined)
    return str(template.render(lanes=lanes, x=x, mean=statistics.geometric_mean))


if __name__ == "__main__":
    CHART.write_text(render())
