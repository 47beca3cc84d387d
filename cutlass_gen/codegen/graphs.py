"""Renders a lowered graph: its kernels, and the C function that launches them from one workspace."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cutlass_gen.codegen.kernels import definitions
from cutlass_gen.codegen.operations import function_sources
from cutlass_gen.codegen.rendering import render
from cutlass_gen.codegen.source import Source, SourceFile, check_symbols, source_name
from cutlass_gen.codegen.variants import EntryPoint, compiled_archs
from cutlass_gen.core.arena import lay_out
from cutlass_gen.core.errors import InputError
from cutlass_gen.core.signature import WEIGHTS, WORKSPACE_ALIGNMENT, Signature
from cutlass_gen.core.sizes import Size, expression, round_up
from cutlass_gen.core.target import CPU, Arch, Feature
from cutlass_gen.core.tensor import FLOAT8, UINT8, Tensor
from cutlass_gen.graph.graph import Graph
from cutlass_gen.graph.kernels.program import SIZE_SUFFIX
from cutlass_gen.graph.kernels.schedule import Schedule
from cutlass_gen.graph.naming import buffer_names, step_names
from cutlass_gen.graph.nodes import ExternalCall, Fused, Node, Offloaded, Reduce, Scan, Sort, Top
from cutlass_gen.graph.plan import GraphPlan, Memory, PlannedStep, most_bytes, operations
from cutlass_gen.graph.printing import title
from cutlass_gen.graph.recipes import weights_of
from cutlass_gen.ops import FAMILIES
from cutlass_gen.ops.operation import Operation
from cutlass_gen.runtime.manifest import GraphExport, Step
from cutlass_gen.weights.layout import WeightsLayout

_MOST_TITLES = 12


class _Launch(NamedTuple):
    """One line of the C function."""

    step: Step
    arguments: list[str]


def _summary(kernel: Fused) -> str:
    titles = list(dict.fromkeys(title(node) for node in kernel.body if node.inputs)) or ["copy"]
    return ", ".join(titles[:_MOST_TITLES] + ["..."] * (len(titles) > _MOST_TITLES))


def _packed(nodes: Mapping[str, Node]) -> tuple[Tensor, ...]:
    return tuple(Tensor.packed(name, node.dtype, node.shape) for name, node in nodes.items())


class _Body:
    """The workspace holds the intermediates, then scratch memory that each step may use in turn."""

    def __init__(
        self,
        plan: GraphPlan,
        archs: Sequence[Arch],
        named: Mapping[Operation, Operation],
        entries: Sequence[EntryPoint],
        weight_offsets: Mapping[str, int],
    ) -> None:
        self._plan, self._arch, self._named, self._weight_offsets = plan, archs[0], named, weight_offsets
        self.pdl = {arch.has(Feature.PDL) for arch in compiled_archs(archs)}  # Both values, if it depends on the GPU.
        buffers = plan.lifetimes()
        arena = lay_out(*buffers.values())
        self._step_names = step_names(plan)
        self._buffer_names = buffer_names(plan, self._step_names)
        offsets = {self._buffer_names[memory]: arena.offsets[buffer.name] for memory, buffer in buffers.items()}
        self.buffers = {name: self._at("workspace", offset) for name, offset in offsets.items()}
        self.calls = [step.node for step in plan.steps if isinstance(step.node, ExternalCall)]
        needs = [0, *(entry.workspace_size for entry in entries), *(most_bytes(call.workspace) for call in self.calls)]
        start = round_up(arena.size, WORKSPACE_ALIGNMENT) if max(needs) else arena.size
        self._scratch = [self._at("workspace", start) if max(needs) else "nullptr", str(max(needs))]
        self.workspace_size = start + max(needs)
        self.constants: dict[Memory, str] = {}
        self.kernels: dict[str, str] = {}  # From text to namespace.
        self._names: dict[Schedule, str] = {}
        self.launches = list(map(self._launch, plan.steps))

    @staticmethod
    def _at(base: str, offset: Size) -> str:
        return base if offset == 0 else f"_cg::at({base}, {expression(offset)})"

    def _address(self, memory: Memory, offset: Size = 0) -> str:
        if memory.data is not None:
            return self._at(self.constants.setdefault(memory, f"_constant{len(self.constants)}"), offset)
        if memory.parameter and memory.parameter in self._weight_offsets:
            return self._at(WEIGHTS, self._weight_offsets[memory.parameter] + offset)
        if memory.bytes == 0 and not memory.parameter and memory not in self._buffer_names:  # Nothing wrote it.
            return "nullptr"
        return self._at(memory.parameter or self._buffer_names[memory], offset)

    def _kernel_name(self, kernel: Fused, summary: str, step_name: str) -> str:
        """Groups that differ may still have the same text."""
        if (own := self._plan.schedules[kernel]) not in self._names:
            variables = {"kernel": kernel, "schedule": own, "suffix": SIZE_SUFFIX, "summary": summary, "pdl": self.pdl}
            text = render("graph/kernel.cuh.j2", self._arch, **variables)
            self._names[own] = self.kernels.setdefault(text, step_name)
        return self._names[own]

    def _launch(self, step: PlannedStep) -> _Launch:
        node, offsets, scratch = step.node, [0] * len(step.reads), self._scratch
        if isinstance(node, Sort):
            kind, function, summary, sizes = "argsort", node.function, "a stable sort of each row", node.sizes
        elif isinstance(node, ExternalCall):
            kind, function, summary, sizes = "call", node.function, "a function of your own", node.sizes
        elif isinstance(node, Offloaded):
            kind, function, summary, sizes = node.op.kind, self._named[node.op].name, node.op.summary, node.sizes
            offsets = [each.dtype.bytes_for(offset) for offset, each in zip(node.offsets, node.inputs, strict=True)]
        else:
            kind, summary, sizes, scratch = "fused", _summary(node), self._plan.schedules[node].dims, []
            function = self._kernel_name(node, summary, self._step_names[step])
        tensors = [*map(self._address, step.reads, offsets), *map(self._address, step.writes)]
        arguments = [*tensors, *map(expression, sizes), *scratch, *["stream"] * (self._arch != CPU)]
        return _Launch(Step(kind, function, summary), arguments)


def _distinct_calls(calls: Sequence[ExternalCall]) -> dict[str, ExternalCall]:
    by_name = {call.function: call for call in calls}
    for call in calls:
        other = by_name[call.function]
        if any(len(getattr(call, part)) != len(getattr(other, part)) for part in ("inputs", "types", "sizes")):
            raise InputError(f"call: {call.function} is called with different numbers of inputs, outputs or sizes")
    return by_name


def _headers(plan: GraphPlan, body: _Body, arch: Arch) -> list[str]:
    """Only those that it uses, which keeps its source short."""
    nodes = [node for step in plan.steps for node in (step.node.body if isinstance(step.node, Fused) else [step.node])]
    is_needed = {
        "checks": True,
        "graph": bool(body.kernels),
        "cpu_floats" if arch == CPU else "variants" if len(body.pdl) > 1 else "launch": True,
        "integers": any(node.dtype.is_integer for node in nodes),
        "extremes": any(isinstance(node, Reduce) and node.name != "sum" for node in nodes),
        "cumsum": any(isinstance(node, Scan) for node in nodes),
        "order" if arch == CPU else "sort": any(isinstance(node, Sort | Top) for node in nodes),
        "float8": any(node.dtype == FLOAT8 for node in nodes),
    }
    return [name for name in is_needed if is_needed[name]]


def _in_c(signature: Signature, layout: WeightsLayout | None) -> Signature:
    """There, the weights are one more tensor."""
    if layout is None:
        return signature
    inputs = (Tensor.packed(WEIGHTS, UINT8, (layout.size,)), *signature.inputs)
    return dataclasses.replace(signature, inputs=inputs, updated=(*signature.updated, *[WEIGHTS] * layout.is_written))


def graph_source(module: str, graph: Graph, archs: Sequence[Arch], entries: Sequence[EntryPoint]) -> Source:
    """`entries` are the graph's operations, except on the CPU, which has one way to run each."""
    # Its fused kernels are the same on every GPU.
    arch = min((own.on_any_later_gpu for own in compiled_archs(archs)), key=lambda own: own.shared_memory)
    plan, named = GraphPlan(graph, arch), operations(graph)
    layout, checkpoint = weights_of(graph, plan.weights) if graph._weights else (None, None)
    body = _Body(plan, archs, named, entries, layout.offsets if layout else {})
    calls = _distinct_calls([call for call in body.calls if not isinstance(call, Sort)])
    check_symbols(module, [graph.name, *calls, *(op.name for op in named.values())], bool(layout))
    given = graph._given
    described = Signature(
        graph.name,
        _packed(graph._inputs),
        _packed({name: node for name, node in graph._results.items() if name not in given}),
        tuple(graph._dims.values()),
        by_position=len(graph._inputs),
        updated=tuple(name for name in graph._inputs if name in graph._results),
        takes_weights=bool(layout),
    )
    export = GraphExport(described, body.workspace_size, tuple(launch.step for launch in body.launches))
    programs = (program for schedule in plan.schedules.values() for program in schedule.programs)
    used = dict.fromkeys(key for program in programs for key in program.functions)
    on_cpu = {op: FAMILIES[op.family].cpu_header for op in named.values() if arch == CPU}
    file_name = source_name(graph.name, arch)
    shared = {"module": module, "archs": archs, "graph": _in_c(described, layout), "export": export}
    shared |= {"calls": calls, "weights": layout, "conditions": graph._conditions}
    code = render(
        "graph/file.cu.j2",
        arch,
        **shared,
        file_name=file_name,
        real_functions=[function for function, is_float in used if is_float],
        whole_functions=[function for function, is_float in used if not is_float],
        headers=_headers(plan, body, arch),
        ops=list(named.values()),
        definitions={op: definitions(f"{op.name}_kernels", op, CPU, {}, header) for op, header in on_cpu.items()},
        pdl=body.pdl,
        buffers=body.buffers,
        kernels=body.kernels,
        constants=list(body.constants),
        launches=body.launches,
    )
    files = function_sources(module, entries, exported=False) | {file_name: SourceFile(code, has_device_code=True)}
    header = render("graph/header.h.j2", arch, **shared)
    return Source(module, archs, files, header, [export], layout, checkpoint)
