import os

import pytest

from cutlass_gen.toolchain import binaries


def test_eviction_takes_the_least_recently_used_and_counts_a_shared_file_once(empty_cache):
    for age, keys in enumerate((["new", "its_twin"], ["middle"], ["old"], ["oldest_but_read"])):
        binaries.store(keys, binaries.Compiled(bytes(1000)))
        os.utime(binaries.path_of(keys[0]), (1000 - age,) * 2)
    assert binaries.read("oldest_but_read")
    binaries.evict(3500)
    assert {path.stem for path in binaries.folder().iterdir()} == {"new", "its_twin", "middle", "oldest_but_read"}


def test_a_limit_that_is_no_number_is_refused_by_name(monkeypatch):
    monkeypatch.setenv("CUTLASS_GEN_CACHE_MB", "4 GB")
    with pytest.raises(ValueError, match=r"^CUTLASS_GEN_CACHE_MB: expected a whole number of megabytes"):
        binaries.size_limit()
