"""A search through a real Ray cluster and real nvcc. Only the GPUs are pretended."""

import json
import signal

import psutil

from tests.cluster import cluster, isolated
from tests.pretend.session import Session, descendants, running, wait_for
from tests.pretend.worker import MODEL

# As `sitecustomize`, it ends a node's first worker before that has registered with Ray.
DIE_ONCE = """if True:
    import os, sys
    died = os.path.join(os.environ["PRETEND_LOGS"], "died")
    if any(word.endswith("default_worker.py") for word in sys.orig_argv) and not os.path.exists(died):
        open(died, "w").close()
        os._exit(1)
"""


def ray_process_above(process):
    return next(parent for parent in process.parents() if parent.parent().name() == "raylet")


def compiler_on_a_node():
    return wait_for(lambda: running(descendants(1, "cicc")))[0]


@isolated
def test_a_search_on_a_cluster_survives_lost_workers(tmp_path):
    session = Session(tmp_path, cold=True)
    other_model = session.env | {"PRETEND_MODEL": "Other card"}
    other_compiler = session.env | {"NVCC_APPEND_FLAGS": "-DOTHER"}
    with cluster((2, 1, session.env), (0, 1, other_model), (1, 0, other_compiler)) as address:
        words = (session.workload("stuck"), "--ray", address)
        undecided = session.run("profile", *words)
        assert undecided.returncode == 2 and "gpu: the cluster has several models" in undecided.stderr
        assert "Leaving out the node" in undecided.stderr

        words += ("--gpu", MODEL)
        process = session.start("profile", *words)
        compiler_on_a_node()
        process.send_signal(signal.SIGINT)
        wait_for(lambda: not running(descendants(1, "cicc") + descendants(1, "nvcc")), seconds=2)
        assert "Traceback" not in process.communicate()[1]

        (tmp_path / "hold").touch()
        process = session.start("profile", *words, "--json")
        ray_process_above(compiler_on_a_node()).kill()
        assert not descendants(process.pid, "nvcc")
        (stuck,) = wait_for(lambda: session.requests(kind="stuck"))
        ray_process_above(psutil.Process(stuck["pid"])).kill()
        wait_for(lambda: len(session.requests(kind="prepare")) == 2)
        (tmp_path / "hold").unlink()
        output, errors = process.communicate(timeout=300)
        assert process.returncode == 0, errors
        done = session.run("build", *words, "-o", tmp_path / "out")
        assert done.returncode == 0, done.stderr

    result = json.loads(output)["stuck"]
    assert result["complete"] and result["gpu"] == MODEL and not any(trial["error"] for trial in result["trials"])
    assert {event["model"] for event in session.requests(kind="time")} == {None}
    (built,) = json.loads((tmp_path / "out/manifest.json").read_text())["kernels"]
    assert (built["config"], built["tuned"]) == (result["config"], True)
    # The same search on this machine finds every binary in the cache, and the same times.
    for record in session.cache.glob("winners/*/*/*.json"):
        record.unlink()
    assert session.profile(words[0])["stuck"]["trials"] == result["trials"]


@isolated
def test_a_node_is_kept_when_a_worker_dies_as_it_starts(tmp_path):
    session = Session(tmp_path)
    unlucky = session.env_with_module("sitecustomize", DIE_ONCE)
    # Ray starts no workers ahead on a node without CPUs, so the one that dies is one that the search waits for.
    with cluster((2, 0, session.env), (0, 1, unlucky)) as address:
        result = session.profile(session.workload("plain"), "--ray", address, "--effort=first")["plain"]
    assert (tmp_path / "died").exists()
    assert result["complete"] and result["gpu"] == MODEL
