"""Candidates at the limit of their registers, held against what ptxas says."""

import pytest

import cutlass_gen as cg
from cutlass_gen.core.target import parse_arch
from cutlass_gen.ops.gemm.swapped import SwappedGemm


@pytest.mark.parametrize("rows", [448, 864, 1024])
def test_the_largest_swapped_tiles_for_4_bit_weights_keep_wgmma_asynchronous(rows, caplog):
    op = cg.Gemm(m=rows, n=4096, k=4096, b_dtype="int4", group_size=128)
    wide = [own for own in SwappedGemm.space(op, parse_arch("sm_90a")) if own.tile_n == 128]
    cg.build(op, "sm_90a", config=max(wide, key=lambda own: 2 * own.tile_m + own.step_k))
    assert "ptxas" not in caplog.text
