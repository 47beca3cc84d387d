"""The ways in which people and spreadsheets write names, numbers and types."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeVar

from cutlass_gen.core.checks import flag, whole_number
from cutlass_gen.core.errors import InputError
from cutlass_gen.core.names import function_name
from cutlass_gen.core.sizes import Size, read_size
from cutlass_gen.core.tensor import DTYPES, dtype_named
from cutlass_gen.expression import score, syntax
from cutlass_gen.expression.epilogue import GATED, STANDARD_OPERANDS
from cutlass_gen.expression.functions import CALLABLE_NAMES

Value = TypeVar("Value")
Fields = dict[str, object]

EXPRESSIONS = ("epilogue", "score")
_FLAGS = dict.fromkeys(("true", "yes", "y", "1"), True) | dict.fromkeys(("false", "no", "n", "0"), False)
_OTHER_TYPE_NAMES = {
    "float16": "fp16 f16 half",
    "bfloat16": "bf16",
    "float32": "fp32 f32 float single",
    "int8": "i8 s8",
    "int4": "i4 s4 u4 uint4",
    "int32": "i32 s32",
    "float8_e4m3": "float8_e4m3fn fp8_e4m3 e4m3 fe4m3 fp8",
}
_TYPE_NAMES = {other: name for name, others in _OTHER_TYPE_NAMES.items() for other in others.split()}
_EPILOGUE_WORDS = {"acc", *STANDARD_OPERANDS, *CALLABLE_NAMES, *syntax.SHORTHANDS}
_SCORE_WORDS = {*score.VARIABLES, *CALLABLE_NAMES}
_GROUPED = re.compile(r"[1-9][0-9]{0,2}([,_'\s])[0-9]{3}(\1[0-9]{3})*")
_LARGEST = 2**63
_MISSING = ("", "na", "n/a", "<na>", "nan", "null")


def keyword(text: Any) -> Any:
    """`Head dim` is head_dim."""
    return re.sub(r"[\s-]+", "_", text.strip()).lower() if isinstance(text, str) else text


def field_name(text: Any) -> Any:
    return "batch" if (name := keyword(text)) == "b" else name


def is_ignored(name: object) -> bool:
    """Notes, and the numbers of rows. Any other unknown name may be a misspelt field."""
    return bool(re.fullmatch(r"(note|comment|remark|description)s?|index|unnamed:_[0-9]+", str(name)))


def is_missing(given: object) -> bool:
    """An empty cell, as pandas, R and databases write one."""
    return given is None or (isinstance(given, str | float) and str(given).strip().lower() in _MISSING)


def assignment(field: str, word: str) -> tuple[str, str]:
    name, equals, value = word.partition("=")
    if not equals:
        raise InputError(f"{field}: expected name=value, got {word!r}")
    return name.strip(), value.strip()


def unique(pairs: Iterable[tuple[str, Value]]) -> dict[str, Value]:
    fields: dict[str, Value] = {}
    for name, value in pairs:
        if name in fields:
            raise InputError(f"{name}: given twice")
        fields[name] = value
    return fields


def _standard_type_name(text: object) -> object:
    if not isinstance(text, str):
        return text
    name = re.sub(r"^(torch|numpy|np|jnp|ml_dtypes)\.", "", keyword(text))
    return _TYPE_NAMES.get(name, name)


def type_name(field: str, text: object) -> str:
    return dtype_named(field, _standard_type_name(text), (*DTYPES.values(),)).name


def blas_types(first: str, second: str, output: str) -> Fields:
    """Other programs give a type for each matrix, and count tf32 as one."""
    if first != second:
        raise InputError(f"dtype: the inputs have different types, {first} and {second}")
    names = {"dtype": first, "out_dtype": output}
    fields: Fields = {field: type_name(field, name.replace("tf32", "f32")) for field, name in names.items()}
    return fields | ({"math": "tf32"} if first == "tf32" else {})


def _number_or_given(field: str, given: object, decimal_comma: bool) -> object:
    if not isinstance(given, str):
        return int(given) if isinstance(given, float) and given.is_integer() and abs(given) < 2**53 else given
    if re.fullmatch(r"[1-9][0-9]{0,2}(\.[0-9]{3}" + "|,000" * decimal_comma + ")", given):
        raise InputError(f"{field}: {given} is ambiguous, since the mark may stand for thousands; write only digits")
    if _GROUPED.fullmatch(digits := re.sub(r"\.0*$", "", given)):
        digits = re.sub(r"[^0-9]", "", digits)
    digits = re.sub(r",0+$", "", digits) if decimal_comma else digits
    return int(digits) if re.fullmatch(r"[+-]?[0-9]{1,30}", digits) else given


def whole(field: str, given: object, decimal_comma: bool = False) -> int:
    return whole_number(field, _number_or_given(field, given, decimal_comma), 0, _LARGEST)


def _real(field: str, text: str) -> float:
    if re.fullmatch(r"[+-]?[1-9][0-9]{0,2},[0-9]{3}", text):
        raise InputError(f"{field}: {text} is ambiguous, since the comma may stand for thousands; use a point or none")
    if not re.fullmatch(r"[+-]?([0-9]+[.,]?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?", text):
        raise InputError(f"{field}: expected a number, got {text!r}")
    return float(text.replace(",", "."))


def _pair(field: str, text: str, decimal_comma: bool) -> list[int] | None:
    if decimal_comma and re.fullmatch(r"[0-9]+,0+", text):
        raise InputError(f"{field}: {text} is ambiguous, since it may be one number or two; write 3 or 3x0")
    match = re.fullmatch(r"[(\[]? *([0-9]{1,20}) *[xX,] *([0-9]{1,20}) *[)\]]?", text)
    return [int(number) for number in match.groups()] if match else None


def _size(field: str, given: object, types: Collection[object], decimal_comma: bool) -> object:
    if tuple[int, int] in types:
        given = (_pair(field, given, decimal_comma) or given) if isinstance(given, str) else given
        if isinstance(given, list):
            return given
    if Size in types and isinstance(text := _number_or_given(field, given, decimal_comma), str):
        plain = _GROUPED.sub(lambda match: re.sub(r"[^0-9]", "", match[0]), text)
        return read_size(field, plain if ".." in text else text, _LARGEST)
    return whole(field, given, decimal_comma)


def _operands(given: object) -> object:
    if isinstance(given, str):
        words = re.findall(r"[^\s,;]+", re.sub(r" ?([=:]) ?", r"\1", " ".join(given.split())))
        given = unique(assignment("operands", word) for word in words)
    if not isinstance(given, Mapping) or not all(isinstance(own, str) for own in given.values()):
        return given
    parts = {
        name.lower() if name.lower() in STANDARD_OPERANDS else name: own.partition(":") for name, own in given.items()
    }
    if len(parts) < len(given):
        raise InputError("operands: a name is given twice, in different letter cases")
    return {
        name: keyword(axes) + (f":{type_name(f'operands: {name}', dtype)}" if colon else "")
        for name, (axes, colon, dtype) in parts.items()
    }


def _expression(field: str, given: object, declared: object, gated: bool) -> object:
    """The language's own words may have any case. Users' names are C identifiers, and keep theirs."""
    words = _SCORE_WORDS if field == "score" else _EPILOGUE_WORDS.union(GATED if gated else ())

    def standard(word: re.Match[str]) -> str:
        is_declared = isinstance(declared, Mapping) and word[0] in declared
        return word[0].lower() if word[0].lower() in words and not is_declared else word[0]

    text = re.sub(r"\w+", standard, given) if isinstance(given, str) and len(given) <= syntax.MAX_LENGTH else given
    syntax.parse(text, field)
    return text


def value(
    field: str, given: object, types: Collection[object], earlier: Mapping[str, Any], decimal_comma: bool
) -> object:
    """As a description takes it. What is wrong by itself is refused here, so that each bad field gets listed."""
    given = given.strip() if isinstance(given, str) else given
    if field == "name":
        return function_name(field, given)
    if field in ("dtype", "out_dtype", "kv_dtype"):
        return type_name(field, given)
    if field == "b_dtype":
        return _standard_type_name(given)
    if field == "operands":
        return _operands(given)
    if field in EXPRESSIONS:
        return _expression(field, given, earlier.get("operands"), earlier.get("gated", False))
    if int in types or Size in types:
        return _size(field, given, types, decimal_comma)
    if float in types:
        return _real(field, given) if isinstance(given, str) else given
    word = keyword(given)
    if bool in types:
        word = _FLAGS.get(re.sub(r"\.0$", "", str(word)), word)
        return word if str in types else flag(field, word)
    return word
