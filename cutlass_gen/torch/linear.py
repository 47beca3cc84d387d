"""A tuned stand-in for `nn.Linear`."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import torch

from cutlass_gen import ops
from cutlass_gen.api import build
from cutlass_gen.core.checks import check_format, flag
from cutlass_gen.core.errors import InputError
from cutlass_gen.core.sizes import Dim, read_size
from cutlass_gen.expression.syntax import parse, walk
from cutlass_gen.ops.gemm.description import Gemm
from cutlass_gen.runtime.module import Kernel
from cutlass_gen.torch.operators import REGISTERED, operator_named, registered_name

_LAYER_FORMAT = 1
_BIASES = {False: ("bias",), True: ("gate_bias", "up_bias")}  # By `gated`: the names of the parts of a layer's bias.
_OWN_EPILOGUES = {  # By `gated`, then by whether there is a bias.
    False: ("acc", "acc + bias"),
    True: ("silu(gate) * up", "silu(gate + gate_bias) * (up + up_bias)"),
}
_BUILT_FOR_LAYERS: dict[tuple[str, Any, int], tuple[str, tuple[tuple[str, Any], ...]]] = {}


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _layer_operator(recipe: str, dtype: Any, device: int) -> tuple[str, tuple[tuple[str, Any], ...]]:
    """Its name and the types of its tensors. A layer that was loaded, cast or autocast builds its kernel here."""
    if (recipe, dtype, device) not in _BUILT_FOR_LAYERS:
        fields, type_name = json.loads(recipe), str(dtype).removeprefix("torch.")
        check_format(fields["format"], _LAYER_FORMAT)
        op, name = ops.from_dict(fields["op"]), fields["operator"]
        assert isinstance(op, Gemm)
        if op.dtype != type_name:
            op, name = dataclasses.replace(op, dtype=type_name, out_dtype=None, math=None), None
        if name not in REGISTERED:
            with torch.cuda.device(device):
                name = registered_name(build(op, tune=fields["tune"]))
        types = tuple((tensor.name, getattr(torch, tensor.dtype.array_name)) for tensor in op.tensors)
        _BUILT_FOR_LAYERS[recipe, dtype, device] = name, types
    return _BUILT_FOR_LAYERS[recipe, dtype, device]


def _shared(tensor: Any) -> Any:
    """A parameter stays the same object, so that whatever is tied to it stays tied."""
    if not isinstance(tensor, torch.nn.Parameter):
        return torch.nn.Parameter(tensor.detach().contiguous(), requires_grad=False)
    if not tensor.is_contiguous():
        tensor.data = tensor.data.contiguous()
    return tensor


def _check_is_plain(linear: Any) -> None:
    if not isinstance(linear, torch.nn.Linear):
        raise InputError(f"linear: expected a torch.nn.Linear, got {type(linear).__name__}")
    for method in ("forward", "__call__", "_call_impl"):
        if method in vars(linear) or getattr(type(linear), method) is not getattr(torch.nn.Linear, method):
            raise InputError(f"linear: this {type(linear).__name__} has its own {method}, which a kernel would not run")
    if linear._forward_hooks or linear._forward_pre_hooks:
        raise InputError("linear: has forward hooks, which a kernel would not run; register them on the new layer")


class Linear(torch.nn.Module):  # type: ignore[misc]
    """Stands in for `nn.Linear` and the elementwise work after it. Make one with `from_linear`."""

    __module__ = "cutlass_gen.torch"  # Where pickles look for it.
    gated = False  # For pickles that are older than the attribute.

    def __init__(self, kernel: Kernel, weight: Any, bias: Any, *, tune: bool = True) -> None:
        super().__init__()
        assert isinstance(kernel.op, Gemm)
        self.out_features, self.in_features = weight.shape[0] // kernel.op.sums_per_output, weight.shape[1]
        self.gated = kernel.op.gated
        self.epilogue = kernel.op.fused.text
        self.weight = _shared(weight)
        self.bias = None if bias is None else _shared(bias)
        # Pickles hold these, so they are plain values and keep their names.
        self._axes = {operand.name: operand.axes for operand in kernel.op.fused.operands}
        self._recipe = json.dumps(
            {"format": _LAYER_FORMAT, "op": kernel.op.to_dict(), "operator": registered_name(kernel), "tune": tune}
        )

    @classmethod
    def from_linear(
        cls,
        linear: Any,
        epilogue: str | None = None,
        tokens: Dim | int | str = "?",
        *,
        operands: Mapping[str, str] | None = None,
        gated: bool = False,
        tune: bool = True,
    ) -> "Linear":
        """Shares the layer's weights. `tokens` bounds the product of the leading axes: a range, or the most.

        With `gated`, the first half of the layer's outputs is the gate and the second the up projection.
        """
        _check_is_plain(linear)
        if flag("gated", gated) and linear.out_features % 2:
            raise InputError(f"gated: the layer's {linear.out_features} outputs do not make two halves")
        has_bias = linear.bias is not None
        epilogue = _OWN_EPILOGUES[gated][has_bias] if epilogue is None else epilogue
        for name in _BIASES[gated]:
            if (name in walk(parse(epilogue))) != has_bias:
                problem = f"leaves out the layer's {name}" if has_bias else "uses a bias, and the layer has none"
                raise InputError(f"epilogue: {problem}")
        if gated and has_bias and isinstance(operands, Mapping | None):  # Gemm refuses any other.
            operands = {**dict.fromkeys(_BIASES[gated], "n"), **(operands or {})}
        rows = read_size("tokens", tokens, Gemm.largest_size)
        op = Gemm(
            name="linear",
            m=rows if isinstance(rows, Dim) else Dim("tokens", 0, rows),
            n=linear.out_features // 2 if gated else linear.out_features,
            k=linear.in_features,
            dtype=str(linear.weight.dtype).removeprefix("torch."),
            gated=gated,
            epilogue=epilogue,
            operands=operands,
        )
        with torch.cuda.device_of(linear.weight):
            return cls(build(op, tune=tune), linear.weight, linear.bias, tune=tune)

    def forward(self, x: Any, **operands: Any) -> Any:
        """Operands along `m` have the leading axes of `x`."""
        if x.shape[-1] != self.in_features:
            raise InputError(f"x: expected {self.in_features} features, got {x.shape[-1]}")
        named = dict(operands)
        for name, value in operands.items():
            if (axes := self._axes.get(name, "")).startswith("m"):
                row = (self.out_features,) if axes == "mn" else ()
                if value.shape != (*x.shape[:-1], *row):
                    raise InputError(f"{name}: expected shape {(*x.shape[:-1], *row)}, got {tuple(value.shape)}")
                named[name] = value.reshape(-1, *row)
        named |= {"a": x.reshape(-1, self.in_features), "b": self.weight.detach()}
        if self.bias is not None:
            bias = self.bias.detach()
            named |= dict(zip(_BIASES[self.gated], bias.chunk(2) if self.gated else (bias,), strict=True))
        is_autocast = torch.is_autocast_enabled("cuda")
        dtype = torch.get_autocast_dtype("cuda") if is_autocast else self.weight.dtype
        operator, types = _layer_operator(self._recipe, dtype, self.weight.get_device())
        for name, wanted in types if is_autocast else ():
            if name in named and named[name].is_floating_point() and named[name].dtype != torch.float64:
                named[name] = named[name].to(wanted)
        result = operator_named(operator)(**named)
        return result.view(*x.shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, epilogue={self.epilogue!r}"
