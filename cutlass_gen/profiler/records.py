"""The cache of winners: one JSON record for each operation, GPU model, choice of back end and way of timing."""

import contextlib
import dataclasses
import json
import re
import shutil
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from cutlass_gen import ops
from cutlass_gen.codegen.kernels import source_digest
from cutlass_gen.core.checks import check_format, flag, one_of, read_limited, reading
from cutlass_gen.core.errors import InputError, ToolchainError
from cutlass_gen.core.storage import cache_root, caching, digest, publish, writing_to
from cutlass_gen.core.target import Arch, parse_arch
from cutlass_gen.ops.candidates import backends, was_the_only_backend
from cutlass_gen.ops.config import BACKENDS
from cutlass_gen.ops.config_parsing import read_config, read_plain_config, read_sizes
from cutlass_gen.ops.operation import Operation
from cutlass_gen.ops.ranged import RangedConfig, cases
from cutlass_gen.profiler.results import EFFORTS, Result, Trial
from cutlass_gen.toolchain.discovery import find_nvcc

FORMAT = 3
MAX_EXPORT_BYTES = 2**30


def compiler_version() -> str | None:
    try:
        return find_nvcc().version
    except ToolchainError:  # Only source is being emitted, for a compiler that is not known.
        return None


def templates_digest(result: Result) -> str:
    """Of the winner's own kinds of kernel."""
    configs = [own for _, own in result.config] if isinstance(result.config, RangedConfig) else [result.config]
    return digest(*sorted({source_digest(result.op.family, own.form, own.headers_for(result.op)) for own in configs}))


@dataclass(frozen=True)
class Record:
    result: Result
    arch: Arch
    backend: str | None  # The only one that was searched; None if all competed.
    templates: str
    compiler: str
    on_later_gpu: bool = False  # Than its architecture. It says little about other cards, so it is never their default.

    @property
    def stale(self) -> bool:
        return self.is_stale_for(compiler_version())

    def is_stale_for(self, compiler: str | None) -> bool:
        return self.templates != templates_digest(self.result) or compiler not in (None, self.compiler)

    @property
    def legal(self) -> bool:
        try:
            return bool(cases(self.result.op, self.result.config, self.arch))
        except InputError:
            return False

    @property
    def width(self) -> int:
        """An interrupted search ranks with "first": it promises a correct kernel and no more."""
        return EFFORTS.index(self.result.effort) if self.result.complete else 0

    @property
    def format(self) -> int:
        """The oldest that can hold it, so that earlier releases still read what they can understand."""
        return 3 if self.on_later_gpu else 2 if self.result.apart else 1

    def answers(self, effort: str) -> bool:
        return self.width >= EFFORTS.index(effort) and not self.stale

    def replaces(self, old: "Record") -> bool:
        if self.stale != old.stale:
            # Fresh knowledge outranks old as soon as it compared candidates, or if the old never did.
            fresh, stale = (old, self) if self.stale else (self, old)
            return (fresh.width >= min(stale.width, 1)) == (fresh is self)
        if self.width == old.width == 0:
            # Among equals, one that ended by itself replaces one that was interrupted.
            own, other = ((len(each.result.trials), not each.result.interrupted) for each in (self, old))
            return own > other
        return self.width >= old.width

    def to_dict(self) -> dict[str, Any]:
        result = self.result
        return {
            "format": self.format,
            "op": result.op.to_dict(),
            "gpu": result.gpu,
            "arch": self.arch.name,
            "backend": self.backend,
            "effort": result.effort,
            "complete": result.complete,
            **({"interrupted": True} if result.interrupted else {}),
            **({"apart": True} if result.apart else {}),
            **({"on_later_gpu": True} if self.on_later_gpu else {}),
            "templates": self.templates,
            "compiler": self.compiler,
            "config": result.config,
            "microseconds": result.microseconds,
            "trials": [trial.to_dict() for trial in result.trials],
        }

    @classmethod
    def from_dict(cls, fields: Any) -> "Record":
        check_format(fields["format"], FORMAT)
        op = ops.from_dict(fields["op"])
        trials = tuple(_trial(op, trial) for trial in fields["trials"])
        if not isinstance(gpu := fields["gpu"], str) or not gpu.isprintable():
            raise InputError(f"gpu: expected the name of a model, got {gpu!r}")
        effort, complete = one_of("effort", fields["effort"], EFFORTS), flag("complete", fields["complete"])
        config, microseconds = read_config(op, fields["config"]), _duration(fields["microseconds"])
        interrupted, apart = (flag(name, fields.get(name, False)) for name in ("interrupted", "apart"))
        result = Result(op, gpu, config, microseconds, trials, effort, complete, interrupted, cached=True, apart=apart)
        backend = None if fields["backend"] is None else one_of("backend", fields["backend"], BACKENDS)
        made_with = str(fields["templates"]), str(fields["compiler"])
        later = flag("on_later_gpu", fields.get("on_later_gpu", False))
        return cls(result, parse_arch(fields["arch"]), backend, *made_with, later)


def _trial(op: Operation, fields: Any) -> Trial:
    return Trial(
        read_plain_config(op, fields["config"]),
        None if fields["microseconds"] is None else _duration(fields["microseconds"]),
        None if fields["error"] is None else _printable(fields["error"]),
        read_sizes("sizes", op, fields.get("sizes", ())),
        tuple(map(_printable, fields.get("warnings", ()))),
    )


def _printable(text: object) -> str:
    return "".join(character if character.isprintable() or character == "\n" else "?" for character in str(text))


def _duration(value: Any) -> float:
    if not isinstance(value, int | float) or not (value == 0 or 1e-3 <= value <= 1e12):
        raise InputError(f"microseconds: expected a time, got {value!r}")
    return float(value)


def folder() -> Path:
    return cache_root() / "winners"


def _path(op: Operation, arch: Arch, gpu: str, backend: str | None, apart: bool) -> Path:
    if backends(op, arch) == [backend]:
        backend = None
    key = [op.key, backend, "apart"] if apart else [op.key, backend]
    return folder() / arch.name / digest(gpu) / f"{digest(json.dumps(key, sort_keys=True))}.json"


def _read(path: Path, with_trials: bool = True) -> Record | None:
    """A damaged record is a miss."""
    try:
        with reading(str(path)):
            text = path.read_bytes()
            head, found, _ = text.partition(b', "trials": [')  # They come last.
            return Record.from_dict(json.loads(head + found + b"]}" if found and not with_trials else text))
    except InputError:
        return None


def _is_from_a_later_release(path: Path) -> bool:
    with contextlib.suppress(InputError), reading(str(path)):
        return bool(json.loads(path.read_bytes())["format"] > FORMAT)
    return False


def _find_timed(op: Operation, arch: Arch, gpu: str, backend: str | None, apart: bool) -> Record | None:
    """The best informed record. A search of all back ends also answers for the one that won it."""
    found = (_read(path) for path in {_path(op, arch, gpu, scope, apart) for scope in (backend, None)})
    usable = [own for own in found if own and own.legal and backend in (None, own.backend, own.result.config.backend)]
    return max(usable, key=lambda record: (not record.stale, record.width, record.backend is None), default=None)


def find(op: Operation, arch: Arch, gpu: str, backend: str | None, apart: bool = True) -> Record | None:
    """One that was timed as asked, unless only the other compared candidates, or only the other is fresh."""
    found = filter(None, (_find_timed(op, arch, gpu, backend, way) for way in (apart, not apart)))
    best = max(found, key=lambda record: (record.width > 0, not record.stale), default=None)
    return best and dataclasses.replace(best, result=dataclasses.replace(best.result, op=op))


@contextlib.contextmanager
def _locked() -> Iterator[None]:
    with writing_to(folder()), FileLock(folder() / "lock"):
        yield


def store(record: Record) -> bool:
    """Keeps the record unless a better informed one is there."""
    op, arch = record.result.op, record.arch
    searched_all = record.stale and was_the_only_backend(op, arch, record.backend)
    path = _path(op, arch, record.result.gpu, None if searched_all else record.backend, record.result.apart)
    with _locked():
        old = _read(path)
        if (old and old.legal and not record.replaces(old)) or (old is None and _is_from_a_later_release(path)):
            return False
        publish(path.parent, {path.name: json.dumps(record.to_dict()).encode()})
    return True


def _progress_path(op: Operation, arch: Arch, gpu: str, backend: str | None, apart: bool, effort: str) -> Path:
    return _path(op, arch, gpu, backend, apart).with_suffix(f".{effort}.interrupted")


def progress(op: Operation, arch: Arch, gpu: str, backend: str | None, apart: bool, effort: str) -> tuple[Trial, ...]:
    """What an interrupted search of just this width has measured."""
    record = _read(_progress_path(op, arch, gpu, backend, apart, effort))
    return record.result.trials if record and record.legal and not record.stale else ()


def _note_progress(record: Record) -> None:
    """Apart from the winner, which may be from a narrower search that ended, and so stay."""
    result = record.result
    search = (result.op, record.arch, result.gpu, record.backend, result.apart, result.effort)
    path = _progress_path(*search)
    with _locked():
        if not result.interrupted:
            path.unlink(missing_ok=True)
        elif len(result.trials) > len(progress(*search)):
            publish(path.parent, {path.name: json.dumps(record.to_dict()).encode()})


def remember(result: Result, arch: Arch, backend: str | None) -> Result:
    with caching():
        record = Record(result, arch, backend, templates_digest(result), find_nvcc().version, arch.host is not None)
        store(record)
        _note_progress(record)
    return result


def clear() -> None:
    """The lock's own file stays, since another process may be waiting on it."""
    with _locked():
        for arch in filter(Path.is_dir, folder().iterdir()):
            shutil.rmtree(arch)


def all_records(with_trials: bool = True) -> list[Record]:
    """Trials are nearly all of a record, and of the time to read it."""
    return list(filter(None, (_read(path, with_trials) for path in sorted(folder().glob("*/*/*.json")))))


def cached_models(arch: Arch) -> dict[str, bool]:
    """And whether each is a later GPU."""
    firsts = (next(filter(None, map(_read, model.glob("*.json"))), None) for model in folder().glob(f"{arch.name}/*"))
    return dict(sorted((record.result.gpu, record.on_later_gpu) for record in firsts if record))


def export_text(records: Collection[Record]) -> str:
    newest = max((record.format for record in records), default=1)
    return json.dumps({"format": newest, "records": [record.to_dict() for record in records]}) + "\n"


def is_export(contents: bytes) -> bool:
    return bool(re.match(rb'\s*\{\s*"format"\s*:\s*\d+\s*,\s*"records"\s*:', contents))


def read_export(path: Path) -> list[Record]:
    """All of its records, or an error: nothing is imported from a file that is partly wrong."""
    with reading(str(path)):
        fields = json.loads(read_limited(path, MAX_EXPORT_BYTES))
        check_format(fields["format"], FORMAT)
        records = []
        for number, entry in enumerate(fields["records"], start=1):
            with reading(f"record {number}"):
                record = Record.from_dict(entry)
                if not record.legal:
                    raise InputError(f"config: cannot run {record.result.op.name} on {record.arch.name}")
            records.append(record)
    return records
