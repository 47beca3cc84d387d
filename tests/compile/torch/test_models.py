import pytest

from tests import model_cases
from tests.model_cases import logged  # noqa: F401

torch = pytest.importorskip("torch")


class TestExported(model_cases.Exported):
    device, dtype, arch = "cpu", torch.float32, "cpu"


class TestCompiled(model_cases.Compiled):
    device, dtype = "cpu", torch.float32
