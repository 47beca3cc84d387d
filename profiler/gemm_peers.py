"""The ways in which PyTorch and cuBLAS can compute a GEMM with its epilogue."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from cutlass_gen.epilogue.expression import Call, Node, parse, walk
from cutlass_gen.ops.gemm.description import Matmul
from cutlass_gen.tensor import FLOAT8

Arguments = Mapping[str, Any]
Contender = Callable[[Arguments], object]

_TORCH_NAMES = {"subtract": "sub", "multiply": "mul", "divide": "div", "negate": "neg", "gelu_tanh": "gelu"}
_TORCH_NAMES |= {"min": "clamp_max", "max": "clamp_min"}
SIZES = "batch, m, n, k"
_WITH_BIAS = parse("acc + bias")


def _factors(op: Matmul, arguments: Arguments) -> tuple[Any, Any]:
    a, b = arguments["a"], arguments["b"]
    return a.mT if op.transpose_a else a, b.mT if op.transpose_b else b


def _evaluate(op: Matmul, node: Node, arguments: Arguments, done: Node, product: Any) -> Any:
    """`product` holds the value of the subexpression `done`, and is updated in place where nothing else needs it."""
    if node == done:
        return product
    if not isinstance(node, Call):
        axes = next((operand.axes for operand in op.fused.operands if operand.name == node), None)
        value: Any = arguments[node] if isinstance(node, str) else node
        return value if axes is None else value[tuple(slice(None) if axis in axes else None for axis in op.axes)]
    values = [_evaluate(op, argument, arguments, done, product) for argument in node.arguments]
    name = _TORCH_NAMES.get(node.function.name, node.function.name)
    in_place = values[0] is product and list(walk(op.fused.expression)).count("acc") == 1
    options = {"approximate": "tanh"} if node.function.name == "gelu_tanh" else {}
    if not torch.is_tensor(values[0]):
        values[0] = torch.tensor(values[0])
    return getattr(torch.ops.aten, name + "_" * in_place)(*values, **options)


def _float64_result(op: Matmul, arguments: Arguments) -> Any:
    exact = {name: value.double() if torch.is_tensor(value) else value for name, value in arguments.items()}
    return _evaluate(op, op.fused.expression, exact, "acc", torch.matmul(*_factors(op, exact)))


def assert_close(found: Any, expected: Any, is_peer: bool, lost: float = 0) -> None:
    """`lost` is what narrow sums may lose."""
    # Peers round between their steps, and may add split sums in 16 bits.
    tolerance = torch.finfo(found.dtype).eps * (8 if is_peer else 0.6)
    torch.testing.assert_close(found.double(), expected, rtol=tolerance, atol=max(tolerance, 2e-4, lost))


def check(op: Matmul, arguments: Arguments, found: Any, is_peer: bool) -> None:
    expected = _float64_result(op, arguments)
    share = 0 if op.input_type != FLOAT8 else 2**-10 if op.promotes_sums else 2**-6
    assert_close(found, expected, is_peer, share * float(expected.abs().max()))


def _scaled_mm(op: Matmul, arguments: Arguments) -> Any:
    scales = arguments["scale_a"][:, None], arguments["scale_b"][None]
    options = {"out_dtype": arguments["out"].dtype, "use_fast_accum": not op.promotes_sums, "out": arguments["out"]}
    return torch._scaled_mm(*_factors(op, arguments), *scales, **options)


def sizes(op: Matmul) -> str:
    return ", ".join(map(str, op.sizes.values()))


def peers(op: Matmul, sample: Arguments) -> dict[str, Contender]:
    """Each returns its result. cuBLASLt's fused GELU is the tanh form, so it does not stand in for the exact one."""
    expression = op.fused.expression
    if op.input_type == FLOAT8:
        return {"`_scaled_mm`": lambda arguments: _scaled_mm(op, arguments)}

    def separate(arguments: Arguments) -> Any:
        multiply = torch.mm if op.kind == "gemm" else torch.matmul if getattr(op, "broadcast", None) else torch.bmm
        return _evaluate(op, expression, arguments, "acc", multiply(*_factors(op, arguments), out=arguments["out"]))

    def with_bias(arguments: Arguments) -> Any:
        product = torch.addmm(arguments["bias"], *_factors(op, arguments), out=arguments["out"])
        return _evaluate(op, expression, arguments, _WITH_BIAS, product)

    def with_activation(arguments: Arguments) -> Any:
        use_gelu = expression == parse("gelu_tanh(acc + bias)")
        return torch._addmm_activation(
            arguments["bias"], *_factors(op, arguments), use_gelu=use_gelu, out=arguments["out"]
        )

    found: dict[str, Contender] = {"cuBLAS" if expression == "acc" else "mm + separate": separate}
    nodes = list(walk(expression))
    if op.kind == "gemm" and nodes.count(_WITH_BIAS) == nodes.count("acc") == 1:
        found["cuBLASLt fused" if expression == _WITH_BIAS else "addmm + separate"] = with_bias
        if expression in (parse("bias_relu"), parse("gelu_tanh(acc + bias)")):
            found["cuBLASLt fused"] = with_activation
    return found
