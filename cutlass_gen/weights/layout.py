"""The safetensors file of a module. It is written here, one tensor at a time, since the library cannot align them."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import IO, Any

import numpy as np

from cutlass_gen.core.checks import flag
from cutlass_gen.core.errors import InputError, listing
from cutlass_gen.core.signature import TENSOR_ALIGNMENT, WORKSPACE_ALIGNMENT
from cutlass_gen.core.sizes import round_up
from cutlass_gen.core.storage import SIGNATURE, digest
from cutlass_gen.core.tensor import GRAPH_DTYPES, UINT8, DType, dtype_named
from cutlass_gen.weights.recipes import Array, Recipe, RecipeStep, follow
from cutlass_gen.weights.sources import Checkpoint, WeightSource

FORMAT = 1
OWN_PREFIX = "("  # Of the tensors that no checkpoint has.
_LENGTH_BYTES = 8


def _type_code(dtype: DType) -> str:
    codes = {"bfloat16": "BF16", "float8_e4m3": "F8_E4M3", "bool": "BOOL"}
    return codes.get(dtype.name, f"{dtype.name[0].upper()}{dtype.bits}")


def _bytes_of(recipe: Recipe) -> int:
    return recipe[-1].dtype.bytes_for(math.prod(recipe[-1].shape))


@dataclass(frozen=True)
class WeightsLayout:
    model: str  # A digest of the graph, so that another model's file is refused even where its tensors look alike.
    sources: tuple[WeightSource, ...]  # Unused ones too, which a checkpoint may hold.
    recipes: Mapping[str, Recipe]  # For each tensor of the file.
    is_written: bool  # Whether a call updates some.

    @cached_property
    def offsets(self) -> dict[str, int]:
        """Those that keep the next one well aligned come first."""
        offsets, end = {}, 0
        for name in sorted(self.recipes, key=lambda own: -math.gcd(_bytes_of(self.recipes[own]), WORKSPACE_ALIGNMENT)):
            offsets[name], end = end, end + round_up(_bytes_of(self.recipes[name]), TENSOR_ALIGNMENT)
        return offsets

    @cached_property
    def size(self) -> int:
        """Of the data, which follows the header."""
        return sum(round_up(_bytes_of(recipe), TENSOR_ALIGNMENT) for recipe in self.recipes.values())

    @cached_property
    def _metadata(self) -> dict[str, Any]:
        identity = digest(json.dumps(self.to_dict()))
        return {"__metadata__": {"origin": SIGNATURE, "format": str(FORMAT), "build": identity}}

    def _described(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """The format allows no gaps, so padding is a tensor."""
        for name, start in self.offsets.items():
            last, end = self.recipes[name][-1], start + _bytes_of(self.recipes[name])
            yield name, {"dtype": _type_code(last.dtype), "shape": last.shape, "data_offsets": [start, end]}
            if spare := -end % TENSOR_ALIGNMENT:
                padding = {"dtype": _type_code(UINT8), "shape": [spare], "data_offsets": [end, end + spare]}
                yield f"{OWN_PREFIX}padding) {name}", padding

    @cached_property
    def header(self) -> bytes:
        text = json.dumps(self._metadata | dict(self._described())).encode()
        text = text.ljust(round_up(_LENGTH_BYTES + len(text), WORKSPACE_ALIGNMENT) - _LENGTH_BYTES)
        return len(text).to_bytes(_LENGTH_BYTES, "little") + text

    @property
    def opening(self) -> bytes:
        """The start of the header, which tells this build's files from all others."""
        return self.header[: _LENGTH_BYTES + len(json.dumps(self._metadata)) - 1]

    @property
    def file_size(self) -> int:
        return len(self.header) + self.size

    @cached_property
    def used(self) -> dict[str, WeightSource]:
        names = {step.detail for recipe in self.recipes.values() for step in recipe if step.action == "weight"}
        return {source.names[0]: source for source in self.sources if source.names[0] in names}

    def check_names(self, checkpoint: Checkpoint, strict: bool) -> None:
        needed = (own for own in self.used.values() if not own.is_optional)
        missing = [own.names[0] for own in needed if checkpoint.keys().isdisjoint(own.names)]
        unknown = sorted(map(str, checkpoint.keys() - {name for own in self.sources for name in own.names}))
        problems = [f"lacks {listing(missing, 200)}"] * bool(missing)
        problems += [f"has {listing(unknown, 200)}, which the model does not"] * bool(unknown and (strict or missing))
        if problems:
            raise InputError(f"checkpoint: {'; it '.join(problems)}")

    def write(self, file: IO[bytes], checkpoint: Checkpoint) -> None:
        """Only one tensor, and what it is made of, is in memory at a time."""

        def read(name: str) -> Array:
            source = self.used[name]
            first, *others = (own for own in source.names if own in checkpoint)
            array = source.converted(checkpoint[first]())
            for other in others:
                if not np.array_equal(array, source.converted(checkpoint[other]())):
                    raise InputError(f"checkpoint: {first} and {other} differ, but the model ties them")
            return array

        file.write(self.header)
        for name in self.offsets:
            data = np.ascontiguousarray(follow(self.recipes[name], read)).reshape(-1).view(np.uint8)
            file.write(data.data)
            file.write(bytes(-data.size % TENSOR_ALIGNMENT))
        file.flush()

    def to_dict(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "sources": [vars(source) | {"dtype": source.dtype.name} for source in self.sources],
            "recipes": {name: [step.to_json() for step in recipe] for name, recipe in self.recipes.items()},
            "is_written": self.is_written,
        }

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> "WeightsLayout":
        def source(own: Mapping[str, Any]) -> WeightSource:
            dtype = dtype_named("dtype", own["dtype"], GRAPH_DTYPES)
            return WeightSource(tuple(own["names"]), dtype, tuple(own["shape"]), own["is_optional"])

        recipes = {
            name: tuple(RecipeStep.from_json(*own) for own in enumerate(steps))
            for name, steps in fields["recipes"].items()
        }
        sources = tuple(map(source, fields["sources"]))
        return cls(fields["model"], sources, recipes, flag("is_written", fields["is_written"]))
