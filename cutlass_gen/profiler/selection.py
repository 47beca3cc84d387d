"""Decides which configuration each operation of a module gets: the one given, a measured winner, or the best guess."""

import dataclasses
import reprlib
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from cutlass_gen.codegen.variants import Variant
from cutlass_gen.core.errors import Error, InputError, StaleWinnerWarning, log, not_one_of
from cutlass_gen.core.target import HOPPER, Arch, Gpu, arch_of, parse_arch, parse_archs
from cutlass_gen.ops.candidates import check_runnable
from cutlass_gen.ops.config_parsing import legal_config
from cutlass_gen.ops.intervals import best_guess
from cutlass_gen.ops.operation import DefaultName, Operation
from cutlass_gen.ops.ranged import AnyConfig
from cutlass_gen.profiler import records
from cutlass_gen.profiler.executor import local_executor
from cutlass_gen.profiler.plan import is_measurable
from cutlass_gen.profiler.search import Search
from cutlass_gen.runtime import driver


def named_operations(what: object) -> list[Operation]:
    """The operations of a module, each with a name of its own."""
    items = list(what) if isinstance(what, Iterable) and not isinstance(what, str | Mapping) else [what]
    ops = [item for item in items if isinstance(item, Operation)]
    if not ops or len(ops) < len(items):
        got = reprlib.repr(next((item for item in items if not isinstance(item, Operation)), what))
        raise InputError(f"what: expected an operation such as cg.Gemm(...), or a sequence of them, got {got}")
    chosen = Counter(op.name for op in ops if not isinstance(op.name, DefaultName))
    if repeated := [name for name, count in chosen.items() if count > 1]:
        raise InputError(f"name: {repeated[0]!r} is given twice")
    uses, numbers = Counter(op.name for op in ops), Counter[str]()
    for index, op in enumerate(ops):
        if isinstance(op.name, DefaultName) and uses[op.name] > 1:
            numbers[op.name] += 1
            while (name := f"{op.name}_{numbers[op.name]}") in chosen:
                numbers[op.name] += 1
            ops[index] = dataclasses.replace(op, name=name)
    return ops


def _present_gpu(arch: Arch) -> Gpu | None:
    """If that is its own architecture."""
    gpu = driver.gpu_if_present()
    return gpu if gpu and gpu.arch and gpu.arch.name == arch.name else None


def _with_present_rates(arch: Arch) -> Arch:
    return gpu.running(arch) if (gpu := _present_gpu(arch)) else arch


def target_arch(arch: object) -> Arch:
    if arch is not None:
        return _with_present_rates(parse_arch(arch))
    gpu = driver.gpu_if_present()
    return arch_of(gpu) if gpu else HOPPER


def target_archs(archs: object) -> list[Arch]:
    return [target_arch(None)] if archs is None else list(map(_with_present_rates, parse_archs(archs)))


def _given_configs(ops: Sequence[Operation], arch: Arch, backend: str | None, config: object) -> dict[str, AnyConfig]:
    by_name = {op.name: op for op in ops}
    if config is None:
        return {}
    if not isinstance(config, Mapping) or isinstance(config.get("backend"), str) or not config.keys() & by_name.keys():
        config = dict.fromkeys(by_name, config)
    if unknown := [name for name in config if name not in by_name]:
        raise not_one_of("config", unknown[0], by_name)
    given = {name: legal_config(by_name[name], arch, fields) for name, fields in config.items()}
    if other := [found.backend for found in given.values() if backend and found.backend not in (None, backend)]:
        raise InputError(f"backend: is {backend!r}, but the config is for {other[0]!r}")
    return given


def requested_models(archs: Sequence[Arch], gpu: object) -> list[str | None]:
    """For each architecture, the one among the models in `gpu` that has its winners."""
    names: list[Any] = [] if gpu is None else list(gpu) if isinstance(gpu, list | tuple) else [gpu]
    if not all(isinstance(name, str) for name in names):
        raise InputError(f"gpu: expected a model's name as `cutlass-gen cache list` shows it, got {gpu!r}")
    if len(archs) == len(names) == 1:
        return list(names)
    found: dict[Arch, str] = {}
    for name in dict.fromkeys(names):
        if (arch := _arch_of_model(archs, name)) is None:
            raise InputError(f"gpu: no winners of {', '.join(arch.name for arch in archs)} are cached for {name!r}")
        if found.setdefault(arch, name) != name:
            raise InputError(f"gpu: {found[arch]} and {name} both have winners for {arch.name}; choose one")
    return [found.get(arch) for arch in archs]


def _arch_of_model(archs: Sequence[Arch], model: str) -> Arch | None:
    """The one that it would run, as far as that is known."""
    present = gpu if (gpu := driver.gpu_if_present()) and gpu.model == model else None
    own = (a for a in archs if (a.runs_on(present.capability) if present else model in records.cached_models(a)))
    return max(own, key=lambda arch: arch.capability, default=None)


def winners_model(arch: Arch, requested: str | None) -> str | None:
    """The GPU model whose winners to use: the one asked for, the one present, or the only one cached."""
    if (own := _present_gpu(arch)) and requested in (None, own.model):
        return own.model
    cached, present = records.cached_models(arch), driver.gpu_if_present()
    models = [model for model, is_later in cached.items() if not is_later or (present and present.model == model)]
    if requested is None and len(models) > 1:
        listed = ", ".join(models)
        raise InputError(f"gpu: winners for {arch.name} are cached for several models; choose one of {listed}")
    if requested is not None and requested not in cached and not _timing_gpu(arch, requested):
        log.warning("No %s winners are cached for %r, only for: %s", arch.name, requested, ", ".join(cached) or "none")
    return requested or next(iter(models), None)


def _timing_gpu(arch: Arch, requested: str | None) -> Gpu | None:
    """The one on which a build tunes. A later GPU must be asked for: most builds there are meant for another card."""
    gpu = _present_gpu(arch) if requested is None else driver.gpu_if_present()
    return gpu if gpu and requested in (None, gpu.model) and arch.runs_on(gpu.capability) else None


def suits_only_plain(
    fused: Sequence[Operation],
    plain: Callable[[], Sequence[Operation]],
    arch: Arch,
    *,
    backend: str | None,
    config: object,
    gpu: str | None,
    tune: bool = False,
    **_: object,
) -> bool:
    """Whether the given configuration, or the cached winners, are for a graph whose operations were left plain."""
    if config is not None:
        try:
            _given_configs(fused, arch, backend, config)
        except InputError:
            return True
        return False
    if (model := winners_model(arch, gpu)) is None or (tune and _timing_gpu(arch, gpu)):
        return False

    def have_winners(ops: Sequence[Operation]) -> bool:
        return all(records.find(op, arch, model, backend) for op in ops)

    return not have_winners(fused) and have_winners(plain())


def _only_guessed(op: Operation) -> bool:
    return bool(op.dims) and not is_measurable(op)


def select(
    ops: Sequence[Operation],
    arch: Arch,
    *,
    backend: str | None,
    config: object,
    gpu: str | None,
    require_tuned: bool,
    apart: bool,
    tune: bool = False,
    jobs: int | None = None,
) -> list[Variant]:
    if not ops and config is not None:
        raise InputError(f"config: nothing here takes one on {arch.name}")
    check_runnable(ops, arch, backend)
    given = _given_configs(ops, arch, backend, config)
    entries = {op.name: Variant(op, given[op.name], arch) for op in ops if op.name in given}
    open_ops = [op for op in ops if op.name not in entries]
    present, model = (_timing_gpu(arch, gpu), winners_model(arch, gpu)) if open_ops else (None, None)
    if model and (here := _timing_gpu(arch, model)):
        arch = here.running(arch)  # As the search saw it.
    found = {op.name: records.find(op, arch, model, backend, apart) if model else None for op in open_ops}

    if tune and present:
        unsettled = [op for op in open_ops if (own := found[op.name]) is None or own.stale or own.result.interrupted]
        if unmeasured := [op for op in unsettled if not _only_guessed(op)]:
            search = Search(backend=backend, jobs=jobs, apart=apart, arch=arch.name)
            for result in search.run(unmeasured, local_executor([present])).values():
                entries[result.op.name] = Variant(result.op, result.config, arch, tuned=True)

    for op in (op for op in open_ops if op.name not in entries):
        if record := found[op.name]:
            if record.stale:
                message = f"{op.name}: its winner was measured with other templates or another nvcc; profile it again"
                warnings.warn(message, StaleWinnerWarning, stacklevel=4)
            entries[op.name] = Variant(op, record.result.config, arch, tuned=True)
        elif require_tuned and _only_guessed(op):
            raise Error(f"require_tuned: {op.name} cannot be measured until each size has a range, not ?")
        elif require_tuned:
            raise Error(
                f"require_tuned: no winner is cached for {op.name} on {model or arch.name}; "
                "run `cutlass-gen profile` on that GPU, or `cutlass-gen cache import` its winners"
            )
        else:
            entries[op.name] = Variant(op, best_guess(op, arch, backend), arch)
    if guessed := sum(not entries[op.name].tuned for op in open_ops):
        reason = "Nothing is cached" if present else f"No {arch.name} GPU is present and nothing is cached"
        log.info("%s for %d of %d operation(s): using the cost model's defaults, not tuned", reason, guessed, len(ops))
    return [entries[op.name] for op in ops]
