"""Compiles plain C++, for graphs that run on the CPU. It needs nothing of CUDA."""

import platform
import subprocess
from pathlib import Path

from cutlass_gen.storage import digest
from cutlass_gen.target import CPU
from cutlass_gen.toolchain import binaries
from cutlass_gen.toolchain.compiler import failure, scratch_folder
from cutlass_gen.toolchain.discovery import compile_flags, find_host_compiler, host_compiler_version


def host_library(name: str, code: str) -> bytes:
    compiler = find_host_compiler()
    flags = [*compile_flags(CPU), "-shared", "-fPIC", "-fvisibility=hidden", f"-Wl,-soname={name}"]
    key = digest(host_compiler_version(compiler), platform.machine(), *flags, code)
    if (binary := binaries.read(key)) is None:
        with scratch_folder() as scratch:
            Path(scratch, "source.cpp").write_text(code)
            command = [str(compiler), *flags, "source.cpp", "-o", "output"]
            done = subprocess.run(command, cwd=scratch, capture_output=True, errors="replace")
            if done.returncode:
                raise failure(compiler.name, done.returncode, done.stderr)
            binary = Path(scratch, "output").read_bytes()
        binaries.store([key], binary)
    return binary
