"""Local Ray clusters. They run only in a network namespace that has nothing but loopback."""

import contextlib
import os
import secrets
import socket
import subprocess
import sys
import tempfile

import pytest

from tests.pretend.session import can_unshare
from tests.support import run_python

# Every process in these namespaces dies with the first.
NAMESPACES = ("--map-root-user", "--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc")
ADDRESS = "127.0.0.1:6379"
RAISE_LOOPBACK = """if True:
    import fcntl, socket, struct, subprocess, sys
    fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))
    socket.sethostname("localhost")  # Ray takes its address from this name.
    sys.exit(subprocess.run(sys.argv[1:]).returncode)
"""


def isolated(test):
    """Runs the test in a pytest of its own, within the namespaces."""

    def outer(request, tmp_path):
        pytest.importorskip("ray")
        if os.environ.get("TEST_IS_ISOLATED"):
            return test(tmp_path)
        if not can_unshare(*NAMESPACES):
            pytest.skip("needs unshare, and leave to make namespaces")
        inner = (sys.executable, "-m", "pytest", "-q", "--tb=short", "--basetemp", tmp_path / "in", request.node.nodeid)
        env = {
            "RAY_USAGE_STATS_ENABLED": "0",
            "TEST_IS_ISOLATED": "1",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(),
            # At Ray's default of 15, the compilers of other tests starve a worker for a minute as it starts.
            "RAY_worker_niceness": "0",
        }
        done = run_python(
            "-c", RAISE_LOOPBACK, *inner, env=env, launcher=("unshare", *NAMESPACES), cwd=request.config.rootpath
        )
        assert done.returncode == 0 and "1 passed" in done.stdout, done.stdout[-6000:] + done.stderr[-2000:]
        return None

    return outer


@contextlib.contextmanager
def cluster(*nodes):
    """Each node is its CPUs, its GPUs and its environment."""
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:  # Sockets need a short path.
        head = ["--head", "--include-dashboard=false", f"--temp-dir={folder}"]
        for index, (cpus, gpus, env) in enumerate(nodes):
            command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--disable-usage-stats"]
            command += ["--node-ip-address=127.0.0.1", "--object-store-memory=100000000", f"--num-cpus={cpus}"]
            command += [f"--num-gpus={gpus}", *([f"--address={ADDRESS}"] if index else head)]
            subprocess.run(command, env=env, check=True, stdout=subprocess.DEVNULL)
        yield ADDRESS
