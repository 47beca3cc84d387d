"""Every family's awkward examples are right on every form that takes them."""

import pytest

from tests.gpu.harness import Library
from tests.support import all_examples, build_each, on_collective, on_every_kernel

CONFIGS = on_every_kernel(all_examples()) | on_collective(all_examples())


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return Library(build_each(CONFIGS, "examples"), tmp_path_factory.mktemp("examples"))


@pytest.mark.parametrize("name", [op.name for op in CONFIGS])
def test_matches_float64(library, name):
    library.call(name).assert_right()
