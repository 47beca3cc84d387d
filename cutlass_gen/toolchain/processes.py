"""Runs compilers so that neither they nor their files outlive this process, however it ends."""

import contextlib
import os
import re
import shutil
import signal
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from subprocess import DEVNULL, PIPE, STDOUT, Popen

from cutlass_gen.core.errors import CompileError, CompilerKilledError

# It leads the compilers' process group, and wakes when its input closes, which the death of this process does.
_WATCHDOG = 'read -r _; trap "" TERM; kill -TERM 0; command -p sleep 0.5; command -p rm -rf -- "$1"; kill -KILL 0'
# The front ends grow their heaps page by page. Large pages save a seventh of their time.
_QUICKER_HEAP = {"GLIBC_TUNABLES": f"glibc.malloc.hugetlb=1:glibc.malloc.top_pad={2**26}"}


class ProcessGroup:
    """Compilers, and the temporary folder that they work in. Both come into being when they are first needed."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._started: tuple[Path, Popen[bytes]] | None = None
        self.stopped = False

    def _start(self) -> tuple[Path, Popen[bytes]]:
        if self.stopped:
            raise cancelled()
        if self._started is None:
            root = Path(tempfile.mkdtemp(prefix="cutlass-gen-"))
            command = ["/bin/sh", "-c", _WATCHDOG, "watchdog", str(root)]
            watchdog = Popen(command, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, process_group=0)
            self._started = root, watchdog
        return self._started

    def keep(self, name: str, contents: bytes) -> Path:
        """A file that lasts until `close`. Its name stands for its contents."""
        with self._lock, _needing_tmpdir():
            if not (path := self._start()[0] / name).exists():
                path.write_bytes(contents)
        return path

    def run(self, command: Sequence[str | Path], inputs: Mapping[str, bytes]) -> tuple[bytes, str]:
        """What a compiler makes of the inputs, and what it says."""
        with _needing_tmpdir(), contextlib.ExitStack() as stack:
            with self._lock:
                root, watchdog = self._start()
                folder = stack.enter_context(tempfile.TemporaryDirectory(dir=root, ignore_cleanup_errors=True))
                for name, data in inputs.items():
                    Path(folder, name).write_bytes(data)
                process = Popen(
                    [*command, "-o", "output"],
                    cwd=folder,
                    env={**_QUICKER_HEAP, **os.environ, "TMPDIR": folder},
                    stdin=DEVNULL,
                    stdout=PIPE,
                    stderr=STDOUT,
                    errors="replace",
                    process_group=watchdog.pid,
                )
            with contextlib.suppress(OSError):  # The process that times kernels must not wait for a core.
                os.setpriority(os.PRIO_PGRP, watchdog.pid, max(10, os.getpriority(os.PRIO_PROCESS, 0)))
            messages, _ = process.communicate()
            if process.returncode:
                raise _failure(Path(command[0]).name, process.returncode, messages)
            return Path(folder, "output").read_bytes(), messages

    def stop(self) -> None:
        """From any thread. Every `run` then fails, one that is waiting too."""
        with self._lock:
            if self._started and not self.stopped:
                os.killpg(self._started[1].pid, signal.SIGKILL)
            self.stopped = True

    def close(self) -> None:
        self.stop()
        if self._started:
            root, watchdog = self._started
            watchdog.communicate()
            shutil.rmtree(root, ignore_errors=True)


@contextlib.contextmanager
def _needing_tmpdir() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CompilerKilledError(f"the compiler could not run in TMPDIR: {error.strerror or error}") from error


def cancelled() -> CompileError:
    return CompilerKilledError("the compile was cancelled")


def _failure(compiler: str, status: int, messages: str) -> CompileError:
    if status in (-signal.SIGKILL, 128 + signal.SIGKILL) or re.search(r"signal 9\b|\bKilled\b|out of memory", messages):
        return CompilerKilledError(f"{compiler} was killed, probably for lack of memory; try fewer jobs")
    shortage = re.search(r"No space left|Cannot allocate memory|Disk quota|File size limit|signal 15\b", messages)
    if shortage or status < 0:
        return CompilerKilledError(f"{compiler} was stopped: {shortage[0] if shortage else signal.strsignal(-status)}")
    lines = [line for line in messages.splitlines() if re.search(r"error|fatal", line)] or messages.splitlines()
    return CompileError(f"{compiler} failed: " + "\n".join(line[:400] for line in lines[:5]))
