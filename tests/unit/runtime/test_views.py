import ml_dtypes
import numpy as np
import pytest

import cutlass_gen as cg
from cutlass_gen.runtime.function import upload
from cutlass_gen.runtime.views import check_type_and_shape, check_view, protocol_view, read_capsule

A = cg.Gemm(m=4, n=1, k=6, lda=8).tensors[0]
BUFFER = np.zeros((4, 8), np.float16)


@pytest.mark.parametrize("array", [BUFFER, BUFFER[1:, 2:7], BUFFER.T, np.zeros(3, np.int32), np.zeros((), np.float32)])
def test_dlpack_is_read_as_its_producer_describes_it(array):
    view = read_capsule(array.__dlpack__())
    assert view[:5] == (array.ctypes.data, array.shape, array.strides, array.dtype.name, array.itemsize)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (BUFFER, r"expected shape \(4, 6\)"),
        (BUFFER[:, :6].copy(), r"expected strides \(8, 1\), got \(6, 1\)"),
        (BUFFER.view(np.int16)[:, :6], "expected float16, got int16"),
        (BUFFER[:, 1:7], ".* aligned to 4 bytes"),
    ],
)
def test_a_mismatch_is_refused_by_name(array, message):
    check_view(A, read_capsule(BUFFER[:, :6].__dlpack__()), 4)
    with pytest.raises(ValueError, match=f"^a: {message}"):
        check_view(A, read_capsule(array.__dlpack__()), 4)


def test_a_numpy_batch_that_cannot_overlap_as_described_is_refused():
    a = cg.GemmBatched(batch=2, m=2, n=2, k=2, batch_stride_a=0).tensors[0]
    with pytest.raises(ValueError, match=r"^a: .* overlap"):
        upload(a, np.arange(8, dtype=np.float16).reshape(a.shape), 0)


def test_host_memory_is_never_taken_for_device_memory():
    with pytest.raises(ValueError, match=r"^a: expected an array in GPU memory"):
        protocol_view("a", BUFFER, 0)


def test_the_float8_with_infinities_is_not_taken_for_the_one_without():
    a = cg.Gemm(m=2, n=8, k=16, dtype="float8_e4m3").tensors[0]
    check_type_and_shape(a, np.dtype(ml_dtypes.float8_e4m3fn).name, (2, 16))
    with pytest.raises(ValueError, match=r"^a: expected float8_e4m3fn, got float8_e4m3$"):
        check_type_and_shape(a, np.dtype(ml_dtypes.float8_e4m3).name, (2, 16))
