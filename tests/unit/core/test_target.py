import dataclasses

import pytest

import cutlass_gen as cg
from cutlass_gen.core.target import Gpu, arch_of, arch_to_tune, parse_arch, parse_archs
from cutlass_gen.ops.candidates import ranked


def card(capability, multiprocessors=100, l2_bytes=2**25, bandwidth=1e6):
    return Gpu(0, "Card", capability, l2_bytes, multiprocessors, (13, 0), bandwidth)


@pytest.mark.parametrize(
    ("name", "spellings"),
    [
        ("sm_87", (87, "8.7", "SM87")),
        ("sm_103a", (103, "10.3", "sm_103", "sm103a")),
        ("sm_110a", (110, "11.0")),
        ("sm_120", (120, "12.0", "sm_120a", " sm120 ")),
        ("sm_121", (121, "12.1")),
    ],
)
def test_spellings(name, spellings):
    assert {parse_arch(spelling).name for spelling in (name, *spellings)} == {name}


@pytest.mark.parametrize("value", ["sm_80,sm_90a", "sm_80, 90,", "8.0;9.0", "80 90 80", [80, "sm_90a"], (8.0, 9.0)])
def test_lists(value):
    assert [arch.name for arch in parse_archs(value)] == ["sm_80", "sm_90a"]


@pytest.mark.parametrize("value", ["", ",", [], "sm_80,sm_52", [80, None], "sm_80,cpu"])
def test_bad_lists_are_refused(value):
    with pytest.raises(ValueError, match=r"^arch: "):
        cg.emit(cg.Gemm(m=8, n=8, k=8), value)


@pytest.mark.parametrize(
    ("capability", "name", "code"),
    [(88, "sm_86", "sm_86"), (101, "sm_89", "sm_100"), (122, "sm_120", "sm_120"), (150, "sm_120", "compute_120")],
)
def test_an_unknown_gpu_gets_portable_kernels_within_99_kb(capability, name, code):
    arch = arch_to_tune(card(capability))
    assert (arch.name, arch.shared_memory) == (name, 99 * 1024)
    assert arch.gencodes == [f"-gencode=arch={name.replace('sm', 'compute')},code={code}"]


def test_a_gpu_that_is_too_old_is_named():
    with pytest.raises(cg.Error, match=r"Card is sm_70.* from sm_75 on"):
        arch_of(card(70))


def test_an_earlier_architecture_is_tuned_within_the_limits_of_both():
    assert arch_to_tune(card(90), 80).shared_memory == 163 * 1024
    assert arch_to_tune(card(89), 80).shared_memory == arch_to_tune(card(90), 86).shared_memory == 99 * 1024
    for capability, wanted in ((80, 86), (120, 90), (103, 100)):
        with pytest.raises(ValueError, match=r"^arch: .* does not run on Card"):
            arch_to_tune(card(capability), wanted)


def test_the_cost_model_follows_the_card():
    def estimate(op, **changes):
        return min(ranked(op, arch_of(dataclasses.replace(card(89), **changes)), "direct").values())

    large, few_rows = cg.Gemm(m=8192, n=8192, k=8192), cg.Gemm(m=1, n=16384, k=16384)
    assert estimate(large, multiprocessors=50) / estimate(large) == pytest.approx(2, rel=0.1)
    assert estimate(few_rows, memory_bytes_per_us=0.5e6) / estimate(few_rows) == pytest.approx(2, rel=0.1)
    assert estimate(large, memory_bytes_per_us=1e5) > estimate(large, memory_bytes_per_us=1e5, l2_bytes=2**29)
