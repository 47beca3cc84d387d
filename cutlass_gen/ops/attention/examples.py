"""Awkward attention: ragged lengths, every layout, mask and type, and widths that fill no tile."""

from cutlass_gen.ops.attention.description import Attention
from cutlass_gen.ops.operation import Operation


def examples() -> list[Operation]:
    return [
        Attention(batch=2, seq_q=200, seq_kv=77, heads=3, head_dim=40, bias="hqk", layout="bhsd", ldk=48),
        Attention(batch=3, seq_q=333, heads=6, kv_heads=2, head_dim=96, head_dim_v=72, causal=True, layout="stacked"),
        Attention(
            batch=5,
            seq_q=150,
            seq_kv=400,
            heads=4,
            kv_heads=1,
            head_dim=128,
            dtype="bfloat16",
            causal="bottom_right",
            window=170,
            bias="bhqk",
            varlen=True,
        ),
        Attention(batch=3, seq_q=2, seq_kv=2000, heads=8, kv_heads=2, head_dim=256, scale=-0.1, kv_lengths=True),
        Attention(batch=2, seq_q=70, seq_kv=130, heads=2, head_dim=320, dtype="float32", causal="top_left", bias="bk"),
        Attention(batch=2, seq_q=45, heads=3, head_dim=26, head_dim_v=7),
        Attention(
            batch=6,
            seq_q=150,
            seq_kv=1500,
            heads=6,
            kv_heads=2,
            head_dim=72,
            causal="bottom_right",
            window=900,
            varlen=True,
            page_size=16,
            page_stride=2 * 16 * 2 * 72,
            score="20 * tanh(score / 20) + slope * (k_index - q_index) / 64",
            operands={"slope": "h:float32"},
            sinks=True,
            lse=True,
        ),
        Attention(
            batch=3,
            seq_q=3,
            seq_kv=2100,
            heads=10,
            kv_heads=2,
            head_dim=144,
            head_dim_v=80,
            dtype="bfloat16",
            layout="bhsd",
            page_size=2,
            kv_dtype="float8_e4m3",
            lse=True,
        ),
    ]
