"""Sorts a program's statements into passes over a row: one for each round of reductions, and one that stores."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from cutlass_gen.graph.access import CHUNK, LANE, ROW
from cutlass_gen.graph.kernels.program import Line, Program, Store


@dataclass(frozen=True)
class Pass:
    vector: int
    row_lines: list[Line]
    fetch_lines: list[Line]  # Loads that are kept for later, and what their addresses need.
    chunk_lines: list[Line]
    lane_lines: list[Line]
    feeding: Mapping[Line, list[Line]]  # For each chunk's line that is a reduction, the lanes' lines that it takes in.
    reductions: list[Line]
    stores: list[Store]


def _needed(program: Program, targets: Iterable[Line], given: Collection[Line] = ()) -> list[Line]:
    """The lines within a row's loop that lead to the targets, in order. Those `given` need nothing."""
    wanted = set(targets)
    for line in reversed(program.lines):
        if line in wanted and line.level > ROW and line not in given:
            wanted.update(line.needs)
    return [line for line in program.lines if line in wanted and line.level > ROW]


def _of_lanes(program: Program, targets: Iterable[Line]) -> list[Line]:
    of_chunks = {line for line in program.lines if line.level == CHUNK}
    return [line for line in _needed(program, targets, of_chunks) if line.level == LANE]


def passes(program: Program, fetched_in: Mapping[Line, int]) -> list[Pass]:
    """Each load in `fetched_in` is made once, at the start of that pass. The rest are made wherever they are used."""
    last, found = max((line.phase for line in program.lines), default=0), []
    for phase in range(last + 1):
        reductions = [line for line in program.lines if line.reducer and (line.level, line.phase) == (ROW, phase + 1)]
        stores = [store for store in program.stores if phase == last and not store.per_row]
        targets = [need for line in reductions for need in line.needs]
        targets += (need for store in stores for need in store.needs)
        lines = _needed(program, targets, fetched_in)
        per_row = [line for line in program.lines if (line.level, line.phase, line.reducer) == (ROW, phase, None)]
        fetches = _needed(program, (line for line, own in fetched_in.items() if own == phase))
        per_chunk, per_lane = [line for line in lines if line.level == CHUNK], _of_lanes(program, targets)
        feeding = {line: _of_lanes(program, line.needs) for line in per_chunk if line.is_within_pass}
        found.append(Pass(program.vector, per_row, fetches, per_chunk, per_lane, feeding, reductions, stores))
    return found


def passes_by_load(program: Program) -> dict[Line, list[int]]:
    """For each load that a thread could keep, the passes that use it."""
    uses: dict[Line, list[int]] = {}
    for phase, own in enumerate(passes(program, {})):
        for line in own.chunk_lines:
            if line.loaded_bytes:
                uses.setdefault(line, []).append(phase)
    return uses
