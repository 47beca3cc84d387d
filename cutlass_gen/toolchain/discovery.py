"""Finds nvcc, the host compiler and CUTLASS's headers."""

import importlib.util
import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from cutlass_gen.core.errors import ToolchainError
from cutlass_gen.core.storage import digest, folder_digest
from cutlass_gen.core.target import CPU, OLDEST_NVCC, Arch

_INCLUDED_EXAMPLES = ("examples/41_fused_multi_head_attention",)
_GET_NVCC = 'set CUDA_HOME to a CUDA toolkit, put nvcc on PATH, or install the extra: pip install ".[nvcc]"'


def arch_flags(*archs: Arch) -> list[str]:
    return [*["-DCUTLASS_GEN_SEVERAL_ARCHS"] * (len(archs) > 1), *(flag for arch in archs for flag in arch.gencodes)]


def compile_flags(*archs: Arch) -> list[str]:
    """What any compiler command needs for the generated sources."""
    if CPU in archs:
        return ["-std=c++17", "-O3", "-fwrapv", "-ffp-contract=off", "-fno-strict-aliasing"]
    return ["-std=c++17", "-O3", "-DNDEBUG", "--expt-relaxed-constexpr", *arch_flags(*archs)]


def _package_folders(name: str) -> list[Path]:
    """Locates a package without importing it."""
    spec = importlib.util.find_spec(name)
    return [Path(folder) for folder in spec.submodule_search_locations or ()] if spec else []


def cutlass_include() -> Path:
    if chosen := os.environ.get("CUTLASS_GEN_CUTLASS"):
        roots, remedy = [Path(chosen)], f"CUTLASS_GEN_CUTLASS is {chosen}; point it to a CUTLASS checkout or unset it"
    else:
        roots = [folder / "source" for folder in _package_folders("cutlass_library")]
        remedy = 'pip install "nvidia-cutlass==4.2.*"'
    for root in roots:
        if (root / "include/cutlass/cutlass.h").is_file():
            return (root / "include").absolute()
    raise ToolchainError(f"CUTLASS's headers were not found: {remedy}")


@dataclass(frozen=True)
class Nvcc:
    path: Path
    version: str
    root: Path

    @property
    def library_folders(self) -> list[Path]:
        """NVIDIA's wheels use `lib`, where nvcc does not look by itself."""
        return [folder for name in ("lib64", "lib") if (folder := self.root / name).is_dir()]

    def check_knows(self, arch: Arch) -> None:
        if tuple(map(int, self.version.split("."))) < arch.oldest_nvcc:
            oldest = ".".join(map(str, arch.oldest_nvcc))
            raise ToolchainError(
                f"nvcc {self.version} at {self.path} lacks {arch.name}; {oldest} or later is needed: {_GET_NVCC}"
            )

    @property
    def major(self) -> int:
        return int(self.version.partition(".")[0])

    @property
    def shared_runtime(self) -> str:
        name = f"libcudart.so.{self.major}"
        return next((str(folder / name) for folder in self.library_folders if (folder / name).exists()), name)


@cache
def output_of(*command: str | Path) -> str:
    try:
        return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=60).stdout
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ToolchainError(f"{command[0]} does not run: {error}") from error


@cache
def _inspect_nvcc(path: Path) -> Nvcc:
    match = re.search(r"\bV((\d+)\.(\d+)\.\d+)", output_of(path, "--version"))
    if not match:
        raise ToolchainError(f"{path} does not report a CUDA version: {_GET_NVCC}")
    if (int(match[2]), int(match[3])) < OLDEST_NVCC:
        oldest = ".".join(map(str, OLDEST_NVCC))
        raise ToolchainError(f"nvcc {match[1]} at {path} is too old; {oldest} or later is needed: {_GET_NVCC}")
    # The program that was found may be a wrapper, so ask it where its toolkit is.
    top = re.search(r"^#\$ TOP=(.+)$", output_of(path, "--dryrun", "-E", "-x", "cu", os.devnull), re.MULTILINE)
    return Nvcc(path, match[1], (Path(top[1]) if top else path.parent.parent).resolve())


def find_nvcc() -> Nvcc:
    """The first usable one in CUDA_HOME, on PATH, or in NVIDIA's wheels."""
    home, on_path = os.environ.get("CUDA_HOME"), shutil.which("nvcc")
    places = [Path(home, "bin/nvcc")] if home else []
    places += [Path(on_path)] if on_path else []
    places += [folder / "cu13/bin/nvcc" for folder in _package_folders("nvidia")]
    problems = []
    for path in filter(Path.is_file, places):
        try:
            return _inspect_nvcc(path.absolute())
        except ToolchainError as problem:
            problems.append(problem)
    raise problems[0] if problems else ToolchainError(f"nvcc was not found: {_GET_NVCC}")


def find_host_compiler() -> Path:
    name = os.environ.get("NVCC_CCBIN") or "g++"
    if found := shutil.which(name) or shutil.which("g++", path=name):
        return Path(found)
    raise ToolchainError(f"a host compiler is needed, and {name} was not found: install g++ or set NVCC_CCBIN")


@dataclass(frozen=True)
class Toolchain:
    nvcc: Nvcc
    cutlass: Path
    identity: str  # Of everything outside a source and its flags that shapes the binary. It holds no path.


@cache
def _identify(nvcc: Nvcc, host_compiler: Path, cutlass: Path, injected_flags: tuple[str, ...]) -> Toolchain:
    host_version = output_of(host_compiler, "--version")
    headers = map(folder_digest, (cutlass, *(cutlass.parent / folder for folder in _INCLUDED_EXAMPLES)))
    return Toolchain(nvcc, cutlass, digest(nvcc.version, host_version, *headers, *injected_flags))


def find_toolchain() -> Toolchain:
    injected_flags = tuple(os.environ.get(name, "") for name in ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS"))
    return _identify(find_nvcc(), find_host_compiler(), cutlass_include(), injected_flags)
