"""The roofline's geometry."""

import itertools
import math
import re

import pytest

import cutlass_gen as cg
from cutlass_gen.core.target import HOPPER
from cutlass_gen.profiler.results import Result, Trial
from cutlass_gen.report import page
from cutlass_gen.report.baselines import Baseline


def test_points_are_named_and_drawn_at_their_values(tmp_path):
    ops = [cg.Gemm(m=2048, n=2048, k=2048, name=name) for name in ("first", "second", "third")]
    config, at_200, at_20 = cg.candidates(ops[0], "sm_80")[0], ops[0].flops / 200e6, ops[0].flops / 20e6
    trials = (Trial(config, at_200, warnings=("gemm: <spills>",)),)
    results = {op.name: Result(op, "Card", config, at_200, trials, "default", True) for op in ops}
    page.write(tmp_path / "r.html", "t", "Card", HOPPER, results, {}, {"first": Baseline("slow", at_20, at_200)}, None)
    text = (tmp_path / "r.html").read_text()
    assert "gemm: &lt;spills&gt;" in text

    chart = re.search(r'aria-label="Roofline".*?</svg>', text, re.DOTALL)[0]
    ticks = {float(label): float(y) - 4 for y, label in re.findall(r'x="58" y="([\d.]+)"[^>]*>([\d.]+)<', chart)}
    (low, bottom), *_, (high, top) = sorted(ticks.items())
    for kind, tflops in (("peer", 20), ("winner", 200)):
        expected = bottom + (top - bottom) * math.log(tflops / low) / math.log(high / low)
        assert float(re.search(rf'class="{kind}"[^>]*cy="([\d.]+)"', chart)[1]) == pytest.approx(expected, abs=1)
    heights = sorted(float(re.search(rf'y="([\d.]+)"[^>]*>{op.name}</text>', chart)[1]) for op in ops)
    assert all(lower - upper >= 12 for upper, lower in itertools.pairwise(heights))
