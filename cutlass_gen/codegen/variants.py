"""A C function has a variant for each architecture, and runs the first that suits the GPU."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from cutlass_gen.core.target import ADA, ARCHS, LEAST_SHARED_MEMORY, Arch
from cutlass_gen.ops.config import Config
from cutlass_gen.ops.intervals import best_guess
from cutlass_gen.ops.operation import Operation
from cutlass_gen.ops.ranged import AnyConfig, Case, Sizes, cases, workspace_up_to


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
        given, archs = cls(tuple(wanted)), [variant.arch for variant in wanted]
        added = [(own.arch.on_any_later_gpu, backend) for own in wanted if _strands_a_gpu(own, archs)]
        added += [(arch, None) for arch in compiled_archs(archs)[len(archs) :]]
        guesses = ((best_guess(given.op, arch, own, partial(given._covers, arch)), arch) for arch, own in added)
        return cls((*wanted, *(Variant(given.op, config, arch) for config, arch in guesses)))

    def _covers(self, arch: Arch, upper: Sizes, config: Config) -> bool:
        """Whether it would ask callers for no more workspace or alignment."""
        need = workspace_up_to(self.op, upper, config, arch)
        alignments = config.plan(self.op.typical_up_to(upper), arch).alignments
        is_aligned = all(alignments[name] <= given for name, given in self.alignments.items())
        return is_aligned and need is not None and need <= self.workspace_size

    @property
    def op(self) -> Operation:
        return self.variants[0].op

    @property
    def in_order_of_choice(self) -> list[Variant]:
        return sorted(self.variants, key=lambda variant: (-variant.arch.capability, -variant.arch.shared_memory))

    @property
    def _cases(self) -> list[Case]:
        return [case for variant in self.variants for case in variant.cases]

    @cached_property
    def workspace_size(self) -> int:
        return max(case.workspace_size for case in self._cases)

    @cached_property
    def alignments(self) -> dict[str, int]:
        return {t.name: max(case.plan.alignments[t.name] for case in self._cases) for t in self.op.tensors}
