"""Attention as a function of a graph, in the layouts that its description has."""

from collections.abc import Mapping
from typing import Any

from cutlass_gen.core.checks import flag, one_of, whole_number
from cutlass_gen.core.errors import InputError
from cutlass_gen.core.sizes import Size, ceil_div, exact_quotient, expression
from cutlass_gen.core.tensor import FLOAT8, FLOAT32
from cutlass_gen.graph import products, shapes
from cutlass_gen.graph.nodes import LaunchOutput, Node
from cutlass_gen.graph.passes.attention import describe
from cutlass_gen.graph.value import Value, derived, node_of, nodes_of_one_type
from cutlass_gen.ops.attention.description import MAX_SIZE


def _unstacked(qkv: Node, heads: object, kv_heads: object, head_dim: int | None) -> list[Node]:
    count = whole_number("attention: heads", heads, 1, MAX_SIZE)
    kv_count = count if kv_heads is None else whole_number("attention: kv_heads", kv_heads, 1, count)
    total = qkv.shape[-1] if qkv.shape else 0
    width = exact_quotient(total, count + 2 * kv_count) if head_dim is None else head_dim
    if width is None:
        raise InputError(f"attention: the last axis of {shapes.text(qkv.shape)} does not divide among the heads")
    width = whole_number("attention: head_dim", width, 1, MAX_SIZE)
    parts = shapes.split(qkv, [count * width, (count + kv_count) * width], len(qkv.shape) - 1)
    counts = (count, kv_count, kv_count)
    return [shapes.reshape(part, (*part.shape[:-1], own, -1)) for part, own in zip(parts, counts, strict=True)]


def _check_choices(given: Mapping[str, object], layout: str) -> None:
    """Which arguments go together."""
    if ("k" in given, "v" in given) != (layout != "stacked",) * 2:
        raise InputError("attention: takes q, k and v, or one tensor with layout='stacked'")
    if "page_table" in given:
        if layout == "stacked":
            raise InputError("attention: layout: a paged cache is apart from q, so it cannot be stacked")
        if "lengths_kv" not in given or "offsets_kv" in given:
            raise InputError("attention: page_table needs lengths_kv, and takes no offsets_kv")
    elif "page_size" in given:
        raise InputError("attention: page_size needs page_table")
    elif ("offsets_q" in given) != ("offsets_kv" in given) or ("offsets_q" in given and layout == "bhsd"):
        raise InputError(
            "attention: packed sequences need both offsets_q and offsets_kv, and a layout other than bhsd, "
            "unless there is a page_table"
        )
    if "offsets_q" not in given and ("seq_q" in given or ("seq_kv" in given and "page_table" not in given)):
        raise InputError("attention: seq_q and seq_kv bound packed sequences, so they need offsets")


def _by_token(nodes: list[Node], layout: str, is_packed: bool, is_paged: bool) -> list[Node]:
    """q, k and v as [batch or pages, tokens, heads, width]."""
    ranks = [4 - is_packed, *[4 - (is_packed and not is_paged)] * 2]
    if [len(node.shape) for node in nodes] != ranks:
        found = ", ".join(shapes.text(node.shape) for node in nodes)
        wanted = ranks[0] if ranks[0] == ranks[1] else "3, 4 and 4"
        raise InputError(f"attention: q, k and v need {wanted} axes, and have shapes {found}")
    nodes = [shapes.swap_axes(node, 1, 2) if layout == "bhsd" and len(node.shape) == 4 else node for node in nodes]
    return [shapes.reshape(node, (1, *node.shape)) if len(node.shape) == 3 else node for node in nodes]


def _most_keys(k: Node, table: Node | None, seq_kv: object) -> Size:
    if table and len(table.shape) != 2:
        raise InputError(f"attention: page_table must have two axes, not shape {shapes.text(table.shape)}")
    most = k.shape[1] * (table.shape[1] if table else 1)
    keys = most if seq_kv is None else shapes.read_extent("attention: seq_kv", seq_kv)
    if table and keys != most:
        are_fixed = isinstance(keys, int) and isinstance(most, int) and most > 0
        if not (are_fixed and ceil_div(keys, k.shape[1]) == table.shape[1]):
            raise InputError(f"attention: seq_kv is {expression(keys)}, but page_table holds {expression(most)} keys")
    return keys


def attention(
    q: object,
    k: object = None,
    v: object = None,
    *,
    bias: object = None,
    scale: float | None = None,
    causal: str | bool = False,
    window: int | None = None,
    layout: str = "bshd",
    heads: int | None = None,
    kv_heads: int | None = None,
    head_dim: int | None = None,
    lengths_kv: object = None,
    offsets_q: object = None,
    offsets_kv: object = None,
    seq_q: object = None,
    seq_kv: object = None,
    page_table: object = None,
    page_size: int | None = None,
    k_scale: object = None,
    v_scale: object = None,
    score: str | None = None,
    operands: Mapping[str, object] | None = None,
    sinks: object = None,
    lse: bool = False,
) -> Any:
    """As `cg.Attention`, with sizes read from the shapes. Only a stacked tensor needs `heads`.

    Gives a value, or with `lse` the pair (out, lse).
    """
    is_stacked = one_of("attention: layout", layout, ("bshd", "bhsd", "stacked")) == "stacked"
    is_packed, is_paged = offsets_q is not None, page_table is not None
    tensors = {"q": q, "k": k, "v": v, "bias": bias, "k_scale": k_scale, "v_scale": v_scale, "sinks": sinks}
    tensors |= {"lengths_kv": lengths_kv, "offsets_kv": offsets_kv, "offsets_q": offsets_q, "page_table": page_table}
    sizes = {"seq_q": seq_q, "seq_kv": seq_kv, "page_size": page_size}
    _check_choices({name: given for name, given in (tensors | sizes).items() if given is not None}, layout)
    if not isinstance(operands := {} if operands is None else operands, Mapping):
        raise InputError(f"attention: operands: expected names and values such as {{'slope': value}}, got {operands!r}")
    if texts := [name for name, operand in operands.items() if isinstance(operand, str)]:
        raise InputError(f"attention: operands: {texts[0]} is its tensor in a graph, whose shape gives the axes")

    others = {name: node_of(tensor) for name, tensor in tensors.items() if tensor is not None}
    alike = [name for name in ("q", "k", "v", "bias") if name in others and others[name].dtype != FLOAT8]
    others |= zip(alike, nodes_of_one_type(*(tensors[name] for name in alike)), strict=True)
    nodes = _unstacked(others.pop("q"), heads, kv_heads, head_dim) if is_stacked else list(map(others.pop, "qkv"))
    nodes = _by_token(nodes, layout, is_packed, is_paged)
    stated = {"heads": heads, "page_size": page_size, "kv_heads": kv_heads, "head_dim": head_dim}
    for (name, given), found in zip(stated.items(), (nodes[0].shape[2], *nodes[1].shape[1:]), strict=True):
        if given not in (None, found):
            raise InputError(f"attention: {name} is {given}, but the shapes have {found}")

    queries = nodes[0].shape[1] if seq_q is None else shapes.read_extent("attention: seq_q", seq_q)
    longest = (queries, _most_keys(nodes[1], others.get("page_table"), seq_kv)) if is_packed or is_paged else None
    if causal is True and is_packed and others["offsets_q"] is others.get("offsets_kv") and lengths_kv is None:
        causal = "top_left"  # Each sequence has as many keys as queries.
    options = {"scale": scale, "causal": causal, "window": window, "score": score, "lse": flag("attention: lse", lse)}
    named = {name: node_of(operand) for name, operand in operands.items()}
    node = products.attend(nodes[0], nodes[1], nodes[2], others, named, longest, **options)
    describe(node)  # Its errors belong to this line.
    result = shapes.squeeze(node, [0]) if is_packed else shapes.swap_axes(node, 1, 2) if layout == "bhsd" else node
    out = derived(result, *tensors.values(), *operands.values())
    batch, tokens, count, _ = node.shape
    logs = LaunchOutput((node,), (count, tokens) if is_packed else (batch, count, tokens), FLOAT32, 1)
    return (out, Value(logs, out._owner)) if lse else out
