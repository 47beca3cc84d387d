"""A graph as text, one node a line."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

from cutlass_gen.core.sizes import Dim, Symbolic, expression
from cutlass_gen.graph import nodes
from cutlass_gen.graph.nodes import Node
from cutlass_gen.graph.shapes import text


def _type(node: Node) -> str:
    return node.dtype.name + text(node.shape)


def _detail(value: object) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(_detail, value))})"
    return expression(value) if isinstance(value, Symbolic) else str(value)


def title(node: Node) -> str:
    match node:
        case nodes.Apply():
            return node.function.name
        case nodes.Reduce():
            return node.name
        case nodes.Offloaded():
            return node.op.kind
        case nodes.IndexCopy():
            return "index_copy"
        case nodes.Sort():
            return "argsort"
        case nodes.ExternalCall():
            return f"call {node.function}"
    return type(node).__name__.lower()


def weights_in(folded: nodes.Folded) -> list[str]:
    return [node.name for node in nodes.in_order([folded], nodes.made_from) if isinstance(node, nodes.Weight)]


def _notes(node: Node) -> list[str]:
    match node:
        case nodes.Apply() | nodes.Constant() | nodes.Fused():
            return []
        case nodes.Folded():
            return weights_in(node)
        case nodes.Offloaded():
            offsets = [f"offsets={_detail(node.offsets)}"] * any(offset != 0 for offset in node.offsets)
            return [*offsets, node.op.summary]
    hidden = ("name", "function", "types", *["lse"] * (isinstance(node, nodes.Attend) and not node.lse))
    shown = {name: value for name, value in node.details.items() if name not in hidden and value not in (None, ())}
    return [f"{name}={_detail(value)}" for name, value in shown.items()]


def _lines(roots: Sequence[Node], names: dict[Node, str], numbers: Iterator[int], indent: str) -> Iterator[str]:
    """Also fills in `names`. Those of values start with %, which no parameter's can."""
    for node in nodes.in_order(roots):
        if isinstance(node, nodes.Input):
            names.setdefault(node, node.name)
        elif isinstance(node, nodes.Number):
            names[node] = _detail(node.value)
        elif isinstance(node, nodes.LaunchOutput):
            names[node] = f"{names[node.inputs[0]]}.{node.position}"
        else:
            names[node], arguments = f"%{next(numbers)}", [names[each] for each in node.inputs]
            head = names[node] if isinstance(node, nodes.Launch) else f"{names[node]}: {_type(node)}"
            line = f"{indent}{head} = {title(node)}({', '.join([*arguments, *_notes(node)])})"
            yield line + ":" * isinstance(node, nodes.Fused)
            if isinstance(node, nodes.Fused):
                names.update(zip(node.parameters, arguments, strict=True))
                yield from _lines(node.results, names, numbers, indent + "    ")
                yield f"{indent}    store {', '.join(names[result] for result in node.results)}"


def listing(name: str, inputs: Mapping[str, nodes.Input], dims: Iterable[Dim], results: Mapping[str, Node]) -> str:
    lines = [f"graph {name}({', '.join(map(str, dims))}):"]
    lines += (f"    {'writable ' * node.writable}{title(node)} {key}: {_type(node)}" for key, node in inputs.items())
    names: dict[Node, str] = {}
    lines += _lines(list(results.values()), names, itertools.count(1), "    ")
    for key, node in results.items():
        lines.append(f"    {'update' if key in inputs else 'output'} {key}: {_type(node)} = {names[node]}")
    return "\n".join(lines)
