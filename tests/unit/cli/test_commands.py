import json
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner

import cutlass_gen as cg
from cutlass_gen.cli import main
from tests.support import FIXTURES, NO_GPU, own_files, run_cli, run_python

pytestmark = pytest.mark.usefixtures("empty_cache")

GEMM = ("gemm", "m=64", "n=64", "k=64")


def invoke(*words):
    return CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)


def test_generate_names_the_module_after_the_file(tmp_path):
    workload, output = tmp_path / "my model.csv", tmp_path / "Ausgabe für später"
    workload.write_text("op,name,m,n,k\ngemm,up,64,64,64\n")
    done = run_cli("generate", workload, "-o", output, env=NO_GPU)
    assert sorted(done.stdout.splitlines()) == sorted(map(str, output.iterdir()))
    assert own_files(output.iterdir()) == ["my_model.cu", "my_model.h", "up.cu"]
    assert "my_model_module_workspace_size" in (output / "my_model.h").read_text()
    assert "not tuned" in done.stderr


@pytest.mark.parametrize("command", ["generate", "build"])
@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("gemm", "m=64", "n=64"), "k: required"),
        ((*GEMM, "m=32"), "m: given twice"),
        ((*GEMM, "bias"), "expected name=value"),
        ((*GEMM, "epilogue=system('ls')"), "epilogue: 'system'"),
        ((*GEMM, "--arch", "sm_52"), "arch: "),
        ((*GEMM, "--arch", "sm_75", "--backend", "direct"), "Use classic"),
        (("gem", "m=64"), "Did you mean 'gemm'"),
        (("missing.csv",), "missing.csv: No such file"),
    ],
)
def test_bad_input_exits_with_2_and_writes_nothing(tmp_path, command, words, message):
    done = invoke(command, *words, "-o", tmp_path / "out")
    assert (done.exit_code, done.stdout) == (2, "")
    assert message in done.stderr
    assert list(tmp_path.iterdir()) == []


def test_profile_without_a_gpu_says_what_it_needs():
    done = run_cli("profile", *GEMM, env=NO_GPU)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.startswith("Error: profiling needs a GPU")


@pytest.mark.parametrize("option", ["--jobs=0", "--budget=-1", "--budget=nan", "--effort=most"])
def test_profile_refuses_bad_options(option):
    done = invoke("profile", *GEMM, option)
    assert done.exit_code == 2
    assert option[2:].partition("=")[0] in done.stderr


def test_candidates_are_those_of_the_library():
    expected = cg.candidates(cg.Gemm(m=64, n=64, k=64), "sm_80")
    assert json.loads(invoke("candidates", *GEMM, "--arch=80", "--json").stdout) == {"gemm": expected}
    *_, line = invoke("candidates", *GEMM, "--arch=80", "--limit=1").stdout.splitlines()
    assert line.endswith(expected[0].label)


def test_cache_import_list_export_and_clear(tmp_path, empty_cache):
    stored = json.loads((FIXTURES / "export_1.json").read_text())["records"]
    assert f"Imported {len(stored)} of" in invoke("cache", "import", FIXTURES / "export_1.json").stdout
    assert invoke("cache", "list").stdout.count(stored[0]["gpu"]) == len(stored)
    invoke("cache", "export", tmp_path / "again.json")
    again = json.loads((tmp_path / "again.json").read_text())["records"]
    assert sorted(map(str, again)) == sorted(map(str, stored))

    (empty_cache / "notes.txt").write_text("mine")
    invoke("cache", "clear")
    assert invoke("cache", "list").stdout.startswith("0 winner(s)")
    assert {path.name for path in empty_cache.rglob("*") if path.is_file()} - {"lock"} == {"notes.txt"}


def test_an_export_replaces_only_an_earlier_export(tmp_path):
    for name, text in (("mine.csv", "op,m,n,k\ngemm,8,8,8\n"), ("mine.json", '{"format": 1, "ops": []}')):
        (tmp_path / name).write_text(text)
        done = invoke("cache", "export", tmp_path / name)
        assert (done.exit_code, (tmp_path / name).read_text()) == (2, text) and "is not an export" in done.stderr
    for text in ("", (FIXTURES / "export_1.json").read_text()):
        (tmp_path / "winners.json").write_text(text)
        assert invoke("cache", "export", tmp_path / "winners.json").exit_code == 0
        assert json.loads((tmp_path / "winners.json").read_text())["records"] == []


def test_clearing_and_importing_at_once_both_succeed():
    script = """if True:
        import sys
        from cutlass_gen.cli import main
        for _ in range(60):
            assert not main(["cache", *sys.argv[1:]], standalone_mode=False)
    """
    with ThreadPoolExecutor(2) as pool:
        jobs = (("clear",), ("import", FIXTURES / "export_1.json"))
        assert [done.stderr for done in pool.map(lambda words: run_python("-c", script, *words), jobs)] == ["", ""]


def test_an_export_over_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(2**30 + 1)
    tracemalloc.start()
    done = invoke("cache", "import", tmp_path / "huge.json")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "larger than 1024 MB" in done.stderr and peak < 2**24


@pytest.mark.parametrize("words", [("candidates", *GEMM), ("cache", "list"), ("--help",)])
def test_a_full_standard_output_is_an_ordinary_error(words):
    done = run_cli(*words, launcher=("sh", "-c", 'exec "$@" >/dev/full', "sh"), env=NO_GPU)
    assert (done.returncode, done.stderr) == (1, "Error: cannot write the output: No space left on device\n")


@pytest.mark.parametrize(("output", "message"), [("/proc/out", "cannot write to /proc/out"), (".", "not generated")])
def test_an_unusable_output_is_reported_before_anything_is_compiled(tmp_path, output, message):
    (tmp_path / "CMakeLists.txt").write_text("project(mine)\n")
    done = run_cli("build", *GEMM, "-o", output, env=NO_GPU | {"NVCC_CCBIN": "no-such-compiler"}, cwd=tmp_path)
    assert done.returncode and message in done.stderr
