"""Renders lowered graphs: their kernels, and for each the C function that launches those from one workspace."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from cutlass_gen.codegen.graph_calls import CallLine, GraphCalls, SharedParts
from cutlass_gen.codegen.kernels import definitions
from cutlass_gen.codegen.operations import function_sources
from cutlass_gen.codegen.rendering import render
from cutlass_gen.codegen.source import Source, SourceFile, check_symbols, source_name
from cutlass_gen.codegen.variants import EntryPoint, compiled_archs
from cutlass_gen.core.errors import InputError
from cutlass_gen.core.signature import WEIGHTS, Signature
from cutlass_gen.core.target import CPU, Arch, Feature
from cutlass_gen.core.tensor import FLOAT8, UINT8, Tensor
from cutlass_gen.graph.graph import Graph
from cutlass_gen.graph.lowering import common_arch, operations
from cutlass_gen.graph.nodes import ExternalCall, Fused, Node, Reduce, Scan, Sort, Streamed, Top
from cutlass_gen.graph.plan import GraphPlan
from cutlass_gen.graph.recipes import weights_of
from cutlass_gen.ops import FAMILIES
from cutlass_gen.runtime.manifest import GraphExport
from cutlass_gen.weights.layout import WeightsLayout


class _GraphFunction(NamedTuple):
    export: GraphExport
    signature: Signature  # As in C, where the weights are one more tensor.
    conditions: Sequence[str]
    constants: list[int]
    buffers: Mapping[str, str]
    calls: list[CallLine]


def _packed(nodes: Mapping[str, Node]) -> tuple[Tensor, ...]:
    return tuple(Tensor.packed(name, node.dtype, node.shape) for name, node in nodes.items())


def _function(graph: Graph, body: GraphCalls, layout: WeightsLayout | None) -> _GraphFunction:
    given = graph._given
    in_c = signature = Signature(
        graph.name,
        _packed(graph._inputs),
        _packed({name: node for name, node in graph._results.items() if name not in given}),
        tuple(graph._dims.values()),
        by_position=len(graph._inputs),
        updated=tuple(name for name in graph._inputs if name in graph._results),
        takes_weights=bool(graph._weights),
    )
    if layout and graph._weights:
        inputs = (Tensor.packed(WEIGHTS, UINT8, (layout.size,)), *signature.inputs)
        in_c = dataclasses.replace(in_c, inputs=inputs, updated=(*in_c.updated, *[WEIGHTS] * graph._updates_weights))
    export = GraphExport(signature, body.workspace_size, tuple(call.step for call in body.calls))
    return _GraphFunction(export, in_c, graph._conditions, sorted(body.constants), body.buffers, body.calls)


def _distinct_calls(launched: Iterable[Node]) -> dict[str, ExternalCall]:
    calls = [node for node in launched if type(node) is ExternalCall]
    by_name = {call.function: call for call in calls}
    for call in calls:
        other = by_name[call.function]
        if any(len(getattr(call, part)) != len(getattr(other, part)) for part in ("inputs", "types", "sizes")):
            raise InputError(f"call: {call.function} is called with different numbers of inputs, outputs or sizes")
    return by_name


def _headers(launched: Sequence[Node], arch: Arch, asks_for_pdl: bool) -> list[str]:
    """Only those that it uses, which keeps its source short."""
    nodes = [own for node in launched for own in (node.body if isinstance(node, Fused) else [node])]
    is_needed = {
        "checks": True,
        "fused_cpu" if arch == CPU else "fused": True,
        "variants": asks_for_pdl,
        "integers": any(node.dtype.is_integer for node in nodes),
        "extremes": any(isinstance(node, Reduce) and node.name != "sum" for node in nodes),
        "cumsum": any(isinstance(node, Scan) for node in nodes),
        "order" if arch == CPU else "sort": any(isinstance(node, Sort | Top) for node in nodes),
        "float8": any(node.dtype == FLOAT8 for node in nodes),
        "gemm_streamed": any(isinstance(node, Streamed) for node in nodes),
        "gemm_streamed_int4": any(isinstance(node, Streamed) and node.inputs[1].dtype == UINT8 for node in nodes),
    }
    return [name for name in is_needed if is_needed[name]]


def graph_source(module: str, graphs: Sequence[Graph], archs: Sequence[Arch], entries: Sequence[EntryPoint]) -> Source:
    """`entries` are the graphs' operations, except on the CPU, which has one way to run each."""
    arch, named = CPU if CPU in archs else common_arch(compiled_archs(archs)), operations(*graphs)
    plans = [GraphPlan(graph, arch) for graph in graphs]
    stored = {name: node for plan in plans for name, node in plan.weights.items()}
    layout, checkpoint = weights_of(graphs, stored) if any(graph._weights for graph in graphs) else (None, None)
    scratch_bytes = {entry.op.name: entry.workspace_size for entry in entries}
    parts = SharedParts(arch, named, scratch_bytes, layout.offsets if layout else {})
    functions = [_function(graph, GraphCalls(plan, parts), layout) for graph, plan in zip(graphs, plans, strict=True)]
    launched = [step.node for plan in plans for step in plan.steps]
    calls = _distinct_calls(launched)
    check_symbols(module, [*(own.name for own in graphs), *calls, *(op.name for op in named.values())], bool(layout))
    programs = (program for plan in plans for schedule in plan.schedules.values() for program in schedule.programs)
    used = dict.fromkeys(key for program in programs for key in program.functions)
    on_cpu = {op: FAMILIES[op.family].cpu_header for op in named.values() if arch == CPU}
    pdl = {own.has(Feature.PDL) for own in compiled_archs(archs)}  # Both values, if it depends on the GPU.
    file_name = source_name(graphs[0].name if len(graphs) == 1 else module, arch)
    shared = {"module": module, "archs": archs, "graphs": functions, "calls": calls, "weights": layout}
    code = render(
        "graph/file.cu.j2",
        arch,
        **shared,
        file_name=file_name,
        real_functions=[function for function, is_float in used if is_float],
        whole_functions=[function for function, is_float in used if not is_float],
        headers=_headers(launched, arch, len(pdl) > 1),
        ops=list(named.values()),
        definitions={op: definitions(f"{op.name}_kernels", op, CPU, {}, header) for op, header in on_cpu.items()},
        pdl=pdl,
        kernels=parts.kernels,
        constants=list(parts.constants),
    )
    files = function_sources(module, entries, exported=False)
    if file_name in files:
        raise InputError(f"name: {module} is also the name of one of the module's operations")
    files[file_name] = SourceFile(code, has_device_code=True)
    header = render("graph/header.h.j2", arch, **shared)
    return Source(module, archs, files, header, [own.export for own in functions], layout, checkpoint)
