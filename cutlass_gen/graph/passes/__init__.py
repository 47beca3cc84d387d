"""Each pass is a function from graph to graph. `build` runs them in this order."""

from cutlass_gen.graph.graph import Graph, nodes_of, replaced, rewritten
from cutlass_gen.graph.nodes import Attend, Convolve, Softmax
from cutlass_gen.graph.passes import (
    arguments,
    attention,
    batch_norm,
    folding,
    fusion,
    gemm,
    heads,
    masks,
    merging,
    merging_described,
    rotations,
    routing,
    rules,
    sequence_first,
    spelled_attention,
    sums,
    transposes,
)


def simplify(graph: Graph) -> Graph:
    """Merges equal nodes, and recognises GELU where it is spelled out."""
    return rewritten(rewritten(graph, rules.merging_equals()), rules.recognise_gelu)


def _found_attention(graph: Graph, is_plain: bool) -> tuple[Graph, list[str]]:
    if not is_plain and any(isinstance(node, Softmax) for node in nodes_of(graph)):
        graph = heads.with_heads_apart(graph)
    replacements, warnings = spelled_attention.spelled_out(graph, prefers_bias=is_plain)
    return replaced(graph, replacements), warnings


def _rearranged(graph: Graph) -> Graph:
    """So that operations take on more of the work."""
    kinds = set(map(type, nodes_of(graph)))
    graph = rewritten(rewritten(graph, masks.recognising_masks()), rules.recognise_tanh_gelu)
    graph = sequence_first.with_batch_first(graph) if Attend in kinds else graph
    # With three axes and no convolution, it is that of a matrix.
    orders = [own for rank, own in transposes.CHANNELS_FIRST.items() if rank > 3 or Convolve in kinds]
    graph = rewritten(graph, transposes.carrying(orders, meets_others=True))
    return rewritten(graph, transposes.carrying([transposes.HEADS_FIRST] * (Attend in kinds), meets_others=False))


def _with_weights_prepared(graph: Graph, gated: bool) -> Graph:
    graph = replaced(graph, batch_norm.scaled_convolutions(graph))
    graph = replaced(graph, merging_described.merged_products(graph, gated))
    graph = rewritten(replaced(graph, merging.merged_products(graph, gated)), rules.merging_equals())
    return replaced(graph, folding.folded_work(graph))


def offload(graph: Graph, fuse: bool = True, *, gated: bool = True) -> Graph:
    """Turns products, convolutions and attention into tuned operations, with the work around them if `fuse`.

    With `gated`, two halves of a product that meet in an elementwise expression become one gated product.
    """
    return offloaded(graph, fuse, gated, is_plain=False)


def offloaded(graph: Graph, fuse: bool, gated: bool, is_plain: bool) -> Graph:
    """With `is_plain`, into the operations that the first release chose, which stored winners are for."""
    warnings: list[str] = []
    if fuse:
        graph, warnings = _found_attention(graph, is_plain)
        graph = graph if is_plain else _rearranged(graph)
        graph = _with_weights_prepared(graph, gated) if graph._weights else graph
    graph = rewritten(graph, attention.offloaded)
    graph = replaced(graph, gemm.offloaded(graph, fuse, gated, is_plain))
    if fuse and graph._weights:
        graph = rewritten(graph, rules.merging_equals())
        graph = replaced(graph, folding.folded_copies(graph))
    named = [f"{graph.name}: {message}" for message in (*warnings, *attention.copied_pools(graph)) if fuse]
    graph._warnings = tuple(dict.fromkeys([*graph._warnings, *named]))
    return graph


def partition(graph: Graph, fuse: bool = True) -> Graph:
    """Puts every other node into a generated kernel: as many as fit, or without `fuse` one each."""
    if fuse:
        graph = rewritten(replaced(graph, sums.joined_sums(graph)), transposes.cancel_across_reshapes)
    fusing = (
        rules.spread_argmax,
        rotations.select_within_rows,
        routing.sort_by_counting,
        routing.unrolling_short_reductions(),
    )
    # A counting sort must stay in one kernel, so it comes after long reductions have been cut in two.
    expansions = (rules.merge_views, rules.expand_softmax, rules.spread_reduction, *fusing * fuse, routing.launch_sort)
    for rule in (*expansions, rules.merging_equals()):
        graph = rewritten(graph, rule)
    graph = fusion.fused(graph, fuse)
    return replaced(graph, arguments.numbers_as_arguments(graph))
