"""The operator table against PyTorch's own samples. Many samples share one program, since exporting is slow."""

import random
import warnings

import numpy as np
import pytest

import cutlass_gen as cg
from cutlass_gen.weights.sources import as_numpy

torch = pytest.importorskip("torch")
pytest.importorskip("expecttest")
with warnings.catch_warnings(action="ignore"):
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.utils import _pytree as pytree

FLOAT = """
abs add addcmul addmm addmv amax amin any all argmax argmin argsort baddbmm bmm cat ceil chunk clamp clamp_min clone
constant_pad_nd cos cosh cumsum diagonal diff div dot einsum eq erf exp exp2 expand expm1 flatten flip floor
floor_divide fmod full_like gather ge hstack index_select isfinite isinf isnan le lerp log log10 log1p log2
log_softmax logical_and logical_not logical_or logical_xor logsumexp masked_fill matmul max maximum mean min minimum
mm movedim mul narrow ne neg outer permute pow reciprocal remainder repeat reshape roll round rsqrt rsub select
select_scatter sigmoid sign sin sinh slice slice_scatter softmax sort split split_with_sizes sqrt squeeze stack std
sub sum t take_along_dim tan tanh tile topk transpose tril triu trunc unbind unflatten unfold unsqueeze var var_mean
where zeros_like __getitem__ linalg.vector_norm
acos acosh asin asinh atan atan2 atanh erfc index_copy nan_to_num histc scatter scatter_add
"""
LAYERS = """
adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d avg_pool1d avg_pool2d avg_pool3d batch_norm conv1d conv2d
conv_transpose1d conv_transpose2d cosine_similarity elu embedding gelu glu group_norm hardsigmoid hardswish hardtanh
instance_norm interpolate layer_norm leaky_relu linear max_pool1d max_pool2d mish normalize pad pixel_shuffle prelu relu
relu6 rms_norm scaled_dot_product_attention silu softplus unfold upsample_bilinear upsample_nearest
"""
WHOLE = """
add argmin bitwise_and bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor cumsum div floor_divide
fmod lt mul remainder sign sub sum true_divide
"""
WANTED = {
    torch.float32: [*FLOAT.split(), *(f"nn.functional.{name}" for name in LAYERS.split())],
    torch.int64: WHOLE.split(),
}
CASES = [(info, dtype) for dtype, names in WANTED.items() for info in op_db if info.name in names]


GROUPS = [CASES[start : start + 16] for start in range(0, len(CASES), 16)]


def title(cases):
    return f"{cases[0][0].name}..{cases[-1][0].name}"


def is_in_scope(info, sample):
    """Leaves out training, indices of maxima, reducing scatters, and what has no meaning in a graph."""
    options, leaves = sample.kwargs, pytree.tree_leaves([sample.input, sample.args, sample.kwargs])
    tensors = [own for own in leaves if torch.is_tensor(own)]
    if any(
        options.get(name) for name in ("dropout_p", "training", "return_indices", "max_norm", "antialias", "reduce")
    ):
        return False
    if "instance_norm" in info.name and options.get("running_mean") is not None:
        return False
    if info.name == "narrow" and len(tensors) > 1:  # Its size then depends on the data.
        return False
    if info.name == "__getitem__" and any(own.dtype == torch.bool for own in tensors):
        return False
    is_wide = any(
        getattr(own, "dtype", own) in (torch.float64, torch.complex64)
        for own in leaves
        if torch.is_tensor(own) or isinstance(own, torch.dtype)
    )
    return not is_wide and "decimals" not in options


class Samples(torch.nn.Module):
    """Its inputs are the tensors of all the samples, or else those are its buffers."""

    def __init__(self, pairs):
        super().__init__()
        self.infos = [info for info, _ in pairs]
        self.leaves, self.spec = pytree.tree_flatten([(own.input, own.args, own.kwargs) for _, own in pairs])
        self.tensors = [own.detach().clone().contiguous() for own in self.leaves if torch.is_tensor(own)]
        self.leaves = [... if torch.is_tensor(own) else [own] for own in self.leaves]

    def forward(self, *tensors):
        given = iter(tensors or self.buffers())
        calls = pytree.tree_unflatten([next(given) if own is ... else own[0] for own in self.leaves], self.spec)
        results = (info.op(first, *rest, **named) for info, (first, rest, named) in zip(self.infos, calls, strict=True))
        return {
            f"{info.name}_{place}": pytree.tree_leaves(own)
            for place, (info, own) in enumerate(zip(self.infos, results, strict=True))
        }


def samples_of(info, dtype, count):
    torch.manual_seed(0)
    found = [own for own in info.sample_inputs("cpu", dtype) if is_in_scope(info, own)]
    return [(info, own) for own in random.Random(0).sample(found, min(count, len(found)))]


def check(cases, arch, count, as_weights=False):
    """As weights, they go through the recipes that NumPy runs."""
    module = Samples([pair for case in cases for pair in samples_of(*case, count)])
    inputs, expected = () if as_weights else tuple(module.tensors), module(*module.tensors)
    for place, tensor in enumerate(module.tensors if as_weights else ()):
        module.register_buffer(f"tensor{place}", tensor)
    module.tensors = None
    model = cg.build(cg.torch.to_graph(torch.export.export(module, inputs)), arch, tune=False)
    found = model(*map(as_numpy, inputs))
    for (name, ours), theirs in zip(found.items(), pytree.tree_leaves(expected), strict=True):
        assert (ours.dtype, ours.shape) == (as_numpy(theirs).dtype, theirs.shape), name
        np.testing.assert_allclose(ours, as_numpy(theirs), 2e-4, 2e-4, err_msg=name)
