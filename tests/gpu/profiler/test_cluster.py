import json
import os

from tests.cluster import cluster, isolated
from tests.support import NO_GPU, run_cli


@isolated
def test_a_machine_without_a_gpu_tunes_on_a_cluster_that_has_one(tmp_path):
    with cluster((4, 1, os.environ)) as address:
        words = ("gemm", "m=2048", "n=2048", "k=2048", "--effort=first", "--json")
        remote = run_cli("profile", *words, "--ray", address, env=NO_GPU | {"CUTLASS_GEN_CACHE": str(tmp_path)})
    assert remote.returncode == 0, remote.stderr
    there, here = (json.loads(done.stdout)["gemm"] for done in (remote, run_cli("profile", *words)))
    assert (there["gpu"], there["config"], there["cached"]) == (here["gpu"], here["config"], False)
    assert there["microseconds"] > 0
