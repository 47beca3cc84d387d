"""Follows a functional graph of ATen operators through the table. Both front ends come through here."""

import operator
from collections import defaultdict
from typing import Any

import torch

from cutlass_gen import graph as G
from cutlass_gen.core.errors import InputError, listing
from cutlass_gen.graph import arithmetic, shapes
from cutlass_gen.graph.nodes import Input
from cutlass_gen.torch.aten.table import CONVERTERS, Out, typed
from cutlass_gen.torch.symbols import SYMBOLIC, Symbols, type_name

# They compute nothing. What they ask of sizes and types was settled in tracing, and a graph cannot stop for its data.
_CHECKS = {"_assert_tensor_metadata", "_assert_async", "sym_constrain_range", "sym_constrain_range_for_size"}


class _Unavailable(InputError):
    """An input could not be translated, which has been reported."""


def decompositions() -> Any:
    """PyTorch's own, of the operators that the table lacks."""
    found = torch.export.default_decompositions()
    for own in [own for own in found.keys() if str(own) in CONVERTERS]:  # noqa: SIM118
        del found[own]
    return found


def example(node: Any) -> Any:
    return node.meta.get("val")


def is_check(node: Any) -> bool:
    return str(node.target).removeprefix("aten.").partition(".")[0] in _CHECKS


def _arguments(node: Any) -> list[Any]:
    rest = node.target._schema.arguments[len(node.args) :]
    return [*node.args, *(node.kwargs.get(own.name, own.default_value) for own in rest)]


def _module_of(node: Any) -> str:
    path, kind = next(reversed(node.meta.get("nn_module_stack", {}).values()), ("", "the model"))
    kind = getattr(kind, "__name__", kind).rpartition(".")[2]
    path = path.removeprefix("L['self']").lstrip(".")  # As torch.compile spells it.
    return f"{path} ({kind})" if path else kind


def _is_rounded_on_purpose(node: Any) -> bool:
    """A conversion to a narrow float that goes straight back to a wide one."""
    if node.target != torch.ops.aten._to_copy.default:
        return False
    return any(getattr(example(user), "dtype", None) == torch.float32 for user in node.users)


def _keeps_every_element(as_strided: Any) -> bool:
    """PyTorch marks a result as channels-last by changing the strides of its axes of one element."""

    def layout(tensor: Any) -> list[str]:
        axes = zip(map(str, tensor.shape), tensor.stride(), strict=True)
        return [
            str(tensor.storage_offset()),
            *(extent if extent == "1" else f"{extent} {step}" for extent, step in axes),
        ]

    return layout(example(as_strided)) == layout(example(as_strided.args[0]))


class Translation:
    """After an operator that it cannot take, it goes on with a stand-in, so that one run finds them all."""

    def __init__(self, symbols: Symbols) -> None:
        self.values: dict[Any, Any] = {}
        self.problems: dict[Any, str] = {}  # By node.
        self._symbols = symbols

    def value_of(self, node: Any) -> Any:
        if isinstance(example(node), SYMBOLIC):
            return self._symbols.value(example(node))
        if node not in self.values:
            raise _Unavailable
        return self.values[node]

    def stand_in(self, tensor: Any) -> G.Value:
        dtype = arithmetic.read_dtype("dtype", type_name(tensor))
        return G.Value(Input((), self._symbols.shape(tensor), dtype, "unknown"), None)

    def add(self, node: Any) -> None:
        if is_check(node) or (isinstance(example(node), SYMBOLIC) and not hasattr(node.target, "_schema")):
            return
        try:
            self.values[node] = self._converted(node)
        except InputError as error:
            if not isinstance(error, _Unavailable):
                self.problems[node] = str(error)
            try:
                self.values[node] = torch.utils._pytree.tree_map_only(torch.Tensor, self.stand_in, example(node))
            except InputError:
                return

    def _converted(self, node: Any) -> Any:
        name = str(node.target)
        if node.target is operator.getitem:
            results, position = self.value_of(node.args[0]), node.args[1]
            if position >= len(results) and node.users:
                raise InputError(f"its result {position}, such as indices or statistics, is used")
            return self._as_expected(results[position], node) if position < len(results) else None
        if name.startswith(("aten.sym_", "aten._assert_scalar")):
            return self.value_of(node.args[0] if "assert" in name else node)
        if name == "aten.as_strided.default" and _keeps_every_element(node):
            return self.value_of(node.args[0])
        if name not in CONVERTERS:
            is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
            raise InputError("it draws random numbers; call eval() on the model" * is_random)
        first = example(node)[0] if isinstance(example(node), tuple | list) else example(node)
        given = torch.fx.node.map_arg(_arguments(node), self.value_of)
        out = Out(self._symbols.shape(first), type_name(first))
        if first is not example(node):
            return CONVERTERS[name](out, *given)
        return (
            G.full(out.shape, 0, out.dtype)
            if 0 in out.shape
            else self._as_expected(CONVERTERS[name](out, *given), node)
        )

    def _as_expected(self, value: G.Value, node: Any) -> G.Value:
        shape, dtype = self._symbols.shape(example(node)), type_name(example(node))
        if value.shape != shape:
            raise InputError(f"its result has the shape {shapes.text(shape)}, not {shapes.text(value.shape)}")
        return value.astype(dtype) if _is_rounded_on_purpose(node) else typed(value, dtype)


def described(problems: dict[Any, str]) -> list[str]:
    """A line for each operator and reason, with the modules that use it."""
    modules: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for node, reason in problems.items():
        target = node.args[0].target if node.target is operator.getitem else node.target
        name = str(target) if hasattr(target, "_schema") else getattr(target, "__name__", str(target))
        modules[name, reason][_module_of(node)] = None
    return [
        f"{name}, in {listing([*own], 200)}{': ' * bool(reason)}{reason}" for (name, reason), own in modules.items()
    ]
