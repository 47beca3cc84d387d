import dataclasses
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import cutlass_gen as cg
from cutlass_gen.core.target import HOPPER, Gpu, parse_arch, parse_archs
from cutlass_gen.profiler import records
from cutlass_gen.profiler.results import Result, Trial
from cutlass_gen.profiler.selection import requested_models
from cutlass_gen.runtime import driver
from tests.graph_cases import graph_of
from tests.support import FIXTURES, run_python
from tests.unit.graph.test_gating import of_columns

pytestmark = pytest.mark.usefixtures("empty_cache")

GPU = "Test card"
OP = cg.GemmBatched(batch=2, m=64, n=64, k=64, epilogue="bias", name="layer")
CONFIGS = cg.candidates(OP, HOPPER.name)


@pytest.fixture(autouse=True)
def no_compiler(monkeypatch):
    """Records then go stale only through their templates."""

    def missing():
        raise records.ToolchainError("nvcc was not found")

    monkeypatch.setattr(records, "find_nvcc", missing)


def record(
    config=CONFIGS[1], effort="default", complete=True, op=OP, gpu=GPU, backend=None, templates=None, apart=False
):
    result = Result(op, gpu, config, 3.0, (Trial(config, 3.0),), effort, complete, apart=apart)
    return records.Record(result, HOPPER, backend, templates or records.templates_digest(result), "13.0.0")


def winner(op=OP, gpu=GPU, backend=None):
    found = records.find(op, HOPPER, gpu, backend)
    return found and found.result.config


@pytest.mark.parametrize(
    "change",
    [
        {"dtype": "bfloat16"},
        {"out_dtype": "float32"},
        {"transpose_a": True},
        {"lda": 128},
        {"batch": 3},
        {"batch_stride_b": 8192},
        {"broadcast": "a"},
        {"epilogue": "bias_relu"},
        {"operands": {"bias": "m"}},
    ],
)
def test_any_other_computation_is_a_miss(change):
    records.store(record())
    assert winner(dataclasses.replace(OP, **change)) is None


@pytest.mark.parametrize("change", [{"name": "other"}, {"epilogue": "(acc+bias)"}, {"lda": 64, "batch_stride_a": 4096}])
def test_another_name_or_spelling_is_a_hit(change):
    records.store(record())
    assert winner(dataclasses.replace(OP, **change)) == CONFIGS[1]
    assert winner(gpu="Another card") is None


def test_a_record_answers_only_an_equal_or_narrower_search():
    assert [record().answers(effort) for effort in ("first", "default", "max")] == [True, True, False]
    assert not record(effort="max", complete=False).answers("default")
    assert not record(templates="older").answers("first")


def test_a_narrower_or_interrupted_search_never_replaces_a_record():
    records.store(record())
    assert not records.store(record(CONFIGS[2], effort="first"))
    assert not records.store(record(CONFIGS[2], effort="max", complete=False))
    assert winner() == CONFIGS[1]
    assert records.store(record(CONFIGS[2], effort="max"))
    assert winner() == CONFIGS[2]


def test_a_search_of_one_back_end_does_not_answer_for_all():
    classic = cg.candidates(OP, HOPPER.name, "classic")[0]
    records.store(record(classic, backend="classic"))
    assert winner() is None
    records.store(record())
    assert [winner(backend=backend) for backend in (None, "direct", "classic")] == [CONFIGS[1], CONFIGS[1], classic]


def test_a_stale_winner_is_used_with_a_warning_until_it_is_measured_again():
    records.store(record(effort="max", templates="older"))
    with pytest.warns(cg.StaleWinnerWarning):
        assert cg.emit(OP, 90, gpu=GPU).code == cg.emit(OP, 90, config=CONFIGS[1]).code
    assert records.store(record(CONFIGS[2]))


def test_several_cached_models_need_a_choice(monkeypatch):
    monkeypatch.setattr("cutlass_gen.runtime.driver.gpu_if_present", lambda: None)
    records.store(record())
    assert cg.emit(OP, require_tuned=True).code == cg.emit(OP, config=CONFIGS[1]).code
    records.store(record(CONFIGS[2], gpu="Another card"))
    with pytest.raises(ValueError, match=r"^gpu: .*Another card, Test card"):
        cg.emit(OP)
    assert cg.emit(OP, gpu="Another card").code == cg.emit(OP, config=CONFIGS[2]).code


@pytest.mark.parametrize("damage", [lambda text: text[:50], lambda text: "[]", lambda text: text.replace("64", '"x"')])
def test_a_damaged_record_is_a_miss_and_is_replaced(damage):
    records.store(record())
    (path,) = records.folder().glob("*/*/*.json")
    path.write_text(damage(path.read_text()))
    assert winner() is None
    assert records.store(record(effort="first"))


def test_a_record_from_a_later_release_is_a_miss_and_is_kept():
    records.store(record())
    (path,) = records.folder().glob("*/*/*.json")
    path.write_text('{"format": 99}')
    assert winner() is None
    assert not records.store(record())


def test_eight_processes_lose_no_record(tmp_path):
    def import_own(index):
        own = [record(op=dataclasses.replace(OP, batch=3 + index)), record(effort="max" if index == 3 else "first")]
        (tmp_path / f"{index}.json").write_text(records.export_text(own))
        return run_python("-m", "cutlass_gen", "cache", "import", tmp_path / f"{index}.json").returncode

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(import_own, range(8))) == [0] * 8
    assert len(records.all_records()) == 9
    assert records.find(OP, HOPPER, GPU, None).result.effort == "max"


def test_an_export_with_one_bad_record_is_refused_whole(tmp_path):
    fields = json.loads(records.export_text([record(), record()]))
    fields["records"][1]["config"]["stages"] = "4>(); abort"
    (tmp_path / "export.json").write_text(json.dumps(fields))
    with pytest.raises(ValueError, match="record 2: config: stages"):
        records.read_export(tmp_path / "export.json")


def test_winners_of_both_timings_coexist_and_stand_in_for_each_other(tmp_path):
    def found():
        return [records.find(OP, HOPPER, GPU, None, apart).result.config for apart in (False, True)]

    both = [record(CONFIGS[1]), record(CONFIGS[2], apart=True)]
    for only in both:
        records.clear()
        records.store(only)
        assert found() == [only.result.config] * 2
    records.store(both[0])
    (tmp_path / "export.json").write_text(records.export_text(records.all_records()))
    records.clear()
    assert all(map(records.store, records.read_export(tmp_path / "export.json")))
    assert found() == CONFIGS[1:3]
    assert cg.emit(OP, 90, gpu=GPU).code == cg.emit(OP, 90, config=CONFIGS[2]).code


@pytest.mark.parametrize("flaw", [{"effort": "first"}, {"complete": False}, {"templates": "older"}])
def test_a_better_informed_winner_of_the_other_timing_comes_first(flaw):
    records.store(record(CONFIGS[1]))
    records.store(record(CONFIGS[2], apart=True, **flaw))
    assert winner() == CONFIGS[1]


def test_only_what_an_earlier_release_would_misread_has_the_later_format():
    exports = (records.export_text(own) for own in ([record()], [record(), record(apart=True)]))
    formats = [[own["format"] for own in (export, *export["records"])] for export in map(json.loads, exports)]
    assert formats == [[1, 1], [2, 1, 2]]


@pytest.mark.parametrize(("version", "kinds"), [(2, {(False, False), (True, False)}), (3, {(True, True)})])
def test_exports_and_caches_of_later_formats_open_whole(empty_cache, version, kinds):
    shutil.copytree(FIXTURES / f"winners_{version}", empty_cache / "winners")
    found = records.read_export(export := FIXTURES / f"export_{version}.json")
    assert json.loads(records.export_text(found)) == json.loads(export.read_text())
    assert {(own.result.apart, own.on_later_gpu) for own in found} == kinds
    for stored in found:
        result = stored.result
        assert records.find(result.op, stored.arch, result.gpu, stored.backend, result.apart) == stored


def test_exports_of_format_1_open_whole():
    stored = json.loads((FIXTURES / "export_1.json").read_text())["records"]
    found = records.read_export(FIXTURES / "export_1.json")
    assert {record.result.op.kind for record in found} == {"gemm", "gemm_batched", "attention", "conv2d"}
    fixed_gemms = [record.result for record in found if record.result.op.family == "gemm" and not record.result.op.dims]
    assert {result.config.form for result in fixed_gemms} == {"tiled", "swapped", "classic", "collective"}
    assert json.loads(records.export_text(found))["records"] == stored


def test_caches_of_format_1_are_found(empty_cache):
    shutil.copytree(FIXTURES / "winners_1", empty_cache / "winners")
    for stored in records.read_export(FIXTURES / "export_1.json"):
        assert records.find(stored.result.op, stored.arch, stored.result.gpu, stored.backend) == stored


def test_an_export_cannot_bring_control_characters_or_absurd_times(tmp_path):
    export = json.loads((FIXTURES / "export_1.json").read_text())
    export["records"][0]["trials"][0]["error"] = "\x1b[2J\ud800 failed"
    (tmp_path / "export.json").write_text(json.dumps(export))
    assert records.read_export(tmp_path / "export.json")[0].result.trials[0].error == "?[2J? failed"
    export["records"][0]["microseconds"] = 1e-320
    (tmp_path / "export.json").write_text(json.dumps(export))
    with pytest.raises(ValueError, match="record 1: microseconds: expected a time"):
        records.read_export(tmp_path / "export.json")


def test_a_listing_reads_all_but_the_trials(empty_cache):
    op = cg.Gemm(m=8, n=8, k=8, epilogue="acc + s + trials", operands={"s": "n", "trials": "m"})
    config = cg.candidates(op, 90)[0]
    result = Result(op, "Card", config, 2.0, (Trial(config, 2.0),), "default", True, cached=True)
    records.store(records.Record(result, HOPPER, None, "templates", "13.0.0"))
    assert [record.result for record in records.all_records(with_trials=False)] == [
        dataclasses.replace(result, trials=())
    ]


@pytest.mark.parametrize(("fields", "is_found"), [({"dtype": "float32"}, True), ({"k": 61}, True), ({}, False)])
def test_an_old_export_from_when_only_classic_ran_answers_for_all_back_ends(fields, is_found):
    op = dataclasses.replace(OP, **fields)
    config = cg.candidates(op, 90, "classic")[-1]
    records.store(record(config, op=op, backend="classic", templates="earlier"))
    assert (winner(op), winner(op, backend="classic")) == (config if is_found else None, config)


@pytest.mark.parametrize(
    ("op", "arch", "backend"),
    [
        (OP, "sm_80", "classic"),
        (cg.Attention(batch=1, seq_q=64, heads=2, head_dim=64), "sm_89", "classic"),
        (cg.Gemm(m=64, n=64, k=64, dtype="float8_e4m3"), "sm_100a", "collective"),
    ],
)
def test_an_old_export_from_before_direct_came_to_its_architecture_answers_for_all_back_ends(op, arch, backend):
    config = cg.candidates(op, arch, backend)[-1]
    records.store(dataclasses.replace(record(config, op=op, backend=backend, templates="old"), arch=parse_arch(arch)))
    with pytest.warns(cg.StaleWinnerWarning):
        assert cg.emit(op, arch, gpu=GPU, require_tuned=True).code == cg.emit(op, arch, config=config).code


def on_sm_80(index, gpu, is_later=False):
    config = cg.candidates(OP, "sm_80")[index]
    own = record(config, gpu=gpu, apart=True)
    records.store(dataclasses.replace(own, arch=parse_arch("sm_80"), on_later_gpu=is_later))
    return cg.emit(OP, "sm_80", config=config).code


def test_winners_from_a_later_gpu_serve_only_that_model(monkeypatch):
    monkeypatch.setattr(driver, "gpu_if_present", lambda: None)
    guessed, later = cg.emit(OP, "sm_80").code, on_sm_80(3, "Later card", is_later=True)
    assert cg.emit(OP, "sm_80").code == guessed != later == cg.emit(OP, "sm_80", gpu="Later card").code
    own = on_sm_80(5, "Own card")
    assert cg.emit(OP, "sm_80").code == own


def test_each_architecture_of_a_list_takes_its_own_winners(monkeypatch):
    monkeypatch.setattr(driver, "gpu_if_present", lambda: None)
    records.store(record(CONFIGS[7]))
    on_sm_80(3, "First"), on_sm_80(9, "Second")
    with pytest.raises(ValueError, match=r"^gpu: winners for sm_80 .* First, Second"):
        cg.emit(OP, "sm_80,sm_90a")
    with pytest.raises(ValueError, match=r"^gpu: First and Second both have winners for sm_80"):
        cg.emit(OP, "sm_80,sm_90a", gpu=["First", "Second"])
    with pytest.raises(ValueError, match=r"^gpu: no winners .* for 'Third'"):
        cg.emit(OP, "sm_80,sm_90a", gpu=["First", "Third"])
    code = cg.emit(OP, "sm_80,sm_90a", gpu="Second", require_tuned=True).code
    assert CONFIGS[7].label in code and cg.candidates(OP, "sm_80")[9].label in code


def test_a_model_is_named_for_the_latest_architecture_that_it_would_run(monkeypatch):
    monkeypatch.setattr(driver, "gpu_if_present", lambda: Gpu(0, "Present", 120, 0, 100, (13, 0)))
    records.store(record())
    on_sm_80(3, "Own card"), on_sm_80(4, GPU, is_later=True)
    archs = parse_archs("sm_80,sm_89,sm_90a")
    assert requested_models(archs, [GPU, "Present", "Own card"]) == ["Own card", "Present", GPU]
    assert requested_models(archs, GPU) == [None, None, GPU]


def test_a_graph_keeps_the_winners_and_configurations_of_its_plain_products():
    graph = graph_of(of_columns, x=((64, 64), "float16"), w=((256, 64), "float16"), bias=((256,), "float16"))
    plain, gated = cg.Gemm(m=64, n=256, k=64), cg.Gemm(m=64, n=128, k=64, gated=True)
    assert "gated, float16" not in cg.emit(graph, 90, config=cg.candidates(plain, 90, "collective")[0]).code
    for op in (plain, gated):
        records.store(record(config := cg.candidates(op, 90)[5], op=op))
        code = cg.emit(graph, 90, require_tuned=True).code
        assert ("gated, float16" in code) == op.gated and config.label in code


def test_a_graph_keeps_the_winner_of_alibi_as_a_bias():
    def function(q, slope):
        distances = (cg.graph.arange(64) - cg.graph.arange(64)[:, None]).astype("float16")
        return cg.graph.softmax(q @ q.mT + slope * distances, -1) @ q

    graph = graph_of(function, q=((2, 4, 64, 16), "float16"), slope=((4, 1, 1), "float16"))
    assert "score = " in cg.emit(graph, 90).code
    biased = cg.Attention(batch=2, seq_q=64, heads=4, head_dim=16, scale=1, bias="hqk", layout="bhsd")
    records.store(record(cg.candidates(biased, 90)[0], op=biased))
    assert "bias along hqk" in cg.emit(graph, 90, require_tuned=True).code
