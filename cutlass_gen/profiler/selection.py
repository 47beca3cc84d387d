"""Decides which configuration each operation of a module gets: the one given, a measured winner, or the best guess."""

import dataclasses
import reprlib
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from cutlass_gen.codegen.operations import EntryPoint
from cutlass_gen.core.errors import Error, InputError, StaleWinnerWarning, log, not_one_of
from cutlass_gen.core.target import HOPPER, Arch, Gpu, arch_of, parse_arch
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


def target_arch(arch: object) -> Arch:
    if arch is not None:
        return parse_arch(arch)
    gpu = driver.gpu_if_present()
    return arch_of(gpu) if gpu else HOPPER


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


def _present_gpu(arch: Arch) -> Gpu | None:
    gpu = driver.gpu_if_present()
    return gpu if gpu and gpu.arch == arch else None


def winners_model(arch: Arch, requested: object) -> str | None:
    """The GPU model whose winners to use: the one asked for, the one present, or the only one cached."""
    if requested is not None and not isinstance(requested, str):
        raise InputError(f"gpu: expected a model's name as `cutlass-gen cache list` shows it, got {requested!r}")
    if (present := _present_gpu(arch)) and requested in (None, present.model):
        return present.model
    models = records.cached_models(arch)
    if requested is None and len(models) > 1:
        listed = ", ".join(models)
        raise InputError(f"gpu: winners for {arch.name} are cached for several models; choose one of {listed}")
    if requested is not None and requested not in models:
        log.warning("No %s winners are cached for %r, only for: %s", arch.name, requested, ", ".join(models) or "none")
    return requested or next(iter(models), None)


def suits_only_plain(
    gated: Sequence[Operation],
    plain: Sequence[Operation],
    arch: Arch,
    *,
    backend: str | None,
    config: object,
    gpu: str | None,
    tune: bool = False,
    **_: object,
) -> bool:
    """Whether the given configuration, or the cached winners, are for a graph whose products were left plain."""
    if config is not None:
        try:
            _given_configs(gated, arch, backend, config)
        except InputError:
            return True
        return False
    present, model = _present_gpu(arch), winners_model(arch, gpu)
    if model is None or (tune and present and present.model == model):
        return False
    has_gated, has_plain = (all(records.find(op, arch, model, backend) for op in ops) for ops in (gated, plain))
    return has_plain and not has_gated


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
) -> list[EntryPoint]:
    if not ops and config is not None:
        raise InputError(f"config: nothing here takes one on {arch.name}")
    check_runnable(ops, arch, backend)
    given = _given_configs(ops, arch, backend, config)
    entries = {op.name: EntryPoint(op, given[op.name], arch) for op in ops if op.name in given}
    open_ops = [op for op in ops if op.name not in entries]
    present, model = (_present_gpu(arch), winners_model(arch, gpu)) if open_ops else (None, None)
    found = {op.name: records.find(op, arch, model, backend, apart) if model else None for op in open_ops}

    if tune and present and present.model == model:
        unsettled = [op for op in open_ops if (own := found[op.name]) is None or own.stale or own.result.interrupted]
        if unmeasured := [op for op in unsettled if not _only_guessed(op)]:
            search = Search(backend=backend, jobs=jobs, apart=apart)
            for result in search.run(unmeasured, local_executor([present])).values():
                entries[result.op.name] = EntryPoint(result.op, result.config, arch, tuned=True)

    for op in (op for op in open_ops if op.name not in entries):
        if record := found[op.name]:
            if record.stale:
                message = f"{op.name}: its winner was measured with other templates or another nvcc; profile it again"
                warnings.warn(message, StaleWinnerWarning, stacklevel=4)
            entries[op.name] = EntryPoint(op, record.result.config, arch, tuned=True)
        elif require_tuned and _only_guessed(op):
            raise Error(f"require_tuned: {op.name} cannot be measured until each size has a range, not ?")
        elif require_tuned:
            raise Error(
                f"require_tuned: no winner is cached for {op.name} on {model or arch.name}; "
                "run `cutlass-gen profile` on that GPU, or `cutlass-gen cache import` its winners"
            )
        else:
            entries[op.name] = EntryPoint(op, best_guess(op, arch, backend), arch)
    if guessed := sum(not entries[op.name].tuned for op in open_ops):
        reason = "Nothing is cached" if present else f"No {arch.name} GPU is present and nothing is cached"
        log.info("%s for %d of %d operation(s): using the cost model's defaults, not tuned", reason, guessed, len(ops))
    return [entries[op.name] for op in ops]
