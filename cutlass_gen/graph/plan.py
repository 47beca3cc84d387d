"""Puts a partitioned graph's launches in order, and gives each stored value its memory."""

import math
from collections import defaultdict

from cutlass_gen.core.arena import Buffer
from cutlass_gen.core.errors import InputError
from cutlass_gen.core.signature import WORKSPACE_ALIGNMENT
from cutlass_gen.core.sizes import Size, bounds, dims_in
from cutlass_gen.core.target import Arch
from cutlass_gen.graph import launches
from cutlass_gen.graph.graph import Graph
from cutlass_gen.graph.kernels.schedule import Schedule, schedule
from cutlass_gen.graph.nodes import Constant, ExternalCall, Folded, Fused, Input, LaunchOutput, Node, Offloaded, Weight
from cutlass_gen.graph.overwriting import Overwriting
from cutlass_gen.graph.passes.fusion import copy_kernel
from cutlass_gen.graph.recipes import stored_name
from cutlass_gen.graph.steps import Memory, PlainLaunch, PlannedLaunch, PlannedStep


def most_bytes(size: Size) -> int:
    if (most := bounds(size)[1]) == math.inf:
        names = ", ".join(dim.name for dim in dims_in(size) if dim.high is None)
        raise InputError(f"{names}: the graph's workspace grows with it; give a range such as 1..8192, not ?")
    if most > 2**62:
        raise InputError("shape: a value of the graph exceeds 64-bit addresses")
    return int(most)


def _written_bytes(node: Fused | Offloaded | ExternalCall) -> list[Size]:
    if isinstance(node, Fused):
        return [each.dtype.bytes_for(each.size) for each in node.results]
    return [dtype.bytes_for(math.prod(shape)) for shape, dtype in node.types]


class GraphPlan:
    def __init__(self, graph: Graph, arch: Arch) -> None:
        self.steps: list[PlannedStep] = []
        self.schedules: dict[Node, Schedule] = {}
        self.weights: dict[str, Node] = {}  # Those that it needs, by their names in the file.
        self._arch = arch
        self._distinct: dict[object, Schedule] = {}
        self._memory: dict[Node, Memory] = {}
        self._made_by: dict[Node | Memory, PlannedStep] = {}
        self._read_by: dict[Memory, list[PlannedStep]] = defaultdict(list)
        self._order: dict[PlannedStep, int] = {}
        updated = (weight for name, weight in graph._weights.items() if name in graph._results)
        self._overwriting = Overwriting(graph)
        for node in (*graph._inputs.values(), *updated, *self._overwriting.order):
            self._add(node)
        self._deliver(graph)
        self.launches: list[PlannedLaunch] = [PlainLaunch((step,)) for step in self.steps]
        if graph._joins_launches:
            self.launches = launches.joined(self.steps, self.schedules, self._read_by, arch)

    def _memory_of(self, node: Node) -> Memory:
        return self._memory[node.without_reshapes()]

    def _add(self, node: Node) -> None:
        match node:
            case Input():
                self._memory.setdefault(node, Memory(node.dtype.bytes_for(node.size), parameter=node.name))
                self.weights |= {node.name: node} if isinstance(node, Weight) else {}
            case Folded():
                self.weights[name := stored_name(node)] = node
                self._memory[node] = Memory(node.dtype.bytes_for(node.size), parameter=name)
            case Constant():
                self._memory[node] = Memory(len(node.data), data=node.data)
            case LaunchOutput():
                self._memory[node] = self._made_by[node.inputs[0]].writes[node.position]
            case Fused() | Offloaded() | ExternalCall():
                reads, writes = list(map(self._memory_of, node.inputs)), list(map(Memory, _written_bytes(node)))
                if isinstance(node, Fused):
                    for result, place in node.overwritten.items():
                        reads[place] = writes[result] = self._to_overwrite(node, place, reads[place])
                self._memory[node] = writes[0]
                self._append(PlannedStep(node, reads, writes))

    def _to_overwrite(self, kernel: Fused, place: int, old: Memory) -> Memory:
        is_safe = self._overwriting.is_safe(kernel, place, is_intermediate=old.parameter is None and old.data is None)
        return old if is_safe else self._copy(kernel.inputs[place], old, None)

    def _append(self, step: PlannedStep) -> None:
        for made in (step.node, *step.writes):
            self._made_by.setdefault(made, step)
        if isinstance(step.node, ExternalCall) or any(memory.bytes != 0 for memory in step.writes):
            if isinstance(step.node, Fused):
                self.schedules[step.node] = self._schedule(step.node)
            for memory in step.reads:
                self._read_by[memory].append(step)
            self._order[step] = len(self.steps)
            self.steps.append(step)

    def _schedule(self, kernel: Fused) -> Schedule:
        """Equal groups get the same one, and so one kernel."""
        if (key := kernel.structure()) not in self._distinct:
            self._distinct[key] = schedule(kernel, self._arch)
        return self._distinct[key]

    def _may_overwrite(self, old: Memory, new: Memory) -> bool:
        writer = self._made_by[new]
        if any(self._order[reader] > self._order[writer] for reader in self._read_by[old]):
            return False
        node, reading = writer.node, [index for index, memory in enumerate(writer.reads) if memory is old]
        if isinstance(node, Fused):
            return all(self.schedules[node].overwrites_safely(writer.writes.index(new), index) for index in reading)
        if isinstance(node, Offloaded):
            return all(node.op.may_be_out(node.op.tensors[index]) and node.offsets[index] == 0 for index in reading)
        return not reading

    def _copy(self, node: Node, source: Memory, parameter: str | None) -> Memory:
        self._append(PlannedStep(copy_kernel(node), [source], [Memory(source.bytes, parameter)]))
        return self.steps[-1].writes[0]

    def _deliver(self, graph: Graph) -> None:
        """A result is computed straight into the caller's memory where that is safe, and otherwise copied last."""
        sources = {name: self._memory_of(node) for name, node in graph._results.items()}
        sources = {name: memory for name, memory in sources.items() if memory.bytes != 0 and memory.parameter != name}
        updated = {name: self._memory[node] for name, node in graph._given.items() if name in sources}
        for name, source in sources.items():
            if source in updated.values():  # An update is about to replace it.
                sources[name] = self._copy(graph._results[name], source, None)
        for name in sorted(sources, key=updated.__contains__):
            source, is_free = sources[name], sources[name].parameter is None and sources[name].data is None
            if is_free and (name not in updated or self._may_overwrite(updated[name], source)):
                source.parameter = name
            else:
                self._copy(graph._results[name], source, name)

    def lifetimes(self) -> dict[Memory, Buffer]:
        """Of the intermediates, at their largest."""
        buffers: dict[Memory, Buffer] = {}
        times = {step: time for time, launch in enumerate(self.launches) for step in launch.steps}
        for step, first in times.items():
            for memory in step.writes:
                if memory.parameter is None and memory not in buffers:
                    last = max(map(times.__getitem__, self._read_by[memory]), default=first)
                    size = most_bytes(memory.bytes)
                    buffers[memory] = Buffer(str(len(buffers)), size, WORKSPACE_ALIGNMENT, first, last)
        return buffers
