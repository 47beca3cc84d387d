"""Describes attention: out = softmax(score(scale * q k^T) + bias) v, over the keys that each query may see."""

import itertools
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
from cutlass_gen.core.sizes import Dim, Size, ceil_div, describe, parts_in, read_size
from cutlass_gen.core.tensor import DTYPES, FLOAT8, FLOAT32, FLOATS, INT32, DType, Tensor, dtype_named
from cutlass_gen.expression import score as scores
from cutlass_gen.expression.formula import Formula, alphabetical, read_declarations
from cutlass_gen.ops.attention import reference, samples
from cutlass_gen.ops.operation import Operation

MAX_SIZE = 2**29  # Kernels add lengths and a window in 32 bits.
MAX_WIDTH = 512
_MAX_STRIDE = 2**40
_LARGEST_PAGE = 512
_TYPICAL_TOKENS, _TYPICAL_CACHED_TOKENS = 2**16, 2**18
# Whether this operation has them or not, so that a score stays valid when other fields change.
_PARAMETERS = {"q", "k", "v", "qkv", "out", "lse", "bias", "sinks", "k_scale", "v_scale", "page_table", "lengths_kv"}
_PARAMETERS |= {"offsets_q", "offsets_kv", "total_q", "total_kv", "pages", "workspace", "workspace_bytes", "stream"}
# Past this, softmax already picks the largest score, and products would overflow float32.
_LARGEST_SCALE = 1e25


@dataclass(frozen=True)
class Heads:
    """Where the heads of q, k, v or out lie within a tensor. All numbers count elements."""

    width: int
    batch_stride: int  # In a paged cache, from one page to the next.
    head_stride: int
    token_stride: int
    start: int = 0

    @property
    def offsets(self) -> tuple[int, ...]:
        """Each head begins at a sum of multiples of these."""
        return self.batch_stride, self.head_stride, self.token_stride, self.start


@dataclass(frozen=True, kw_only=True)
class Attention(Operation):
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
        if isinstance(self.pages, Dim) and self.pages.name in _PARAMETERS - {"pages"} | {*(self.operands or ())}:
            raise InputError(f"pages: {self.pages.name!r} is already a parameter of the function; choose another name")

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

    @property
    def element_type(self) -> DType:
        return DTYPES[self.dtype]

    @property
    def cache_type(self) -> DType:
        """Of k and v."""
        return DTYPES[self.kv_dtype or self.dtype]

    @cached_property
    def formula(self) -> Formula | None:
        if self.score is None:
            return None
        return scores.bind(self.score, self.operands or {}, _PARAMETERS, self.element_type)

    @cached_property
    def quick_formula(self) -> Formula | None:
        return self.formula and scores.quickened(self.formula, self.element_type)

    @property
    def is_paged(self) -> bool:
        return self.page_size is not None

    @property
    def has_lengths(self) -> bool:
        """Whether it takes lengths_kv."""
        return self.kv_lengths or self.is_paged

    @property
    def packs_keys(self) -> bool:
        return self.varlen and not self.is_paged

    @property
    def is_stacked(self) -> bool:
        return self.layout == "stacked"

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

    def _is_cache(self, role: str) -> bool:
        return self.is_paged and role in ("k", "v")

    def _is_packed(self, role: str) -> bool:
        return self.varlen and not self._is_cache(role)

    def _is_by_head(self, role: str) -> bool:
        return self.layout == "bhsd" and not self._is_packed(role)

    def _extents(self, role: str) -> tuple[int, int, int]:
        """Tokens in a sequence or a page, heads and width, for q, k, v or out."""
        tokens, heads = ("seq_kv", "kv_heads") if role in ("k", "v") else ("seq_q", "heads")
        tokens = "page_size" if self._is_cache(role) else tokens
        return self.sizes[tokens], self.sizes[heads], self.sizes["head_dim" if role in ("q", "k") else "head_dim_v"]

    def _all_heads(self, roles: str) -> int:
        return sum(heads * width for _, heads, width in map(self._extents, roles))

    def _token_length(self, role: str) -> int:
        """Elements that lie together for one token."""
        _, heads, width = self._extents(role)
        if self.is_stacked and role != "out":
            return self._all_heads("qkv")
        return width if self._is_by_head(role) else heads * width

    def _packed_place(self, role: str) -> Heads:
        """With no gap between pages. Packed sequences have no batch stride: their offsets place them."""
        tokens, heads, width = self._extents(role)
        within_stack = self.is_stacked and role != "out"
        token = getattr(self, "ldq" if within_stack else f"ld{role}", None) or self._token_length(role)
        head, batch = (tokens * token, heads * tokens * token) if self._is_by_head(role) else (width, tokens * token)
        start = self._all_heads("qkv".partition(role)[0]) if within_stack else 0
        return Heads(width, 0 if self._is_packed(role) else batch, head, token, start)

    @cached_property
    def places(self) -> dict[str, Heads]:
        places = {role: self._packed_place(role) for role in ("q", "k", "v", "out")}
        return places | {
            role: replace(places[role], batch_stride=self.page_stride) for role in "kv" if self.page_stride
        }

    def type_of(self, role: str) -> DType:
        return self.cache_type if role in ("k", "v") else self.element_type

    def _most_tokens(self, length: Size) -> int:
        """What packed tensors are tuned with. Bounds are often far above any real total, and a call may have more."""
        return min(self._at_largest(self.batch * length), self._at_largest(length) + _TYPICAL_TOKENS)

    @property
    def _pages_for_all(self) -> int:
        return self._at_largest(self.batch) * ceil_div(self._at_largest(self.seq_kv), self.page_size or 1)

    @property
    def _typical_pages(self) -> int:
        """What a pool of any size is tuned with."""
        if not isinstance(self.pages, Dim):
            return int(self.pages)
        tokens = self._at_largest(self.seq_kv) + _TYPICAL_CACHED_TOKENS
        return min(self.pages.largest, self._pages_for_all, ceil_div(tokens, self.page_size or 1), MAX_CALL_SIZE)

    def _tensor(self, name: str) -> Tensor:
        role = "q" if name == "qkv" else name
        place, (tokens, heads, width), count = self.places[role], self._extents(role), None
        inner = [(self._token_length(role), 1)] if name == "qkv" else [(heads, place.head_stride), (width, 1)]
        if self._is_packed(role):
            count = "total_kv" if role in ("k", "v") else "total_q"
            axes = [(self.sizes[count], place.token_stride), *inner]
        else:
            axes = [(self.sizes["pages" if self._is_cache(role) else "batch"], place.batch_stride), *inner]
            axes.insert(2 if self._is_by_head(role) else 1, (tokens, place.token_stride))
            count = "pages" if self._is_cache(role) and "pages" in self.call_sizes else None
        shape, strides = zip(*axes, strict=True)
        return Tensor(name, self.type_of(role), shape, strides, count)

    @cached_property
    def bias_tensor(self) -> Tensor | None:
        if self.bias is None:
            return None
        extents = zip("bhqk", (self.batch, self.heads, self.seq_q, self.seq_kv), strict=True)
        return Tensor.packed("bias", self.element_type, tuple(n if axis in self.bias else 1 for axis, n in extents))

    @cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        optional = {
            "k_scale": (self.kv_dtype, FLOAT32, ()),
            "v_scale": (self.kv_dtype, FLOAT32, ()),
            "lengths_kv": (self.has_lengths, INT32, (self.batch,)),
            "offsets_kv": (self.packs_keys, INT32, (self.batch + 1,)),
            "offsets_q": (self.varlen, INT32, (self.batch + 1,)),
            "page_table": (self.is_paged, INT32, (self.batch, self._table_width)),
            "sinks": (self.sinks, FLOAT32, (self.heads,)),
        }
        others = [Tensor.packed(name, dtype, shape) for name, (is_taken, dtype, shape) in optional.items() if is_taken]
        others += [self.bias_tensor] if self.bias_tensor else []
        for operand in self.formula.operands if self.formula else ():
            shape = tuple({"b": self.batch, "h": self.heads}[axis] for axis in operand.axes)
            others.append(Tensor.packed(operand.name, operand.dtype, shape))
        return (*map(self._tensor, self.main_inputs), *sorted(others, key=lambda tensor: alphabetical(tensor.name)))

    @property
    def _table_width(self) -> Size:
        return parts_in(self.seq_kv, self.page_size or 1)

    @property
    def _lse_tensor(self) -> Tensor:
        if not self.varlen:
            return Tensor.packed("lse", FLOAT32, (self.batch, self.heads, self.seq_q))
        packed = Tensor.packed("lse", FLOAT32, (self.heads, self.sizes["total_q"]))
        return replace(packed, counted_by="total_q", counted_axis=1)

    @cached_property
    def outputs(self) -> tuple[Tensor, ...]:
        return (self._tensor("out"), self._lse_tensor) if self.lse else (self._tensor("out"),)

    @property
    def main_inputs(self) -> tuple[str, ...]:
        return ("qkv",) if self.is_stacked else ("q", "k", "v")

    @property
    def scalars(self) -> tuple[str, ...]:
        return self.formula.scalars if self.formula else ()

    @property
    def call_sizes(self) -> dict[str, str]:
        sources = {"pages": "k", "total_q": self.main_inputs[0], "total_kv": self.main_inputs[-1]}
        are_given = (isinstance(self.pages, Dim), self.varlen, self.packs_keys)
        return dict(itertools.compress(sources.items(), are_given))

    @property
    def call_dims(self) -> dict[str, Dim]:
        if not isinstance(self.pages, Dim):
            return super().call_dims
        return super().call_dims | {"pages": replace(self.pages, high=self.pages.high or MAX_CALL_SIZE)}

    @cached_property
    def sizes(self) -> dict[str, int]:
        fields = ("batch", "seq_q", "seq_kv", "heads", "kv_heads", "head_dim", "head_dim_v", "window", "page_size")
        sizes = {field: size for field in fields if (size := getattr(self, field)) is not None}
        sizes |= {"pages": self._typical_pages} if self.is_paged else {}
        totals = {"total_q": self.seq_q, "total_kv": self.seq_kv}
        return sizes | {name: self._most_tokens(length) for name, length in totals.items() if name in self.call_sizes}

    @cached_property
    def strides(self) -> dict[str, int]:
        strides = {
            f"{role}_{field}": value
            for role, place in self.places.items()
            for field, value in vars(place).items()
            if field != "width" and (field != "start" or (self.is_stacked and role != "out"))
        }
        if bias := self.bias_tensor:
            axes = zip(("batch", "head", "query", "key"), bias.shape, bias.strides, strict=True)
            strides |= {f"bias_{axis}_stride": 0 if extent == 1 else stride for axis, extent, stride in axes}
        return strides | ({"table_stride": self._table_width} if self.is_paged else {})

    @property
    def coefficients(self) -> dict[str, float]:
        scale = max(-_LARGEST_SCALE, min(self.softmax_scale, _LARGEST_SCALE))
        return {"scale": float(np.float32(scale))}

    @property
    def _diagonal(self) -> int:
        """How far past its own index a causal query sees."""
        return self.sizes["seq_kv"] - self.sizes["seq_q"] if self.causal == "bottom_right" else 0

    def visible_keys(self, first_query: int, last_query: int) -> range:
        """The keys that any of these queries sees, in a sequence of full length."""
        keys, shift = self.sizes["seq_kv"], self._diagonal
        start = max(0, first_query + shift + 1 - self.window) if self.window else 0
        return range(start, min(keys, last_query + shift + 1) if self.causal else keys)

    @property
    def flops(self) -> int:
        keys, shift = self.sizes["seq_kv"], self._diagonal

        def pairs_up_to(diagonal: int) -> int:
            """Those whose key is at most `diagonal` past their query."""
            corners = ((1, self.seq_q), (-1, 0), (-1, self.seq_q - keys), (1, -keys))
            return sum(sign * (side := max(0, diagonal + offset)) * (side + 1) // 2 for sign, offset in corners)

        pairs = pairs_up_to(shift if self.causal else keys) - (pairs_up_to(shift - self.window) if self.window else 0)
        return 2 * self.all_query_heads * pairs * (self.head_dim + self.sizes["head_dim_v"])

    @cached_property
    def bytes_moved(self) -> int:
        """Of a pool, only what full sequences would read."""
        if not self.is_paged:
            return super().bytes_moved
        keys = min(self.batch * self.seq_kv, self.sizes["pages"] * self.sizes["page_size"])
        elements = {role: keys * self._all_heads(role) for role in "kv"}
        return sum(tensor.dtype.bytes_for(elements.get(tensor.name, tensor.size)) for tensor in self.tensors)

    @property
    def identity(self) -> dict[str, Any]:
        fields = {name: value for name, value in self.to_dict().items() if name != "name"}
        fields |= {f"ld{role}": self.places[role].token_stride for role in "qkv"} | {"scale": self.softmax_scale}
        if self.is_paged:
            pages = replace(self.pages, name="pages") if isinstance(self.pages, Dim) else self.pages
            fields |= {"kv_lengths": True, "pages": pages}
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

    def sample_indices(self, random: np.random.Generator) -> dict[str, NDArray[np.int32]]:
        return samples.draw_indices(self.sizes, {tensor.name for tensor in self.inputs}, random)

    def _by_token(self, role: str, array: NDArray[Any]) -> NDArray[Any]:
        return array.swapaxes(1, 2) if self._is_by_head(role) else array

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
