"""The templates, and what all of them can use."""

from collections.abc import Collection, Mapping
from pathlib import Path

import jinja2

from cutlass_gen.core.names import symbol_of
from cutlass_gen.core.sizes import Size, Symbolic, expression
from cutlass_gen.core.status import CUDA_ERROR_BASE, MAX_CALL_SIZE, STATUSES, TENSOR_ALIGNMENT, WORKSPACE_ALIGNMENT
from cutlass_gen.core.storage import SIGNATURE
from cutlass_gen.core.target import CPU, Arch

_PACKAGE = Path(__file__).parents[1]
# Inside the package in a wheel, beside it in a checkout.
TEMPLATES = _PACKAGE / "templates" if (_PACKAGE / "templates").is_dir() else _PACKAGE.parent / "templates"


def _labelled(numbers: Mapping[str, Size], parameters: Collection[str] = (), cast: str = "{}") -> str:
    """C++ initialisers. Those named in `parameters` come from the function's arguments."""

    def initialiser(name: str, number: Size) -> str:
        if name in parameters or isinstance(number, Symbolic):
            return cast.format(name if name in parameters else expression(number))
        return f"{number}f" if isinstance(number, float) else str(number)

    return ", ".join(f"/*{name}*/ {initialiser(name, number)}" for name, number in numbers.items())


_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.FileSystemLoader(TEMPLATES),
    undefined=jinja2.StrictUndefined,
    autoescape=jinja2.select_autoescape(["html.j2"], default_for_string=False),
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
    auto_reload=False,
)
_ENVIRONMENT.filters.update(labelled=_labelled, expression=expression, symbol=symbol_of)
_ENVIRONMENT.globals.update(
    signature=SIGNATURE,
    tensor_alignment=TENSOR_ALIGNMENT,
    max_call_size=MAX_CALL_SIZE,
    statuses=STATUSES,
    cuda_error_base=CUDA_ERROR_BASE,
    workspace_alignment=WORKSPACE_ALIGNMENT,
)


def render(template: str, arch: Arch | None = None, **variables: object) -> str:
    return _ENVIRONMENT.get_template(template).render(variables, arch=arch, on_cpu=arch == CPU)
