"""Turns a graph's launches into the calls of its C function, and renders the kernels that those need."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cutlass_gen.codegen.kernels import operation_text
from cutlass_gen.codegen.rendering import render
from cutlass_gen.core.arena import lay_out
from cutlass_gen.core.names import symbol_of
from cutlass_gen.core.signature import WEIGHTS, WORKSPACE_ALIGNMENT
from cutlass_gen.core.sizes import Size, expression, round_up
from cutlass_gen.core.target import CPU, Arch
from cutlass_gen.graph.kernels import streaming
from cutlass_gen.graph.kernels.program import SIZE_SUFFIX, literal
from cutlass_gen.graph.kernels.schedule import Schedule
from cutlass_gen.graph.naming import buffer_names, step_names
from cutlass_gen.graph.nodes import ExternalCall, Fused, Offloaded, Sort
from cutlass_gen.graph.plan import GraphPlan, most_bytes
from cutlass_gen.graph.printing import title
from cutlass_gen.graph.steps import Memory, PlannedLaunch, PlannedStep, StreamedLaunch
from cutlass_gen.ops.operation import Operation
from cutlass_gen.runtime.manifest import Step

_MOST_TITLES = 12
_MOST_SMALL_WEIGHTS, _SMALL_BYTES = 4, 2**17


class CallLine(NamedTuple):
    """One line of the C function."""

    step: Step
    callee: str
    arguments: list[str]


def _summary(step: PlannedStep) -> str:
    if isinstance(step.node, Offloaded):
        return step.node.op.summary
    assert isinstance(step.node, Fused)
    titles = list(dict.fromkeys(title(node) for node in step.node.body if node.inputs)) or ["copy"]
    return ", ".join(titles[:_MOST_TITLES] + ["..."] * (len(titles) > _MOST_TITLES))


def _braced(items: Sequence[str]) -> str:
    return f"{{{', '.join(items)}}}"


def _at(base: str, offset: Size) -> str:
    return base if offset == 0 else f"_cg::at({base}, {expression(offset)})"


class SharedParts:
    """What all graphs of a module have in common."""

    def __init__(
        self,
        arch: Arch,
        named: Mapping[Operation, Operation],
        scratch_bytes: Mapping[str, int],
        weight_offsets: Mapping[str, int],
    ) -> None:
        self.arch, self.named, self.scratch_bytes, self.weight_offsets = arch, named, scratch_bytes, weight_offsets
        self.kernels: dict[tuple[str, str], str] = {}  # From a summary and the body of a struct, to its name.
        self.constants: dict[bytes, int] = {}
        self.name_uses = Counter[str]()
        self._fused: dict[Schedule, str] = {}

    def fused_name(self, step: PlannedStep, schedule: Schedule, name: str) -> str:
        """Groups that differ may still have the same text."""
        if schedule not in self._fused:
            text = render("graph/kernel.cuh.j2", self.arch, kernel=step.node, schedule=schedule, suffix=SIZE_SUFFIX)
            self._fused[schedule] = self.kernels.setdefault((_summary(step), text), name)
        return self._fused[schedule]


class GraphCalls:
    """The workspace holds the intermediates, then scratch memory that each step may use in turn."""

    def __init__(self, plan: GraphPlan, shared: SharedParts) -> None:
        self._plan, self._shared = plan, shared
        self._stream = ["stream"] * (shared.arch != CPU)
        buffers = plan.lifetimes()
        arena = lay_out(*buffers.values())
        self._step_names = step_names(plan, shared.name_uses)
        self._buffer_names = buffer_names(plan, self._step_names)
        offsets = {self._buffer_names[memory]: arena.offsets[buffer.name] for memory, buffer in buffers.items()}
        self.buffers = {name: _at("workspace", offset) for name, offset in offsets.items()}
        scratch = max(map(self._scratch_bytes, plan.steps), default=0)
        start = round_up(arena.size, WORKSPACE_ALIGNMENT) if scratch else arena.size
        self._scratch = [_at("workspace", start) if scratch else "nullptr", str(scratch)]
        self.workspace_size = start + scratch
        self.constants: set[int] = set()
        self.calls: list[CallLine] = []
        self.calls += map(self._call, plan.launches)

    def _scratch_bytes(self, step: PlannedStep) -> int:
        if type(step.node) is Offloaded:
            return self._shared.scratch_bytes.get(self._shared.named[step.node.op].name, 0)
        return most_bytes(step.node.workspace) if isinstance(step.node, ExternalCall) else 0

    def _is_fixed(self, memory: Memory) -> bool:
        return memory.data is not None or memory.parameter in self._plan.weights

    def _address(self, memory: Memory, offset: Size = 0) -> str:
        if memory.data is not None:
            self.constants.add(index := self._shared.constants.setdefault(memory.data, len(self._shared.constants)))
            return _at(f"_constant{index}", offset)
        if memory.parameter and memory.parameter in self._plan.weights:
            return _at(WEIGHTS, self._shared.weight_offsets[memory.parameter] + offset)
        if memory.bytes == 0 and not memory.parameter and memory not in self._buffer_names:  # Nothing wrote it.
            return "nullptr"
        return _at(memory.parameter or self._buffer_names[memory], offset)

    def _tensors(self, step: PlannedStep) -> list[str]:
        node, offsets = step.node, [0] * len(step.reads)
        if isinstance(node, Offloaded):
            offsets = [each.dtype.bytes_for(offset) for offset, each in zip(node.offsets, node.inputs, strict=True)]
        return [*map(self._address, step.reads, offsets), *map(self._address, step.writes)]

    def _typed_tensors(self, step: PlannedStep) -> list[str]:
        return [f"_data({address})" for address in self._tensors(step)]

    def _fused(self, step: PlannedStep, schedule: Schedule | None = None) -> tuple[str, str]:
        """The name of its struct, and one of those with its tensors and sizes."""
        schedule = schedule or self._plan.schedules[step.node]
        name = self._shared.fused_name(step, schedule, self._step_names[step])
        sizes = [f"uint{64 if schedule.is_64_bit else 32}_t({dim.name})" for dim in schedule.dims]
        assert isinstance(step.node, Fused)
        members = [*self._typed_tensors(step), *map(literal, step.node.arguments), *sizes]
        return name, f"_graph::{name}{_braced(members)}"

    def _streamed(self, launch: StreamedLaunch) -> CallLine:
        product, prologue = launch.product, launch.prologue
        assert isinstance(product.node, Offloaded)
        guests = {prologue.step: self._fused(prologue.step, prologue.schedule)} if prologue else {}
        guests |= {own.step: self._fused(own.step) for own in launch.followers}
        op, summary = launch.streaming.op, "; ".join(map(_summary, launch.steps))
        variables = vars(launch) | {"names": {step: name for step, (name, _) in guests.items()}}
        variables |= {"operation": operation_text(op, self._shared.arch), "threads": streaming.THREADS}
        text = render("graph/streamed.cuh.j2", self._shared.arch, **variables)
        name = self._shared.kernels.setdefault((summary, text), self._step_names[product])
        streamed = {own.name: product.reads[op.inputs.index(own)] for own in (op.inputs[1], *op.side_inputs)}
        read = dict.fromkeys(own for step in launch.steps for own in step.reads if own not in streamed.values())
        small = [own for own in read if self._is_fixed(own) and own.bytes <= _SMALL_BYTES][:_MOST_SMALL_WEIGHTS]
        # Weights may be read early only after a kernel of ours, which has itself waited for whatever wrote them.
        follows_ours = self.calls and self.calls[-1].step.kind != "call"
        arguments = [
            "_start" if follows_ours else "_cg::Start::kInOrder",
            "stream",
            _braced(self._typed_tensors(product)),
        ]
        arguments.append(expression(product.node.sizes[0] if product.node.sizes else op.sizes["m"]))
        arguments.append(_braced([_braced([_braced([self._address(own), str(own.bytes)]) for own in small])]))
        arguments += ["{}"] * (not prologue) + [_braced([value]) for _, value in guests.values()]
        return CallLine(Step("streamed", name, summary), f"_cg::StreamedGemm<_graph::{name}>::launch", arguments)

    def _call(self, launch: PlannedLaunch) -> CallLine:
        if isinstance(launch, StreamedLaunch):
            return self._streamed(launch)
        if isinstance(node := launch.steps[0].node, Fused):
            names, values = zip(*map(self._fused, launch.steps), strict=True)
            step = Step("fused", "+".join(names), "; ".join(map(_summary, launch.steps)))
            return CallLine(step, "_cg::launch_fused", [*["_start"] * len(self._stream), *self._stream, *values])
        if isinstance(node, Offloaded):
            step = Step(node.op.kind, self._shared.named[node.op].name, node.op.summary)
        elif isinstance(node, Sort):
            step = Step("argsort", node.function, "a stable sort of each row")
        else:
            step = Step("call", node.function, "a function of your own")
        arguments = [*self._tensors(launch.steps[0]), *map(expression, node.sizes), *self._scratch, *self._stream]
        return CallLine(
            step, f"_cg::{step.kernel}" if isinstance(node, Sort) else f"::{symbol_of(step.kernel)}", arguments
        )
