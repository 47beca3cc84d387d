"""Attention as a function of a graph, in the layouts that its description has."""

from cutlass_gen.core.checks import one_of, whole_number
from cutlass_gen.core.errors import InputError
from cutlass_gen.core.sizes import exact_quotient
from cutlass_gen.graph import products, shapes
from cutlass_gen.graph.nodes import Node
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
) -> Value:
    """As `cg.Attention`, with sizes read from the shapes. Only a stacked tensor needs `heads`."""
    is_stacked = one_of("attention: layout", layout, ("bshd", "bhsd", "stacked")) == "stacked"
    is_packed = offsets_q is not None
    if (k is None, v is None) != (is_stacked, is_stacked):
        raise InputError("attention: takes q, k and v, or one tensor with layout='stacked'")
    if is_packed != (offsets_kv is not None) or (is_packed and layout == "bhsd"):
        raise InputError("attention: packed sequences need both offsets_q and offsets_kv, and a layout other than bhsd")
    if not is_packed and (seq_q, seq_kv) != (None, None):
        raise InputError("attention: seq_q and seq_kv bound packed sequences, so they need offsets")
    floats = nodes_of_one_type(*(tensor for tensor in (q, k, v, bias) if tensor is not None))
    nodes = _unstacked(floats[0], heads, kv_heads, head_dim) if is_stacked else floats[:3]
    if any(len(node.shape) != 4 - is_packed for node in nodes):
        found = ", ".join(shapes.text(node.shape) for node in nodes)
        raise InputError(f"attention: q, k and v need {4 - is_packed} axes, and have shapes {found}")
    if is_packed:
        nodes = [shapes.reshape(node, (1, *node.shape)) for node in nodes]
    elif layout == "bhsd":
        nodes = [shapes.swap_axes(node, 1, 2) for node in nodes]
    shown = (nodes[0].shape[2], *nodes[1].shape[2:])
    for name, given, found in zip(("heads", "kv_heads", "head_dim"), (heads, kv_heads, head_dim), shown, strict=True):
        if given not in (None, found):
            raise InputError(f"attention: {name} is {given}, but the shapes have {found}")

    indices = {"lengths_kv": lengths_kv, "offsets_kv": offsets_kv, "offsets_q": offsets_q}
    others = {} if bias is None else {"bias": floats[-1]}
    others |= {name: node_of(tensor) for name, tensor in indices.items() if tensor is not None}
    queries = nodes[0].shape[1] if seq_q is None else shapes.read_extent("attention: seq_q", seq_q)
    keys = nodes[1].shape[1] if seq_kv is None else shapes.read_extent("attention: seq_kv", seq_kv)
    longest = (queries, keys) if is_packed else None
    if causal is True and is_packed and others["offsets_q"] is others["offsets_kv"] and lengths_kv is None:
        causal = "top_left"  # Each sequence has as many keys as queries.
    node = products.attend(nodes[0], nodes[1], nodes[2], others, longest, scale=scale, causal=causal, window=window)
    describe(node)  # Its errors belong to this line.
    result = shapes.swap_axes(node, 1, 2) if layout == "bhsd" else shapes.squeeze(node, [0] * is_packed)
    return derived(result, q, k, v, bias, *indices.values())
