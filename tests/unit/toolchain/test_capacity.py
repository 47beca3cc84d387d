import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from cutlass_gen.toolchain import capacity

GB = 2**30


@pytest.fixture
def cgroup(tmp_path, monkeypatch):
    monkeypatch.setattr(capacity, "CGROUP", tmp_path)
    monkeypatch.setattr(capacity, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(capacity.os, "sched_getaffinity", lambda process: range(64))
    plenty = capacity.psutil.virtual_memory()._replace(available=500 * GB)
    monkeypatch.setattr(capacity.psutil, "virtual_memory", lambda: plenty)
    return tmp_path


def test_without_limits_every_core_compiles(cgroup):
    (cgroup / "memory.max").write_text("max\n")
    (cgroup / "cpu.max").write_text("max 100000\n")
    assert (capacity.parallel_jobs(None, GB), capacity.parallel_jobs(3, GB)) == (64, 3)


@pytest.mark.parametrize("limit", ["memory.max", "memory.high"])
def test_jobs_follow_a_containers_memory(cgroup, limit):
    (cgroup / limit).write_text(f"{8 * GB}\n")
    assert 1 < capacity.parallel_jobs(None, GB) == capacity.parallel_jobs(64, GB) < 8
    assert capacity.parallel_jobs(None, 9 * GB) == 1


def test_jobs_follow_the_limit_of_an_enclosing_batch_job(cgroup):
    (cgroup / "membership").write_text("0::/job/step\n")
    (cgroup / "job/step").mkdir(parents=True)
    (cgroup / "job/memory.max").write_text(f"{8 * GB}\n")
    assert capacity.parallel_jobs(None, GB) < 8


def test_jobs_follow_a_containers_share_of_the_cores(cgroup):
    (cgroup / "cpu.max").write_text("250000 100000\n")
    assert capacity.parallel_jobs(None, GB) == 3


@pytest.mark.parametrize(("size", "most"), [(GB, 7), (int(3.7 * GB), 2), (20 * GB, 1)])
def test_large_compiles_wait_for_memory(cgroup, size, most):
    (cgroup / "memory.max").write_text(f"{int(7.5 * GB) + capacity.psutil.Process().memory_info().rss}\n")
    budget, running, counts = capacity.MemoryBudget(), [], []

    def compile_one(index):
        with budget.reserve(size):
            running.append(index)
            time.sleep(0.1)
            counts.append(len(running))
            running.remove(index)

    with ThreadPoolExecutor(10) as pool:
        list(pool.map(compile_one, range(10)))
    assert (len(counts), max(counts)) == (10, most)
