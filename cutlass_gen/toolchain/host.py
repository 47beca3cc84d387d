"""Compiles plain C++, for graphs that run on the CPU. It needs nothing of CUDA."""

import contextlib
import platform

from cutlass_gen.core.storage import digest
from cutlass_gen.core.target import CPU
from cutlass_gen.toolchain import binaries
from cutlass_gen.toolchain.binaries import Compiled
from cutlass_gen.toolchain.discovery import compile_flags, find_host_compiler, host_compiler_version
from cutlass_gen.toolchain.processes import ProcessGroup


def host_library(name: str, code: str) -> Compiled:
    compiler = find_host_compiler()
    flags = [*compile_flags(CPU), "-shared", "-fPIC", "-fvisibility=hidden", f"-Wl,-soname={name}"]
    key = digest(host_compiler_version(compiler), platform.machine(), *flags, code)
    if (library := binaries.read(key)) is None:
        with contextlib.closing(ProcessGroup()) as processes:
            library = Compiled(processes.run([compiler, *flags, "source.cpp"], {"source.cpp": code.encode()})[0])
        binaries.store([key], library)
        binaries.evict(binaries.size_limit())
    return library
