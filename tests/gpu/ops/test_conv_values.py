"""Every kernel form that takes a case must get it right."""

import dataclasses
from functools import partial

import numpy as np
import pytest

import cutlass_gen as cg
from tests.gpu.harness import GUARD, Guarded, Libraries, assert_close, random_arguments
from tests.support import kernels_of, on_hopper_and_mma

plain = partial(cg.Conv2d, batch=2, height=9, width=11, in_channels=16, out_channels=24, kernel=3, padding=1)
depthwise = partial(plain, in_channels=24, groups=24)
RANDOM = on_hopper_and_mma(
    [
        plain(height=1, width=1, name="one_pixel"),
        plain(kernel=(9, 11), padding=0, batch=300, name="one_window"),
        plain(kernel=1, padding=3, name="only_padding"),
        plain(stride=9, name="long_stride"),
        plain(height=130, width=3, kernel=(2, 1), dilation=127, padding=(127, 0), name="widest_for_direct"),
        plain(height=140, kernel=(2, 1), dilation=130, name="wide_dilation"),
        plain(height=40, width=40, kernel=35, name="large_kernel"),
        plain(batch=0, name="no_batch"),
        plain(height=33, width=50, in_channels=3, kernel=16, stride=16, padding=0, name="patches"),
        plain(height=20, width=24, in_channels=3, kernel=4, stride=4, padding=4, name="padded_patches"),
        plain(in_channels=75, epilogue="bias", name="odd_channels"),
        depthwise(height=1, width=1, kernel=7, padding=3, name="depthwise_one_pixel"),
        depthwise(kernel=1, padding=3, stride=2, name="depthwise_only_padding"),
        depthwise(height=40, width=40, kernel=31, padding=15, name="depthwise_large_kernel"),
        depthwise(height=30, width=41, dilation=12, padding=12, name="depthwise_dilated"),
    ]
)
SPECIAL = on_hopper_and_mma(
    [
        plain(in_channels=3, out_channels=45, name="poisoned_few"),
        plain(name="poisoned_many"),
        plain(in_channels=3, name="poisoned_repacked"),
        depthwise(name="poisoned_depthwise"),
        plain(epilogue="relu(acc) + residual", name="in_place"),
        depthwise(epilogue="relu(acc) + residual", name="in_place_depthwise"),
        plain(batch=520, height=256, width=256, in_channels=64, out_channels=64, groups=64, stride=16, name="huge_dw"),
        plain(
            batch=800, height=256, width=256, in_channels=44, out_channels=8, kernel=1, stride=(16, 2), name="huge_thin"
        ),
        plain(batch=520, height=256, width=256, in_channels=64, out_channels=8, stride=4, name="huge"),
    ]
)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return Libraries(RANDOM | SPECIAL, "values", tmp_path_factory.mktemp("values"))


@pytest.mark.parametrize("op", RANDOM, ids=lambda op: op.name)
def test_matches_float64(library, op):
    library.call(op.name).assert_right()


@pytest.mark.parametrize("name", kernels_of("poisoned", SPECIAL))
def test_a_nan_reaches_only_the_windows_that_hold_it(library, name):
    arguments = random_arguments(library.module[name].op)
    arguments["x"][0, 5, 5, 0] = np.nan
    call = library.call(name, arguments)
    assert np.isnan(call.result()).any(axis=-1).sum() == 9
    call.assert_right()


@pytest.mark.parametrize("name", kernels_of("in_place", SPECIAL))
def test_residual_may_be_the_output(library, name):
    library.call(name).assert_right_in_place("residual")


@pytest.mark.parametrize("name", kernels_of("huge", SPECIAL))
def test_last_image_of_over_two_billion_inputs(library, name):
    kernel = library.module[name]
    one = dataclasses.replace(kernel.op, batch=1)
    arguments, workspace = random_arguments(one), Guarded(kernel.workspace_size)
    x, w, out = (Guarded(tensor.span_bytes, tensor) for tensor in kernel.op.tensors)
    x.buffer.upload(arguments["x"].reshape(-1).view(np.uint8), 0, GUARD + x.size - arguments["x"].nbytes)
    w.write(arguments["w"])
    assert library.function(name)(x.pointer, w.pointer, out.pointer, workspace.pointer, workspace.size, 0) == 0
    assert_close(one, out.read()[-1:], arguments)


@pytest.mark.parametrize("batch", ["images=0..40", "?"])
def test_a_ranged_batch(batch):
    kernel = cg.build(plain(batch=batch, epilogue="relu(acc + bias + residual)"), tune=False)
    for size in (0, 1, 2, 7, 33, 40):
        arguments = random_arguments(op := kernel.op.at([size]))
        assert_close(op, kernel(**arguments), arguments)


def test_a_tuned_convolution_agrees_with_pytorch():
    torch = pytest.importorskip("torch")
    op = plain(kernel=(3, 2), stride=(2, 1), dilation=(1, 3), epilogue="bias")
    kernel = cg.build(op, config=cg.profile(op, effort="first").config)
    x, w, bias = (torch.from_numpy(array).cuda() for array in random_arguments(op).values())
    nchw = (tensor.permute(0, 3, 1, 2).double() for tensor in (x, w))
    expected = torch.nn.functional.conv2d(*nchw, bias.double(), op.stride, op.padding, op.dilation).permute(0, 2, 3, 1)
    torch.testing.assert_close(cg.torch.register(kernel)(x, w, bias).double(), expected, rtol=1e-3, atol=1e-3)
