"""Starts the pretending command line, and reads what its workers were asked."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import time

import psutil

from cutlass_gen.core.storage import cache_root
from tests.support import ROOT


def wait_for(condition, seconds=120):
    end = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < end, "it never happened"
        time.sleep(0.02)
    return found


def running(processes):
    def is_alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return list(filter(is_alive, processes))


def descendants(pid, name=""):
    def has_name(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.name().startswith(name)

    return list(filter(has_name, psutil.Process(pid).children(recursive=True)))


class Session:
    """It has a cache of its own. Unless it is `cold`, binaries are shared with other tests."""

    def __init__(self, folder, cold=False):
        self.folder, self.cache, self.launcher = folder, folder / "cache für alle", []
        self.cache.mkdir()
        if not cold:
            (cache_root() / "binaries").mkdir(parents=True, exist_ok=True)
            (self.cache / "binaries").symlink_to(cache_root() / "binaries")
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        self.env = os.environ | {"PYTHONPATH": path, "CUTLASS_GEN_CACHE": str(self.cache), "PRETEND_LOGS": str(folder)}
        (folder / "scratch").mkdir()
        self.env["TMPDIR"] = str(folder / "scratch")

    def env_with_module(self, name, source):
        """A copy of the environment, in which Python finds this module before any other of its name."""
        folder = self.folder / f"module_{name}"
        folder.mkdir()
        (folder / f"{name}.py").write_text(source)
        return self.env | {"PYTHONPATH": f"{folder}{os.pathsep}{self.env['PYTHONPATH']}"}

    def workload(self, *names):
        rows = (f"{name},gemm,{256 + 8 * index},256,256\n" for index, name in enumerate(names))
        (self.folder / "layers.csv").write_text("name,op,m,n,k\n" + "".join(rows))
        return self.folder / "layers.csv"

    def start(self, *words):
        command = [*self.launcher, sys.executable, "-m", "tests.pretend", *map(str, words)]
        return subprocess.Popen(command, env=self.env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    def run(self, *words):
        process = self.start(*words)
        output, errors = process.communicate(timeout=600)
        return subprocess.CompletedProcess(words, process.returncode, output, errors)

    def profile(self, *words):
        done = self.run("profile", *words, "--json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def requests(self, **wanted):
        log = self.folder / "requests"
        events = map(json.loads, log.read_text().split("\n")[:-1] if log.exists() else ())
        return [event for event in events if wanted.items() <= event.items()]

    def forget_requests(self):
        (self.folder / "requests").unlink()


def can_unshare(*options):
    return bool(shutil.which("unshare")) and subprocess.run(["unshare", *options, "true"]).returncode == 0
