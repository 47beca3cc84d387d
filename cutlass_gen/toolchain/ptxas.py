"""What ptxas is given, and what it says about a kernel's speed: spilled registers and serialised WGMMA."""

import re
from collections.abc import Collection

FLAGS = ("-Xptxas", "--warn-on-spills")

_WARNING = re.compile(r"^ptxas (?:warning *:|info *: \(C\d+\) Potential Performance Loss:) (.*)$", re.MULTILINE)
_FUNCTION = re.compile(r" (?:in|for|of) (?:the )?(?:function|kernel) '(\w+)'")
_DEFINITION = re.compile(rb"^(?=(?:\.\w+ )?\.(?:entry|func)\b|\s*\.(?:file|section)\b)", re.MULTILINE)
_ENTRY = re.compile(rb"(?:\.\w+ )?\.entry (\w+)")


def only_entries(ptx: bytes, names: Collection[str]) -> bytes:
    """Without the other kernels, which a later GPU's driver would compile too."""
    parts = ((part, _ENTRY.match(part)) for part in _DEFINITION.split(ptx))
    return b"".join(part for part, entry in parts if not entry or entry[1].decode() in names)


def _qualified_name(mangled: str) -> str:
    """Without the package's namespace, anonymous ones and the parameters."""
    parts, rest = [], re.sub(r"^_ZN?", "", mangled)
    while length := re.match(r"\d+", rest):
        end = length.end() + int(length[0])
        parts.append(rest[length.end() : end])
        rest = rest[end:]
    return "::".join(part for part in parts if part != "cutlass_gen" and not part.startswith("_")) or mangled


def warnings_in(messages: str) -> tuple[str, ...]:
    """Each led by the kernel that it is about."""
    found = []
    for text in _WARNING.findall(messages):
        function = _FUNCTION.search(text)
        found.append(f"{_qualified_name(function[1])}: {_FUNCTION.sub('', text)}" if function else text)
    return tuple(found)
