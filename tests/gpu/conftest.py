import os

import pytest

from cutlass_gen.core.errors import DeviceError
from cutlass_gen.core.target import HOPPER
from cutlass_gen.runtime import driver

# JAX would take three quarters of the GPU's memory, which other tests need.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@pytest.fixture(scope="package", autouse=True)
def gpu():
    try:
        found = driver.current_gpu()
    except DeviceError as error:
        pytest.skip(f"needs a GPU: {error}")
    if found.arch != HOPPER:
        pytest.skip(f"needs a Hopper GPU, not {found.model}")
    with driver.on_device(found.ordinal):
        yield found
