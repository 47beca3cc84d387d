"""Each pass is a function from graph to graph. `build` runs them in this order."""

from cutlass_gen.graph.graph import Graph, replaced, rewritten
from cutlass_gen.graph.passes import attention, fusion, gemm, rules, spelled_attention


def simplify(graph: Graph) -> Graph:
    """Merges equal nodes, and recognises GELU where it is spelled out."""
    return rewritten(rewritten(graph, rules.merging_equals()), rules.recognise_gelu)


def offload(graph: Graph, fuse: bool = True, *, gated: bool = True) -> Graph:
    """Turns products, convolutions and attention into tuned operations, with the work around them if `fuse`.

    With `gated`, two halves of a product that meet in an elementwise expression become one gated product.
    """
    warnings: list[str] = []
    if fuse:
        replacements, warnings = spelled_attention.spelled_out(graph)
        graph = replaced(graph, replacements)
    graph = rewritten(graph, attention.offloaded)
    graph = replaced(graph, gemm.offloaded(graph, fuse, gated))
    named = [f"{graph.name}: {message}" for message in (*warnings, *attention.copied_pools(graph)) if fuse]
    graph._warnings = tuple(dict.fromkeys([*graph._warnings, *named]))
    return graph


def partition(graph: Graph, fuse: bool = True) -> Graph:
    """Puts every other node into a generated kernel: as many as fit, or without `fuse` one each."""
    for rule in (rules.merge_views, rules.expand_softmax, rules.spread_reduction, rules.merging_equals()):
        graph = rewritten(graph, rule)
    return fusion.fused(graph, fuse)
