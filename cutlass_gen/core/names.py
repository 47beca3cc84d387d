"""Rules for the names that users choose, which become C identifiers."""

import contextlib
import errno
import functools
import re
from collections.abc import Sequence
from pathlib import Path

from cutlass_gen.core.errors import InputError

_IDENTIFIER = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,99}")

_KEYWORDS = frozenset(
    re.findall(
        r"\w+",
        """alignas alignof and and_eq asm auto bitand bitor bool break case catch char class co_await co_return
        co_yield compl concept const const_cast consteval constexpr constinit continue decltype default delete do
        double dynamic_cast else enum explicit export extern false float for friend goto if inline int long mutable
        namespace new noexcept not not_eq nullptr operator or or_eq private protected public register
        reinterpret_cast requires restrict return short signed sizeof static static_assert static_cast struct switch
        template this thread_local throw true try typedef typeid typename typeof union unsigned using virtual void
        volatile while xor xor_eq assert errno linux unix offsetof stdin stdout stderr
        NULL EOF NAN INFINITY NDEBUG BUFSIZ math_errhandling sched_priority""",
    )
) | frozenset(errno.errorcode.values())

# Spellings that C, CUDA and CUTLASS keep for their types and macros.
_RESERVED_SPELLING = re.compile(
    r".*__.*|.*_t|cuda[A-Z].*|cu[A-Z].*|CU[a-z_].*|(CUDA|CUTE|CUTLASS|M|FP|FLT|DBL|EXIT|SEEK)_.*|[A-Z0-9]+_(MAX|MIN)"
    r"|(NV|PTHREAD|CLOCK|CPU|SCHED|LC)_.*|(PRI|SCN)[diouxX][A-Z0-9]+|HUGE_VAL.*|BYTE_ORDER|[A-Z]+_ENDIAN"
)

# Declared at file scope by CUDA's headers, so taken for functions but free for parameters.
_CUDA_GLOBALS = re.compile(
    r"std|cuda|cute|cutlass(_gen)?|nv|half2?|dim3|saturate|threadIdx|blockIdx|blockDim|gridDim"
    r"|warpSize|FILE|tm|uint|ushort|ulong|(u?(char|short|int|long|longlong)|float|double)[1-4]|atomic[A-Z].*"
    r"|((sin|cos|sincos)pi|cyl_bessel_i[01]|erfc?inv|erfcx|fdivide|r?norm([34]d)?|normcdf(inv)?|r(cbrt|hypot|sqrt))f?"
    r"|u?(ll)?(min|max)|clock64|nvcuda|nv_(half|bfloat16)2?|\w+4_(16|32)a|u_(char|short|int|long)|fd_(set|mask)"
    r"|va_list|alloca|atexit|issubnormal|strn?dupa|pthread_.*|hto[bl]e\d+|[bl]e\d+toh|gemm_kernel_utils"
)


@functools.cache
def _listed(kind: str) -> frozenset[str]:
    """Fixed lists, so that a name means the same on every host. A test finds what they lack."""
    return frozenset((Path(__file__).parent / "reserved" / f"{kind}.txt").read_text().split())


def parameter_name(field: str, name: object) -> str:
    if not isinstance(name, str) or not _IDENTIFIER.fullmatch(name):
        raise InputError(
            f"{field}: {name!r} is not a C identifier: use up to 100 letters, digits and underscores, "
            "starting with a letter"
        )
    if name in _KEYWORDS or name in _listed("macros") or _RESERVED_SPELLING.fullmatch(name):
        raise InputError(f"{field}: {name!r} is reserved in C, C++ or CUDA")
    return name


def function_name(field: str, name: object) -> str:
    if (checked := parameter_name(field, name)) in _listed("standard"):
        raise InputError(f"{field}: {name!r} is reserved for the standard C library; try '{checked}_op'")
    return checked


def symbol_of(function: str) -> str:
    """Its name in C. Exporting `index` or `norm` would clash with glibc or CUDA, so those gain a suffix."""
    is_taken = _CUDA_GLOBALS.fullmatch(function) or function in _listed("declared") or function in _listed("glibc")
    return f"{function}_op" if is_taken else function


def symbol_name(field: str, name: object) -> str:
    """For a C function that the user defines, whose name cannot be changed."""
    if symbol_of(checked := function_name(field, name)) != checked:
        raise InputError(f"{field}: {name!r} is already a name in the C library or CUDA; try '{checked}_op'")
    return checked


def module_name(name: object) -> str:
    """A module's name is only ever a prefix in C, but `M.h` must not hide a header that its users include."""
    checked = parameter_name("name", name)
    if re.fullmatch(r"cuda(_runtime.*|_fp16|_bf16)?|std(def|int|io|lib)|math|string|features|time|limits", checked):
        raise InputError(f"name: {checked}.h would hide a system header")
    return checked


def module_name_from(text: str) -> str:
    """The nearest valid module name to a file's stem."""
    name = re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")[:80].rstrip("_")
    for attempt in (text, name, f"kernels_{name}" if name else "kernels"):
        with contextlib.suppress(InputError):
            return module_name(attempt)
    return f"kernels_{name}_module"


def default_module_name(functions: Sequence[str]) -> str:
    return module_name_from(functions[0]) if len(functions) == 1 else "kernels"
