"""Names a plan's steps and buffers after the user's own inputs and outputs."""

import re
from collections import Counter

from cutlass_gen.graph.nodes import ExternalCall, Fused, Reduce, Sort
from cutlass_gen.graph.plan import GraphPlan
from cutlass_gen.graph.printing import title
from cutlass_gen.graph.steps import Memory, PlannedStep


def _action(step: PlannedStep) -> str:
    if isinstance(step.node, ExternalCall):
        return "argsort" if isinstance(step.node, Sort) else "call"
    if not isinstance(step.node, Fused):
        return title(step.node)
    return "reduce" if any(isinstance(node, Reduce) for node in step.node.body) else "map"


def _identifier(name: str) -> str:
    """A weight's name may be any text. Of a folded one, that of its first source is taken."""
    plain = re.sub("[^A-Za-z0-9]+", "_", re.sub(r"^\(.*?\)|,.*", "", name))[-100:]
    return plain.lstrip("_0123456789").rstrip("_") or "constant"


def step_names(plan: GraphPlan, uses: Counter[str]) -> dict[PlannedStep, str]:
    """After an output that it writes, else its most particular input, such as a weight, else the step before it.

    `uses` counts the names so far, in all graphs of the module.
    """
    readers = Counter(memory for step in plan.steps for memory in step.reads)
    subjects: dict[Memory, str] = {}
    names = {}
    for step in plan.steps:
        inputs = sorted((memory for memory in step.reads if memory.parameter), key=readers.__getitem__)
        found = (memory.parameter or subjects.get(memory) for memory in (*step.writes, *inputs, *step.reads))
        subject = _identifier(next(filter(None, found), ""))
        subjects |= dict.fromkeys(step.writes, subject)
        uses[name := f"{subject}_{_action(step)}"] += 1
        names[step] = f"{name}{uses[name]}" if uses[name] > 1 else name
    return names


def buffer_names(plan: GraphPlan, steps: dict[PlannedStep, str]) -> dict[Memory, str]:
    """Users' names cannot start with an underscore, and C++ keeps those with a capital after it."""
    return {
        memory: f"_from_{steps[step]}{f'_{index}' if index else ''}"
        for step in reversed(plan.steps)  # The first of those that write into it counts.
        for index, memory in enumerate(step.writes)
    }
