import dataclasses
import re

import pytest

import cutlass_gen as cg
from cutlass_gen import graph as G
from cutlass_gen.codegen.probes import candidate_probe
from cutlass_gen.codegen.rendering import header_text
from cutlass_gen.core.signature import CUDA_ERROR_BASE, STATUSES, WORKSPACE_ALIGNMENT
from cutlass_gen.core.target import HOPPER
from tests.support import cubins_of, own_files, run_python

FFN = cg.Gemm(m=1820, n=768, k=768, epilogue="bias_gelu", name="ffn")


def test_importing_and_emitting_start_no_program_and_need_no_driver():
    script = """if True:
        import sys
        def forbid(event, arguments):
            if event == "ctypes.dlopen" and "libcuda" in str(arguments[0]):
                raise OSError("no driver")
            assert event != "subprocess.Popen"
        sys.addaudithook(forbid)
        import cutlass_gen as cg
        print(cg.emit(cg.Gemm(m=64, n=64, k=64)).code)
    """
    done = run_python("-c", script, env={"PATH": "", "CUDA_HOME": ""})
    assert "wgmma" in done.stdout, done.stderr


def test_parameters_come_in_the_documented_order():
    operands = {"Zeta": "m", "gate": "n", "gain": "scalar"}
    source = cg.emit(dataclasses.replace(FFN, epilogue="gain * Zeta * gate + alpha * acc + bias", operands=operands))
    assert " ".join(source.arguments) == "a b bias gate Zeta out alpha gain workspace workspace_bytes stream"
    assert (
        "int ffn(const void* a, const void* b, const void* bias, const void* gate, const void* Zeta, void* out, "
        "float alpha, float gain, void* workspace, size_t workspace_bytes, cudaStream_t stream);"
    ) in " ".join(source.header.split())


def test_the_default_is_the_first_candidate(empty_cache):
    assert cg.emit(FFN).code == cg.emit(FFN, config=cg.candidates(FFN)[0]).code
    with pytest.raises(cg.Error, match=r"^require_tuned: no winner is cached for ffn"):
        cg.emit(FFN, require_tuned=True)


def test_repeated_kinds_are_numbered_and_share_a_kernel():
    op = cg.Gemm(m=64, n=64, k=64)
    source = cg.emit([op, op])
    assert "int gemm_1(" in source.header and "int gemm_2(" in source.header
    assert cubins_of(source) == cubins_of(cg.emit(op))


@pytest.mark.parametrize(
    ("what", "options", "message"),
    [
        ([FFN, FFN], {}, "name: 'ffn' is given twice"),
        ([FFN, dataclasses.replace(FFN, name="ffn_workspace_size")], {}, "name: .* both define ffn_workspace_size"),
        ([], {}, "what: "),
        ("gemm", {}, "what: "),
        (FFN, {"name": "../up"}, "name: "),
        (FFN, {"name": "stdint"}, "name: .* system header"),
        (FFN, {"backend": "fast"}, "backend: "),
    ],
)
def test_bad_requests_are_refused(what, options, message):
    with pytest.raises(ValueError, match=f"^{message}"):
        cg.emit(what, **options)


def test_writing_replaces_only_its_own_files(tmp_path):
    (tmp_path / "mine.cu").write_text("// mine")
    cg.emit([FFN, cg.Gemm(m=8, n=8, k=7, name="dropped")], name="ffn").write(tmp_path)
    (tmp_path / "kept.cu").write_text((tmp_path / "dropped.cu").read_text())
    cg.emit(FFN).write(tmp_path)
    assert own_files(tmp_path.iterdir()) == ["ffn.cu", "ffn.h", "kept.cu", "mine.cu"]
    with pytest.raises(ValueError, match=r"mine\.cu exists and was not generated"):
        cg.emit(dataclasses.replace(FFN, name="mine")).write(tmp_path)
    assert (tmp_path / "mine.cu").read_text() == "// mine"
    assert not (tmp_path / "mine.h").exists()


def test_a_module_ships_the_cubin_that_the_profiler_times():
    for config in cg.candidates(FFN)[:200:20]:
        timed = candidate_probe(dataclasses.replace(FFN, name="other"), config, HOPPER).unit.cubins
        assert cubins_of(cg.emit(FFN, 90, config=config)) == set(timed)


def test_the_shared_header_numbers_the_statuses_as_python_does():
    text = header_text("cutlass_gen_status.cuh")
    assert re.findall(r"  k(\w+),", text) == [own.name.title().replace("_", "") for own in STATUSES]
    assert [own.code for own in STATUSES] == list(range(len(STATUSES)))
    assert re.findall(r"= (\d+)", text) == [str(CUDA_ERROR_BASE), str(WORKSPACE_ALIGNMENT)]


def test_a_ranged_mlp_is_short_holds_each_header_once_and_uses_the_graphs_names(empty_cache):
    g = G.Graph("mlp")
    x, up, down = (
        g.input("x", (cg.Dim("tokens", 1, 4096), 768)),
        g.input("up", (3072, 768)),
        g.input("down", (768, 3072)),
    )
    g.output("hidden", G.layer_norm(G.gelu(x @ up.T + g.input("bias", (3072,))) @ down.T))
    source = cg.emit(g, 90)
    assert source.code.count("\n") < 2500
    assert source.code.count("struct TiledGemm {") == 1 and '#include "' not in source.code
    assert "hidden_reduce{_data(_from_down_gemm), _data(hidden)," in source.files["mlp.cu"]


def test_an_operation_for_the_cpu_is_pointed_to_graphs():
    with pytest.raises(ValueError, match="'cpu' only builds graphs"):
        cg.emit(cg.Gemm(m=8, n=8, k=8), "cpu")
