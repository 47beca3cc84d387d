"""Describes attention: out = softmax(score(scale * q k^T) + bias) v, over the keys that each query may see."""

import numbers
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from cutlass_gen.core.checks import flag, one_of, whole_number
from cutlass_gen.core.errors import InputError
from cutlass_gen.core.signature import MAX_CALL_SIZE
from cutlass_gen.core.sizes import Dim, Size, describe, read_size
from cutlass_gen.core.tensor import FLOAT8, FLOATS, dtype_named
from cutlass_gen.expression import score as scores
from cutlass_gen.expression.formula import Formula, read_declarations
from cutlass_gen.ops.attention import reference, samples
from cutlass_gen.ops.attention.layout import AttentionLayout
from cutlass_gen.ops.operation import Indices

MAX_SIZE = 2**29  # Kernels add lengths and a window in 32 bits.
MAX_WIDTH = 512
_MAX_STRIDE = 2**40
_LARGEST_PAGE = 512
# Whether this operation has them or not, so that a score stays valid when other fields change.
_PARAMETERS = {"q", "k", "v", "qkv", "out", "lse", "bias", "sinks", "k_scale", "v_scale", "page_table", "lengths_kv"}
_PARAMETERS |= {"offsets_q", "offsets_kv", "total_q", "total_kv", "pages", "workspace", "workspace_bytes", "stream"}
# Past this, softmax already picks the largest score, and products would overflow float32.
_LARGEST_SCALE = 1e25


@dataclass(frozen=True, kw_only=True)
class Attention(AttentionLayout):
    """Scaled dot-product attention. A query that sees no key gives zeros."""

    kind: ClassVar[str] = "attention"
    family: ClassVar[str] = "attention"
    ranged_fields: ClassVar[tuple[str, ...]] = ("batch", "seq_q", "seq_kv")
    largest_size: ClassVar[int] = MAX_SIZE
    always_stored: ClassVar[tuple[str, ...]] = ("dtype", "causal", "layout", "varlen", "kv_lengths")

    batch: Size
    seq_q: Size
    seq_kv: Size = None
    heads: int
    head_dim: int
    kv_heads: int | None = None
    head_dim_v: int | None = None
    dtype: str = "float16"
    scale: float | None = None
    causal: str | bool = False
    window: int | None = None
    bias: str | None = None
    layout: str = "bshd"
    ldq: int | None = None
    ldk: int | None = None
    ldv: int | None = None
    varlen: bool = False
    kv_lengths: bool = False
    page_size: int | None = None
    pages: Size = None
    page_stride: int | None = None
    kv_dtype: str | None = None
    score: str | None = None
    operands: Mapping[str, str] | None = None
    sinks: bool = False
    lse: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        dtype_named("dtype", self.dtype, FLOATS)
        self._set("operands", read_declarations(self.operands, example={"slope": "h:float32"}))
        self._check_sizes()
        self._check_pages()
        self._check_layout()
        self._check_cache()
        self._check_mask()
        self._check_scores()
        self._check_dims()  # Also refuses tensors that 64 bits cannot address.

    def _check_sizes(self) -> None:
        self._set("seq_q", read_size("seq_q", self.seq_q, MAX_SIZE))  # So that seq_kv's default is the same size.
        for field, default in (("seq_kv", self.seq_q), ("kv_heads", self.heads), ("head_dim_v", self.head_dim)):
            if getattr(self, field) is None:
                self._set(field, default)
        self._read_sizes(MAX_SIZE)
        for field in ("heads", "kv_heads", "head_dim", "head_dim_v"):
            self._set(field, whole_number(field, getattr(self, field), 1, MAX_WIDTH if "dim" in field else MAX_SIZE))
        for field in ("varlen", "kv_lengths", "sinks", "lse"):
            flag(field, getattr(self, field))
        if self.heads % (self.kv_heads or 1):
            raise InputError(f"kv_heads: {self.kv_heads} does not divide the {self.heads} heads")

    def _check_pages(self) -> None:
        if self.page_size is None:
            if given := [field for field in ("pages", "page_stride") if getattr(self, field) is not None]:
                raise InputError(f"{given[0]}: needs page_size")
            return
        self._set("page_size", whole_number("page_size", self.page_size, 1, _LARGEST_PAGE))
        if self.page_size.bit_count() != 1:
            raise InputError(f"page_size: must be a power of two, got {self.page_size}")
        if self.pages is None:
            is_open = any(isinstance(size, Dim) and size.high is None for size in (self.batch, self.seq_kv))
            self._set("pages", "?" if is_open or self._pages_for_all > MAX_CALL_SIZE else self._pages_for_all)
        self._set("pages", read_size("pages", self.pages, MAX_CALL_SIZE))

    def _check_layout(self) -> None:
        one_of("layout", self.layout, ("bshd", "bhsd", "stacked"))
        if self.is_stacked and self.is_paged:
            raise InputError("layout: a paged cache is apart from q, so it cannot be stacked; use 'bshd' or 'bhsd'")
        if self.packs_keys and self.layout == "bhsd":
            raise InputError("layout: with varlen, tensors are [tokens, heads, dim]; use 'bshd' or 'stacked'")
        if self.is_stacked and self.seq_kv != self.seq_q:
            raise InputError(f"seq_kv: a stacked tensor has one length, and seq_q is {self.seq_q}")
        for field in ("ldq", "ldk", "ldv"):
            if (stride := getattr(self, field)) is not None:
                if self.is_stacked and field != "ldq" and stride != self.ldq:
                    raise InputError(f"{field}: a stacked tensor has one token stride; give it as ldq")
                self._set(field, whole_number(field, stride, self._token_length(field[-1]), _MAX_STRIDE))

    def _check_cache(self) -> None:
        if self.page_stride is not None:
            longest = max(self._packed_place(role).batch_stride for role in "kv")
            self._set("page_stride", whole_number("page_stride", self.page_stride, longest, _MAX_STRIDE))
        if self.kv_dtype is not None and dtype_named("kv_dtype", self.kv_dtype, (self.element_type, FLOAT8)) != FLOAT8:
            self._set("kv_dtype", None)
        if self.kv_dtype and self.is_stacked:
            raise InputError("kv_dtype: a stacked tensor has one type")

    def _check_mask(self) -> None:
        if self.causal is True:
            if self.seq_q != self.seq_kv or self.has_lengths or (self.varlen and not self.is_stacked):
                raise InputError(
                    "causal: queries and keys may differ in number, so say which corner: 'top_left' or 'bottom_right'"
                )
            self._set("causal", "top_left")
        elif self.causal is None or self.causal is False:
            self._set("causal", False)
        else:
            one_of("causal", self.causal, ("top_left", "bottom_right"))
        if self.window is not None:
            self._set("window", whole_number("window", self.window, 1, MAX_SIZE))
            if not self.causal:
                raise InputError("window: needs causal")

    def _check_scores(self) -> None:
        if self.scale is not None:
            is_number = isinstance(self.scale, numbers.Real) and not isinstance(self.scale, bool)
            if not (is_number and abs(self.scale) <= sys.float_info.max):
                raise InputError(f"scale: expected a finite number, got {self.scale!r}")
            self._set("scale", float(self.scale))
        if self.bias is not None and not (isinstance(self.bias, str) and re.fullmatch("(?=.)b?h?q?k?", self.bias)):
            raise InputError(f"bias: expected the axes it varies along, out of 'bhqk' in that order, got {self.bias!r}")
        if self.operands and self.score is None:
            raise InputError("operands: needs score")

    @cached_property
    def formula(self) -> Formula | None:
        if self.score is None:
            return None
        return scores.bind(self.score, self.operands or {}, _PARAMETERS, self.element_type)

    @cached_property
    def quick_formula(self) -> Formula | None:
        return self.formula and scores.quickened(self.formula, self.element_type)

    @property
    def is_ragged(self) -> bool:
        """Whether lengths are read on the device."""
        return self.varlen or self.has_lengths

    @property
    def all_query_heads(self) -> int:
        return self.sizes["batch"] * self.heads

    @property
    def group(self) -> int:
        """Query heads for each key head."""
        return self.heads // self.sizes["kv_heads"]

    @property
    def softmax_scale(self) -> float:
        return self.head_dim**-0.5 if self.scale is None else self.scale

    @property
    def coefficients(self) -> dict[str, float]:
        scale = max(-_LARGEST_SCALE, min(self.softmax_scale, _LARGEST_SCALE))
        return {"scale": float(np.float32(scale))}

    @property
    def diagonal(self) -> int:
        """How far past its own index a causal query sees."""
        return self.sizes["seq_kv"] - self.sizes["seq_q"] if self.causal == "bottom_right" else 0

    def visible_keys(self, first_query: int, last_query: int) -> range:
        """The keys that any of these queries sees, in a sequence of full length."""
        keys, shift = self.sizes["seq_kv"], self.diagonal
        start = max(0, first_query + shift + 1 - self.window) if self.window else 0
        return range(start, min(keys, last_query + shift + 1) if self.causal else keys)

    @property
    def flops(self) -> int:
        keys, shift = self.sizes["seq_kv"], self.diagonal

        def pairs_up_to(diagonal: int) -> int:
            """Those whose key is at most `diagonal` past their query."""
            corners = ((1, self.seq_q), (-1, 0), (-1, self.seq_q - keys), (1, -keys))
            return sum(sign * (side := max(0, diagonal + offset)) * (side + 1) // 2 for sign, offset in corners)

        pairs = pairs_up_to(shift if self.causal else keys) - (pairs_up_to(shift - self.window) if self.window else 0)
        return 2 * self.all_query_heads * pairs * (self.head_dim + self.sizes["head_dim_v"])

    @cached_property
    def bytes_moved(self) -> int:
        """Of a pool, only what full sequences would see."""
        if not self.is_paged:
            return super().bytes_moved
        keys = min(
            self.batch * len(self.visible_keys(0, self.seq_q - 1)), self.sizes["pages"] * self.sizes["page_size"]
        )
        elements = {role: keys * self._all_heads(role) for role in "kv"}
        return sum(tensor.dtype.bytes_for(elements.get(tensor.name, tensor.size)) for tensor in self.tensors)

    @property
    def identity(self) -> dict[str, Any]:
        fields = {name: value for name, value in self.to_dict().items() if name != "name"}
        fields |= {f"ld{role}": self.places[role].token_stride for role in "qkv"} | {"scale": self.softmax_scale}
        if self.is_paged:
            pages = replace(self.pages, name="pages") if isinstance(self.pages, Dim) else self.pages
            fields |= {
                "kv_lengths": True,
                "pages": pages,
                "page_stride": [self.places[role].batch_stride for role in "kv"],
            }
        if self.formula:
            fields |= {"score": self.formula.text, "operands": self.formula.declarations}
        return fields

    @property
    def summary(self) -> str:
        given = (name for name in self.sizes if hasattr(self, name))
        traits = (
            self.kv_dtype and f"{self.kv_dtype} cache",
            self.scale is not None and f"scale={self.scale}",
            self.formula and f"score = {self.formula.text}",
            self.causal and f"causal {self.causal}",
            self.bias and f"bias along {self.bias}",
            *(field for field in ("varlen", "kv_lengths", "sinks", "lse") if getattr(self, field)),
        )
        sizes = (describe(name, getattr(self, name)) for name in given)
        return ", ".join([*sizes, self.dtype, self.layout, *(trait for trait in traits if trait)])

    def sample_indices(self, random: np.random.Generator) -> Indices:
        return samples.draw_indices(self.sizes, {tensor.name for tensor in self.inputs}, random)

    def evened_indices(self, indices: Indices, random: np.random.Generator) -> Indices | None:
        is_cache = self.has_lengths and not self.varlen and self.batch > 1
        return samples.evened(self.sizes, indices, random) if is_cache else None

    def _by_token(self, role: str, array: NDArray[Any]) -> NDArray[Any]:
        return array.swapaxes(1, 2) if self.is_by_head(role) else array

    def reference(self, **arguments: Any) -> Any:
        """Packed tokens that belong to no sequence are NaN, since kernels do not write them."""
        inputs = [np.asarray(arguments[name]) for name in self.main_inputs]
        if self.is_stacked:
            inputs = reference.unstack(inputs[0], [self._extents(role)[1:] for role in "qkv"])
        q, k, v = map(self._by_token, "qkv", inputs)
        given = {tensor.name: np.asarray(arguments[tensor.name]) for tensor in self.inputs[len(self.main_inputs) :]}
        given |= {name: np.asarray(arguments[name]) for name in self.scalars}
        out, lse = reference.Batch(given, self.softmax_scale, self.formula, self.causal, self.window).attend(q, k, v)
        return (self._by_token("out", out), lse.mT) if self.lse else self._by_token("out", out)
