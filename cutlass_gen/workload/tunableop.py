"""Reads a row of the files that PyTorch's TunableOp writes, tuned or not."""

import re
from collections.abc import Sequence

from cutlass_gen.core.errors import InputError
from cutlass_gen.workload.spelling import Fields, blas_types, type_name

_TYPE = r"(float8_[a-z0-9]+|[^_]+)"
_OPERATOR = re.compile(
    rf"(gemm|gemmandbias|gemmstridedbatched|scaledgemm)tunableop_{_TYPE}(?:_{_TYPE}_{_TYPE})?_[nt]{{2}}"
)
_NUMBER = r"([0-9]{1,20})"
_PARAMETERS = re.compile(
    rf"([nt])([nt])_{_NUMBER}_{_NUMBER}_{_NUMBER}(?:_b_{_NUMBER})?(?:_ld_{_NUMBER}_{_NUMBER}_{_NUMBER})?"
    r"(?:_rw_([01]))?(?:_bias_(\w+))?"
)


def wrote(first_cell: str) -> bool:
    return bool(re.fullmatch(r"[a-z]+tunableop_\S+", first_cell))


def problem(cells: Sequence[str]) -> Fields:
    """Its products are column-major. The same memory holds the row-major one, with B as the first input."""
    operator, parameters = _OPERATOR.fullmatch(cells[0].lower()), _PARAMETERS.fullmatch("".join(cells[1:2]).lower())
    if not (operator and parameters):
        raise InputError(f"op: expected one of TunableOp's GEMMs with its parameters, got {','.join(cells[:2])!r}")
    kind, first, second, output = operator.groups()
    layout_b, layout_a, n, m, k, batch, ldb, lda, ldd, by_row, bias = parameters.groups()
    fields = blas_types(first, second or first, output or first) | {"batch": batch, "m": m, "n": n, "k": k}
    fields |= {"transpose_a": layout_a == "t", "transpose_b": layout_b == "t"}
    strides = {"lda": (lda, m if layout_a == "t" else k), "ldb": (ldb, k if layout_b == "t" else n), "ldd": (ldd, n)}
    fields |= {field: stride for field, (stride, packed) in strides.items() if stride != packed}
    if kind != "scaledgemm":
        return fields | {"epilogue": "acc + bias" if kind == "gemmandbias" else "acc"}
    operands = {f"scale_{side}": f"{axis * (by_row == '1')}:float32" for side, axis in ("am", "bn")}
    operands |= {} if bias in (None, "none") else {"bias": f"n:{type_name('bias', bias)}"}
    return fields | {"epilogue": "acc * scale_a * scale_b" + " + bias" * ("bias" in operands), "operands": operands}
