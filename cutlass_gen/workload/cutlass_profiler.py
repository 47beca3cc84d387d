"""Reads the table that cutlass_profiler writes. It has a row for each kernel, of which only the problems count here."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from cutlass_gen.errors import InputError
from cutlass_gen.values import one_of
from cutlass_gen.workload.entries import Entry
from cutlass_gen.workload.spelling import type_name

Cells = Mapping[str, str]


def wrote(header: Sequence[str]) -> bool:
    return {"provider", "operationkind"} <= set(header)


def _tensor(row: Cells, column: str, layouts: Sequence[str]) -> tuple[str, str]:
    """Reads `f16:column`."""
    dtype, _, layout = row[column].lower().partition(":")
    return dtype, one_of(column, layout, layouts)


def _arithmetic(row: Cells, first: str, second: str, output: str) -> dict[str, object]:
    if first != second:
        raise InputError(f"dtype: the inputs have different types, {first} and {second}")
    fields: dict[str, object] = {
        field: type_name(field, name.replace("tf32", "f32"))
        for field, name in (("dtype", first), ("out_dtype", output))
    }
    if fields["dtype"] == "float32" and row.get("op_class", "").lower() == "tensorop":
        fields["math"] = "tf32"
    terms = ["acc" if _number(row, "alpha", 1) == 1 else "alpha * acc"]
    if _number(row, "beta", 0) != 0:
        terms.append("beta * residual")
        fields["operands"] = f"residual={'b' * _is_batched(row)}mn:{fields['out_dtype']}"
    return fields | {"epilogue": " + ".join(terms)}


def _number(row: Cells, column: str, default: float) -> float:
    try:
        return float(row.get(column) or default)
    except ValueError:
        raise InputError(f"{column}: expected a real number, got {row[column]!r}") from None


def _is_batched(row: Cells) -> bool:
    return _number(row, "batch_count", 1) > 1


def _gemm(row: Cells) -> dict[str, object]:
    columns = ("a", "b", "d" if row.get("d") else "c")
    (a, a_layout), (b, b_layout), (out, out_layout) = (_tensor(row, name, ("row", "column")) for name in columns)
    fields: dict[str, object] = (
        {"op": "gemm_batched", "batch": row["batch_count"]} if _is_batched(row) else {"op": "gemm"}
    )
    if out_layout == "row":
        fields |= {
            "m": row["m"],
            "n": row["n"],
            "transpose_a": a_layout == "column",
            "transpose_b": b_layout == "column",
        }
    else:  # The same memory holds the row-major product of the transposes, with B as its first input.
        fields |= {"m": row["n"], "n": row["m"], "transpose_a": b_layout == "row", "transpose_b": a_layout == "row"}
    return fields | {"k": row["k"]} | _arithmetic(row, a, b, out)


def _conv2d(row: Cells) -> dict[str, object]:
    one_of("conv_kind", row["conv_kind"].lower(), ("fprop",))
    one_of("conv_mode", row.get("conv_mode", "cross").lower(), ("cross",))
    if _number(row, "g", 1) != 1:
        raise InputError("g: convolutions with groups are not supported")
    types = (_tensor(row, name, ("nhwc",))[0] for name in ("activation", "filter", "output"))
    sizes = {"batch": "n", "height": "h", "width": "w", "in_channels": "c", "out_channels": "k"}
    pairs = {"kernel": ("r", "s")} | {
        field: (f"{stem}_h", f"{stem}_w")
        for field, stem in (("stride", "stride"), ("padding", "pad"), ("dilation", "dilation"))
    }
    fields: dict[str, object] = {"op": "conv2d"} | {field: row[column] for field, column in sizes.items()}
    return fields | {field: f"{row[y]}x{row[x]}" for field, (y, x) in pairs.items()} | _arithmetic(row, *types)


_KINDS = {"gemm": _gemm, "conv2d": _conv2d}


def entries(rows: Iterable[tuple[int, Cells]]) -> Iterator[Entry]:
    """Each problem and each mistake once, at its first line."""
    seen: set[object] = set()
    for line, row in rows:
        try:
            entry = Entry(f"line {line}", _KINDS[one_of("OperationKind", row["operationkind"].lower(), _KINDS)](row))
        except (InputError, KeyError) as error:
            problem = f"{error.args[0]}: required" if isinstance(error, KeyError) else str(error)
            entry = Entry(f"line {line}", None, (problem,))
        if (key := (str(entry.fields), entry.problems)) not in seen:
            seen.add(key)
            yield entry
