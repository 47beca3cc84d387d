"""The tensors of attention: their shapes, and where each head lies."""

import itertools
from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property

from cutlass_gen.core.signature import MAX_CALL_SIZE
from cutlass_gen.core.sizes import Dim, Size, ceil_div, parts_in
from cutlass_gen.core.tensor import DTYPES, FLOAT32, INT32, DType, Tensor
from cutlass_gen.expression.formula import Formula, alphabetical
from cutlass_gen.ops.operation import Operation

_TYPICAL_TOKENS, _TYPICAL_CACHED_TOKENS = 2**16, 2**18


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


class AttentionLayout(Operation):
    """Not a dataclass: the description has these among its fields."""

    batch: Size
    seq_q: Size
    seq_kv: Size
    heads: int
    dtype: str
    kv_dtype: str | None
    bias: str | None
    layout: str
    varlen: bool
    kv_lengths: bool
    page_size: int | None
    pages: Size
    page_stride: int | None
    sinks: bool
    lse: bool

    @property
    @abstractmethod
    def formula(self) -> Formula | None:
        """Of its scores."""

    @property
    def element_type(self) -> DType:
        return DTYPES[self.dtype]

    @property
    def cache_type(self) -> DType:
        """Of k and v."""
        return DTYPES[self.kv_dtype or self.dtype]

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

    def _is_cache(self, role: str) -> bool:
        return self.is_paged and role in ("k", "v")

    def _is_packed(self, role: str) -> bool:
        return self.varlen and not self._is_cache(role)

    def is_by_head(self, role: str) -> bool:
        """Whether its heads come before its tokens. It may be asked of any tensor."""
        return self.layout == "bhsd" and role in ("q", "k", "v", "out") and not self._is_packed(role)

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
        return width if self.is_by_head(role) else heads * width

    def _packed_place(self, role: str) -> Heads:
        """With no gap between pages. Packed sequences have no batch stride: their offsets place them."""
        tokens, heads, width = self._extents(role)
        within_stack = self.is_stacked and role != "out"
        token = getattr(self, "ldq" if within_stack else f"ld{role}", None) or self._token_length(role)
        head, batch = (tokens * token, heads * tokens * token) if self.is_by_head(role) else (width, tokens * token)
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
            axes.insert(2 if self.is_by_head(role) else 1, (tokens, place.token_stride))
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
