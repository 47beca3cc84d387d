"""Describes attention: out = softmax(scale * q k^T + bias) v, over the keys that each query may see."""

import numbers
import re
import sys
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from cutlass_gen.core.checks import flag, one_of, whole_number
from cutlass_gen.core.errors import InputError
from cutlass_gen.core.sizes import Size, describe, read_size
from cutlass_gen.core.tensor import DTYPES, FLOATS, INT32, DType, Tensor, dtype_named
from cutlass_gen.ops.attention import reference
from cutlass_gen.ops.operation import Operation

MAX_SIZE = 2**29  # Kernels add lengths and a window in 32 bits.
MAX_WIDTH = 512
_MAX_STRIDE = 2**40
_TYPICAL_TOKENS = 2**16
# Past this, softmax already picks the largest score, and products would overflow float32.
_LARGEST_SCALE = 1e25


@dataclass(frozen=True)
class Heads:
    """Where the heads of q, k, v or out lie within a tensor. All numbers count elements."""

    width: int
    batch_stride: int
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

    def __post_init__(self) -> None:
        super().__post_init__()
        dtype_named("dtype", self.dtype, FLOATS)
        self._check_sizes()
        self._check_layout()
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
        flag("varlen", self.varlen)
        if self.heads % self.sizes["kv_heads"]:
            raise InputError(f"kv_heads: {self.kv_heads} does not divide the {self.heads} heads")

    def _check_layout(self) -> None:
        one_of("layout", self.layout, ("bshd", "bhsd", "stacked"))
        flag("kv_lengths", self.kv_lengths)
        if self.varlen and self.layout == "bhsd":
            raise InputError("layout: with varlen, tensors are [tokens, heads, dim]; use 'bshd' or 'stacked'")
        if self.is_stacked and self.seq_kv != self.seq_q:
            raise InputError(f"seq_kv: a stacked tensor has one length, and seq_q is {self.seq_q}")
        for field in ("ldq", "ldk", "ldv"):
            if (stride := getattr(self, field)) is not None:
                if self.is_stacked and field != "ldq" and stride != self.ldq:
                    raise InputError(f"{field}: a stacked tensor has one token stride; give it as ldq")
                self._set(field, whole_number(field, stride, self._token_length(field[-1]), _MAX_STRIDE))

    def _check_mask(self) -> None:
        if self.causal is True:
            if self.seq_q != self.seq_kv or self.kv_lengths or (self.varlen and not self.is_stacked):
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

    @property
    def element_type(self) -> DType:
        return DTYPES[self.dtype]

    @property
    def is_stacked(self) -> bool:
        return self.layout == "stacked"

    @property
    def is_ragged(self) -> bool:
        """Whether lengths are read on the device."""
        return self.varlen or self.kv_lengths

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

    def _extents(self, role: str) -> tuple[int, int, int]:
        """Tokens in a sequence, heads and width, for q, k, v or out."""
        tokens, heads = ("seq_kv", "kv_heads") if role in ("k", "v") else ("seq_q", "heads")
        return self.sizes[tokens], self.sizes[heads], self.sizes["head_dim" if role in ("q", "k") else "head_dim_v"]

    def _all_heads(self, roles: str) -> int:
        return sum(heads * width for _, heads, width in map(self._extents, roles))

    def _token_length(self, role: str) -> int:
        """Elements that lie together for one token."""
        _, heads, width = self._extents(role)
        if self.is_stacked and role != "out":
            return self._all_heads("qkv")
        return width if self.layout == "bhsd" else heads * width

    @cached_property
    def places(self) -> dict[str, Heads]:
        """Packed sequences have no batch stride: their offsets place them."""
        places = {}
        for role in ("q", "k", "v", "out"):
            tokens, heads, width = self._extents(role)
            within_stack = self.is_stacked and role != "out"
            token = getattr(self, "ldq" if within_stack else f"ld{role}", None) or self._token_length(role)
            head, batch = (tokens * token, heads * tokens * token) if self.layout == "bhsd" else (width, tokens * token)
            start = self._all_heads("qkv".partition(role)[0]) if within_stack else 0
            places[role] = Heads(width, 0 if self.varlen else batch, head, token, start)
        return places

    def _most_tokens(self, length: Size) -> int:
        """What packed tensors are tuned with. Bounds are often far above any real total, and a call may have more."""
        return min(self._at_largest(self.batch * length), self._at_largest(length) + _TYPICAL_TOKENS)

    def _tensor(self, name: str) -> Tensor:
        role = "q" if name == "qkv" else name
        place, (tokens, heads, width) = self.places[role], self._extents(role)
        inner = [(self._token_length(role), 1)] if name == "qkv" else [(heads, place.head_stride), (width, 1)]
        if self.varlen:
            axes = [(self._most_tokens(tokens), place.token_stride), *inner]
        else:
            axes = [(self.batch, place.batch_stride), *inner]
            axes.insert(2 if self.layout == "bhsd" else 1, (tokens, place.token_stride))
        count = ("total_kv" if role in ("k", "v") else "total_q") if self.varlen else None
        shape, strides = zip(*axes, strict=True)
        return Tensor(name, self.element_type, shape, strides, count)

    @cached_property
    def bias_tensor(self) -> Tensor | None:
        if self.bias is None:
            return None
        extents = zip("bhqk", (self.batch, self.heads, self.seq_q, self.seq_kv), strict=True)
        return Tensor.packed("bias", self.element_type, tuple(n if axis in self.bias else 1 for axis, n in extents))

    @cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        others = [self.bias_tensor] if self.bias_tensor else []
        if self.kv_lengths:
            others.append(Tensor.packed("lengths_kv", INT32, (self.batch,)))
        if self.varlen:
            others += [Tensor.packed(name, INT32, (self.batch + 1,)) for name in ("offsets_kv", "offsets_q")]
        return (*map(self._tensor, self.main_inputs), *others)

    @cached_property
    def outputs(self) -> tuple[Tensor, ...]:
        return (self._tensor("out"),)

    @property
    def main_inputs(self) -> tuple[str, ...]:
        return ("qkv",) if self.is_stacked else ("q", "k", "v")

    @property
    def call_sizes(self) -> dict[str, str]:
        return {"total_q": self.main_inputs[0], "total_kv": self.main_inputs[-1]} if self.varlen else {}

    @cached_property
    def sizes(self) -> dict[str, int]:
        fields = ("batch", "seq_q", "seq_kv", "heads", "kv_heads", "head_dim", "head_dim_v")
        sizes = {field: getattr(self, field) for field in (*fields, *["window"] * (self.window is not None))}
        if self.varlen:
            sizes |= {f"total_{side}": self._most_tokens(sizes[f"seq_{side}"]) for side in ("q", "kv")}
        return sizes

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
        return strides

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

    @property
    def identity(self) -> dict[str, Any]:
        fields = {name: value for name, value in self.to_dict().items() if name != "name"}
        strides = {f"ld{role}": self.places[role].token_stride for role in "qkv"}
        return fields | strides | {"scale": self.softmax_scale}

    @property
    def summary(self) -> str:
        sizes = [describe(name, size) for name, size in self.sizes.items() if name not in self.call_sizes]
        traits = (
            self.scale is not None and f"scale={self.scale}",
            self.causal and f"causal {self.causal}",
            self.bias and f"bias along {self.bias}",
            self.varlen and "varlen",
            self.kv_lengths and "kv_lengths",
        )
        return ", ".join([*sizes, self.dtype, self.layout, *(trait for trait in traits if trait)])

    def sample_indices(self, random: np.random.Generator) -> dict[str, NDArray[np.int32]]:
        """One sequence has the full length. The others are spread evenly up to it, or as far as the tokens go."""
        shares, place = random.random(self.batch), random.integers(max(1, self.batch))

        def lengths(side: str) -> NDArray[Any]:
            longest = self.sizes[f"seq_{side}"]
            spare = (self.sizes[f"total_{side}"] - longest) // max(1, self.batch - 1) if self.varlen else longest
            return np.where(np.arange(self.batch) == place, longest, np.ceil(shares * min(longest, spare)))

        samples = {f"offsets_{side}": np.append(0, lengths(side).cumsum()) for side in ("q", "kv") if self.varlen}
        if self.kv_lengths:
            samples["lengths_kv"] = np.ceil(lengths("kv") * 0.9) if self.varlen else lengths("kv")
        return {name: values.astype(np.int32) for name, values in samples.items()}

    def reference(self, **arguments: Any) -> NDArray[Any]:
        """Packed tokens that belong to no sequence are NaN, since kernels do not write them."""
        inputs = [np.asarray(arguments[name]).astype(np.float64) for name in self.main_inputs]
        if self.is_stacked:
            inputs = reference.unstack(inputs[0], [self._extents(role)[1:] for role in "qkv"])
        q, k, v = (array.swapaxes(1, 2) if self.layout == "bhsd" else array for array in inputs)
        out = np.full((*q.shape[:-1], v.shape[-1]), np.nan)
        for index in range(self.batch):
            queries, keys = (
                slice(*arguments[f"offsets_{side}"][index : index + 2]) if self.varlen else index
                for side in ("q", "kv")
            )
            length = arguments["lengths_kv"][index] if self.kv_lengths else None
            bias = arguments["bias"][index if "b" in self.bias else 0] if self.bias else None
            sequence = q[queries], k[keys][:length], v[keys][:length]
            out[queries] = reference.attend(*sequence, bias, self.softmax_scale, self.causal, self.window)
        return out.swapaxes(1, 2) if self.layout == "bhsd" else out
