"""The parts of the first release's program that need a GPU."""

import cutlass_gen as cg
from tests.released import program_1
from tests.released.test_release_1 import unpack_built_folders


def test_kernels_built_today(tmp_path):
    program_1.call_kernels(program_1.build_module(tmp_path))


def test_kernels_that_the_release_built(tmp_path):
    unpack_built_folders(tmp_path)
    program_1.call_kernels(cg.load(tmp_path / "operations"))


def test_the_graph(tmp_path):
    program_1.run_graph(None, tmp_path)


def test_tuning():
    program_1.tune()
