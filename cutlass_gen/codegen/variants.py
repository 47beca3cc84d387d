"""A C function has a variant for each architecture, and runs the first that suits the GPU."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from cutlass_gen.core.target import ADA, ARCHS, LEAST_SHARED_MEMORY, Arch
from cutlass_gen.ops.intervals import best_guess
from cutlass_gen.ops.operation import Operation
from cutlass_gen.ops.ranged import AnyConfig, Case, cases


@dataclass(frozen=True, eq=False)
class Variant:
    op: Operation
    config: AnyConfig
    arch: Arch
    tuned: bool = False  # Whether the configuration is a measured winner.

    @cached_property
    def cases(self) -> list[Case]:
        return cases(self.op, self.config, self.arch)

    @cached_property
    def shared_memory(self) -> int:
        """What a GPU must offer a block."""
        least = self.arch.on_any_later_gpu
        fits = least == self.arch or not any(case.config.rejection(case.op, least) for case in self.cases)
        return (least if fits else self.arch).shared_memory


def compiled_archs(wanted: Sequence[Arch]) -> list[Arch]:
    """A library for several also serves GPUs that are still to come."""
    return [*wanted, *[ADA] * (len(wanted) > 1 and not any(arch.is_portable for arch in wanted))]


def _strands_a_gpu(variant: Variant, archs: Sequence[Arch]) -> bool:
    """Whether some later GPU has too little shared memory for it, and no architecture of its own to turn to."""
    if not variant.arch.is_portable or variant.shared_memory <= LEAST_SHARED_MEMORY:
        return False
    small = [row for row in ARCHS if row.capability > variant.arch.capability and row == row.on_any_later_gpu]
    return small[0] not in archs


@dataclass(frozen=True)
class EntryPoint:
    """One C function of a module."""

    variants: tuple[Variant, ...]  # Those that were asked for come first.

    @classmethod
    def of(cls, wanted: Sequence[Variant], backend: str | None) -> "EntryPoint":
        """Adds best guesses for the GPUs that those leave out."""
        op, archs = wanted[0].op, [variant.arch for variant in wanted]
        added = [(own.arch.on_any_later_gpu, backend) for own in wanted if _strands_a_gpu(own, archs)]
        added += [(arch, None) for arch in compiled_archs(archs)[len(archs) :]]
        return cls((*wanted, *(Variant(op, best_guess(op, arch, backend), arch) for arch, backend in added)))

    @property
    def op(self) -> Operation:
        return self.variants[0].op

    @property
    def in_order_of_choice(self) -> list[Variant]:
        return sorted(self.variants, key=lambda variant: (-variant.arch.capability, -variant.arch.shared_memory))

    @property
    def _cases(self) -> list[Case]:
        return [case for variant in self.variants for case in variant.cases]

    @property
    def workspace_size(self) -> int:
        return max(case.workspace_size for case in self._cases)

    @property
    def alignments(self) -> dict[str, int]:
        return {t.name: max(case.plan.alignments[t.name] for case in self._cases) for t in self.op.tensors}
