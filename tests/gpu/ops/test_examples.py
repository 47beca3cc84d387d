"""Every family's awkward examples are right on every form that takes them."""

import pytest

from tests.gpu.harness import Libraries
from tests.support import all_examples, on_collective, on_hopper_and_mma

CONFIGS = on_hopper_and_mma(all_examples()) | on_collective(all_examples())


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return Libraries(CONFIGS, "examples", tmp_path_factory.mktemp("examples"))


@pytest.mark.parametrize("name", [op.name for op in CONFIGS])
def test_matches_float64(library, name):
    library.call(name).assert_right()
