"""Reads a row of the table that cutlass_profiler writes. Only the problem counts, not the kernel or its time."""

from collections.abc import Mapping, Sequence

from cutlass_gen.core.checks import one_of
from cutlass_gen.core.errors import InputError
from cutlass_gen.ops.conv.description import Axis
from cutlass_gen.workload.spelling import Fields, blas_types, type_name, whole

Cells = Mapping[str, str]

# Columns that change the problem, with the values that can be described here. The first stands for a missing one.
_CHOICES = {
    "gemm_kind": ("universal", "gemm"),
    "op_class": ("simt", "tensorop", "wmmatensorop"),
    "accum": ("f32", "f16", "bf16", "s32"),
    "conv_kind": ("fprop",),
    "conv_mode": ("cross",),
}


def wrote(header: Sequence[str]) -> bool:
    return {"provider", "operationkind"} <= set(header)


def _number(row: Cells, column: str, default: float) -> float:
    try:
        return float(row.get(column) or default)
    except ValueError:
        raise InputError(f"{column}: expected a real number, got {row[column]!r}") from None


def _tensor(row: Cells, column: str, layouts: Sequence[str]) -> tuple[str, str]:
    """Reads `f16:column`."""
    dtype, _, layout = row[column].partition(":")
    return dtype, one_of(column, layout, layouts)


def _arithmetic(row: Cells, first: str, second: str, output: str, source: str, axes: str) -> Fields:
    fields = blas_types(first, second, output) | {"epilogue": "acc" if _number(row, "alpha", 1) == 1 else "alpha * acc"}
    if fields["dtype"] == "float32" and row.get("op_class", "").endswith("tensorop"):
        fields["math"] = "tf32"
    if _number(row, "beta", 0) != 0:
        residual = f"residual={axes}:{type_name('c', source.replace('tf32', 'f32'))}"
        fields |= {"epilogue": f"{fields['epilogue']} + beta * residual", "operands": residual}
    return fields


def _gemm(row: Cells) -> Fields:
    columns = ("a", "b", "d" if row.get("c", "void").startswith("void") else "c", "d" if row.get("d") else "c")
    (a, a_layout), (b, b_layout), (c, c_layout), (d, layout) = (_tensor(row, own, ("row", "column")) for own in columns)
    is_batched = _number(row, "batch_count", 1) > 1
    fields = _arithmetic(row, a, b, d, c, "bmn" if is_batched else "mn")
    if "operands" in fields and c_layout != layout:
        raise InputError("c: has another layout than D")
    fields |= {"k": row["k"]} | ({"batch": row["batch_count"]} if is_batched else {})
    if layout == "row":
        m, n, transpose_a, transpose_b = row["m"], row["n"], a_layout != "row", b_layout != "row"
    else:  # The same memory holds the row-major product of the transposes, with B as its first input.
        m, n, transpose_a, transpose_b = row["n"], row["m"], b_layout == "row", a_layout == "row"
    return fields | {"m": m, "n": n, "transpose_a": transpose_a, "transpose_b": transpose_b}


def _conv2d(row: Cells) -> Fields:
    for given, side, kernel in ("phr", "qws"):
        columns = (side, kernel, f"stride_{side}", f"pad_{side}", f"dilation_{side}")
        axis = Axis(*(whole(column, row[column]) for column in columns))
        if axis.stride and _number(row, given, axis.windows) != axis.windows:
            raise InputError(f"{given}: is {row[given]}, but equal padding on both sides gives {axis.windows}")
    x, w, out = (_tensor(row, name, ("nhwc",))[0] for name in ("activation", "filter", "output"))
    sizes = {"batch": "n", "height": "h", "width": "w", "in_channels": "c", "out_channels": "k"}
    stems = {"stride": "stride", "padding": "pad", "dilation": "dilation"}
    fields = _arithmetic(row, x, w, out, out, "mn") | {field: row[column] for field, column in sizes.items()}
    fields |= {field: f"{row[f'{stem}_h']}x{row[f'{stem}_w']}" for field, stem in stems.items()}
    return fields | {"op": "conv2d", "kernel": f"{row['r']}x{row['s']}", "groups": row.get("g") or 1}


def problem(header: Sequence[str], cells: Sequence[str]) -> Fields:
    row, readers = dict(zip(header, map(str.lower, cells), strict=False)), {"gemm": _gemm, "conv2d": _conv2d}
    read = readers[one_of("OperationKind", row["operationkind"], readers)]
    for column, choices in _CHOICES.items():
        one_of(column, row.get(column) or choices[0], choices)
    return read(row)
