"""Compiled FlexAttention."""

from collections.abc import Callable
from functools import cache, partial
from types import FunctionType
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from cutlass_gen.ops.attention.description import Attention
from cutlass_gen.profiler.peers.attention_operands import by_head, peer_inputs
from cutlass_gen.profiler.peers.epilogue import Arguments, Peer
from cutlass_gen.profiler.peers.scores import is_seen, rescored

NAME = "FlexAttention"


@cache
def _approximate_tanh() -> Any:
    """An operator that Inductor turns into the one instruction that our kernels use."""
    from torch._inductor.lowering import make_pointwise, register_lowering
    from torch._inductor.virtualized import ops

    defined = torch.library.custom_op(
        "cutlass_gen_peers::tanh", torch.tanh, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    operator = torch.ops.cutlass_gen_peers.tanh.default
    defined.register_fake(torch.empty_like)
    defined.register_vmap(lambda _, axes, x: (operator(x), axes[0]))
    register_lowering(operator)(make_pointwise(partial(ops.inline_asm_elementwise, asm="tanh.approx.f32 $0, $1;")))
    return operator


def _traced_score(op: Attention, arguments: Arguments, device: Any, is_approximate: bool) -> Callable[..., Any]:
    """Of the formula's variables and operands. It is traced, so that the compiler sees only tensor operations."""
    if (formula := op.quick_formula) is None:
        return lambda score, *_: score
    names = (*formula.variables, *(operand.name for operand in formula.operands))
    scalars = {name: float(arguments[name]) for name in formula.scalars}
    tanh = _approximate_tanh() if is_approximate else None
    trace = make_fx(lambda *own: rescored(formula.expression, scalars | dict(zip(names, own, strict=True)), tanh))
    traced: Callable[..., Any] = trace(*(torch.ones((), device=device) for _ in names)).forward
    return traced


def _compiled(op: Attention, sample: Arguments, is_approximate: bool) -> Peer:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    device, shift, bias_axes, has_sinks = sample["out"].device, op.diagonal, op.bias, op.sinks
    axes = {operand.name: operand.axes for operand in op.formula.operands} if op.formula else {}
    formula = _traced_score(op, sample, device, is_approximate)
    options = {"scale": op.softmax_scale, "enable_gqa": op.group > 1}
    if has_sinks:
        from torch.nn.attention.flex_attention import AuxRequest  # Later than the rest.

        options["return_aux"] = AuxRequest(lse=True)
    if op.causal:
        options["block_mask"] = create_block_mask(
            lambda _b, _h, q, k: is_seen(op, q + shift, k), None, None, op.seq_q, op.seq_kv, device
        )

    def attend(q: Any, k: Any, v: Any, others: dict[str, Any]) -> Any:
        def score_mod(score: Any, batch: Any, head: Any, row: Any, column: Any) -> Any:
            at = {"b": batch, "h": head, "q": row, "k": column}
            operands = [
                others[name][tuple(at[axis] for axis in own)] if own else others[name] for name, own in axes.items()
            ]
            score = formula(*[value.float() for value in (score, row + shift, column, *operands)])
            return score + others["bias"][tuple(at[axis] for axis in bias_axes)] if bias_axes else score

        if not has_sinks:
            return flex_attention(q, k, v, score_mod, **options)
        out, aux = flex_attention(q, k, v, score_mod, **options)
        return (out * (aux.lse - others["sinks"][:, None]).sigmoid()[..., None]).to(out.dtype)

    # PyTorch compiles one code object only a few times, so each peer has a copy.
    own_copy = FunctionType(attend.__code__.replace(), attend.__globals__, closure=attend.__closure__)
    function = torch.compile(own_copy, dynamic=False, fullgraph=True)

    def run(arguments: Arguments) -> Any:
        others = {name: arguments[name] for name in (*axes, "sinks") if name in arguments}
        if bias_axes:
            others["bias"] = arguments["bias"][tuple(slice(None) if axis in bias_axes else 0 for axis in "bhqk")]
        return by_head(op, function(*peer_inputs(op, arguments), others))

    return run


def _flex(op: Attention, is_approximate: bool) -> Peer:
    functions: dict[object, Peer] = {}

    def run(arguments: Arguments) -> Any:
        if (scalars := tuple(arguments[name] for name in op.scalars)) not in functions:
            functions[scalars] = _compiled(op, arguments, is_approximate)
        return functions[scalars](arguments)

    return run


def is_approximate(op: Attention) -> bool:
    """Whether our kernels take a quicker tanh."""
    return op.quick_formula is not None and any(function.relative_error for function in op.quick_formula.functions)


def peers(op: Attention) -> dict[str, Peer]:
    """For an operation that is not paged."""
    return {NAME: _flex(op, False)} | ({f"{NAME}, approximate tanh": _flex(op, True)} if is_approximate(op) else {})
