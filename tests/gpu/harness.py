"""Calls a library's C functions on guarded device memory, and compares results with NumPy."""

import ctypes
from contextlib import contextmanager

import numpy as np
import pytest

from cutlass_gen.core.target import HOPPER, Arch
from cutlass_gen.core.tensor import UINT8
from cutlass_gen.runtime import driver
from tests.support import MMA_ARCH, build_each

GUARD = 512
POISON = 0xFF


@contextmanager
def compiling_for_hopper():
    """So that it runs the source of any architecture."""
    own, portable = HOPPER.gencodes, ["-gencode=arch=compute_90,code=sm_90"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Arch, "gencodes", property(lambda arch: own if arch == HOPPER else portable))
        yield


def random_arguments(op, seed=0):
    random = np.random.default_rng(seed)
    arguments = {name: 0.5 + index for index, name in enumerate(op.scalars)}
    for tensor in op.inputs:
        values = random.normal(size=tensor.span) * op.typical_magnitude(tensor)
        values = values.round().clip(-127, 127) if tensor.dtype.is_integer else values
        values = random.integers(256, size=tensor.span) if tensor.dtype == UINT8 else values
        arguments[tensor.name] = tensor.laid_out(values.astype(tensor.dtype.numpy).view(np.uint8))
    arguments |= op.sample_indices(random)
    if op.family == "attention":
        arguments |= {"k_scale": np.array(0.7, np.float32), "v_scale": np.array(1.1, np.float32)} if op.kv_dtype else {}
        spoil_unused_slots(op, arguments)
    return arguments


def spoil_unused_slots(op, arguments):
    if op.has_lengths and not (op.packs_keys or op.is_stacked):
        k, v = (arguments[role].swapaxes(1, 2) if op.layout == "bhsd" else arguments[role] for role in "kv")
        is_used = np.zeros(k.shape[:2], bool)
        for index, length in enumerate(arguments["lengths_kv"]):
            pages, slots = np.divmod(np.arange(length), k.shape[1])
            is_used[arguments["page_table"][index, pages] if op.is_paged else index, slots] = True
        k[~is_used] = v[~is_used] = np.nan


def assert_close(op, found, arguments):
    """Within one rounding to the output's type, plus what the sums may have lost."""
    expected = op.reference(**arguments)
    if isinstance(expected, tuple):
        (found, found_lse), (expected, lse) = found, expected
        np.testing.assert_allclose(found_lse[~np.isnan(lse)], lse[~np.isnan(lse)], rtol=1e-5, atol=5e-4)
    assert found.shape == expected.shape
    if op.family == "attention":
        # Weights are rounded to the inputs' type too. NaN marks packed tokens that belong to no sequence.
        rounding = {"float16": 2**-11, "bfloat16": 2**-8, "float32": 1e-5}[op.dtype]
        used = ~np.isnan(expected) if op.varlen else ...
        np.testing.assert_allclose(found.astype(np.float64)[used], expected[used], 2 * rounding, 3 * rounding, False)
    elif op.fused.is_integer:
        limits = np.iinfo(found.dtype)
        np.testing.assert_array_equal(found, expected.clip(limits.min, limits.max))
    elif op.output_type.is_integer:
        limits = np.iinfo(found.dtype)
        np.testing.assert_allclose(found, expected.clip(limits.min, limits.max), rtol=1e-6, atol=0.501)
    else:
        rounding = {"float16": 2**-11, "bfloat16": 2**-8, "float32": 2**-20}[op.out_dtype]
        summing = 3e-3 if op.math == "tf32" else 2e-5 + op.k * 2e-8
        # Float8 inputs are not scaled down, so their sums grow with k, and the examples multiply those by operands.
        lost = 2**-9 * np.nanmax(np.abs(expected), initial=0) if op.dtype == "float8_e4m3" else summing
        if op.is_int4:  # Each weight is rounded.
            lost += {"float16": 2**-11, "bfloat16": 2**-8}[op.dtype] * 2 * np.nanmax(np.abs(expected), initial=1)
        # NaN marks rows that are in no group, which keep the NaN that the output was filled with.
        np.testing.assert_allclose(found.astype(np.float64), expected, rtol=rounding + summing, atol=lost)


class Guarded:
    """Device memory between two guards. All of it but `tensor`'s elements is NaN, so a stray read shows too."""

    def __init__(self, size, tensor=None):
        self.size, self.tensor = size, tensor
        self.buffer = driver.DeviceBuffer(size + 2 * GUARD)
        self.pointer = self.buffer.pointer + GUARD
        self.poison()

    def poison(self):
        self.buffer.fill(POISON, 0)
        driver.synchronise(0)

    def write(self, array):
        memory = np.full(self.buffer.size, POISON, np.uint8)
        self.tensor.laid_out(memory[GUARD:])[...] = array
        self.buffer.upload(memory, 0)

    def read(self, stream=0):
        memory = self.buffer.download(stream)
        elements = self.tensor.laid_out(memory[GUARD:])
        result = elements.copy()
        elements.view(f"i{elements.itemsize}")[...] = -1
        assert (memory == POISON).all(), "a guard or a gap between rows was written"
        return result

    def assert_guards_intact(self, stream=0):
        for start in (0, GUARD + self.size):
            assert (self.buffer.download(stream, start, GUARD) == POISON).all()


class Library:
    """A built folder, opened as a C program would open it."""

    def __init__(self, module, folder):
        module.save(folder)
        self.module, self.folder = module, folder
        self.handle = ctypes.CDLL(str(folder / f"lib{module.name}.so"))

    def function(self, name):
        op = self.module[name].op
        function = self.handle[name]
        types = [ctypes.c_void_p] * len(op.tensors) + [ctypes.c_int64] * len(op.size_parameters)
        types += [ctypes.c_float] * len(op.scalars)
        function.argtypes = [*types, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p]
        return function

    def call(self, name, arguments=None, sizes=()):
        return Call(self.module[name].op, self.function(name), self.module[name].workspace_size, arguments, sizes)


class Libraries(Library):
    """One for Hopper's kernels and one for those on mma.sync, used as if they were one."""

    def __init__(self, configs, name, folder):
        self.module, self.handle = {}, {}
        for arch in (HOPPER.name, MMA_ARCH):
            if own := {op: c for op, c in configs.items() if (c["form"] == "mma") == (arch == MMA_ARCH)}:
                with compiling_for_hopper():
                    library = Library(build_each(own, f"{name}_{arch}", arch), folder / arch)
                self.module |= library.module
                self.handle |= {function: library.handle[function] for function in library.module}


class Call:
    """One function with its arguments on the device."""

    def __init__(self, op, function, workspace_size, arguments, sizes):
        self.sizes = {dim.name: size for dim, size in zip(op.dims, sizes, strict=True)}
        op = op.at(sizes)
        self.op, self.function = op, function
        arguments = arguments or random_arguments(op)
        self.sizes |= {op.call_dims[size].name: len(arguments[source]) for size, source in op.call_sizes.items()}
        tensors = (tensor.at(self.sizes) for tensor in op.signature.tensors)
        self.memory = {tensor.name: Guarded(tensor.span_bytes, tensor) for tensor in tensors}
        self.out, self.workspace = self.memory["out"], Guarded(workspace_size)
        self.set_arguments(arguments)

    def set_arguments(self, arguments):
        self.arguments = arguments
        for tensor in self.op.inputs:
            self.memory[tensor.name].write(arguments[tensor.name])

    def launch(self, stream=0, **replaced):
        """Returns the status. Any C argument can be replaced by name."""
        values = {name: memory.pointer for name, memory in self.memory.items()}
        values |= self.sizes | {name: self.arguments[name] for name in self.op.scalars}
        values |= {"workspace": self.workspace.pointer, "workspace_bytes": self.workspace.size}
        return self.function(*(values | replaced).values(), stream)

    def result(self):
        assert self.launch() == 0
        self.workspace.assert_guards_intact()
        return self.outputs()

    def outputs(self, stream=0):
        found = tuple(self.memory[tensor.name].read(stream) for tensor in self.op.outputs)
        return found if len(found) > 1 else found[0]

    def assert_right(self):
        assert_close(self.op, self.result(), self.arguments)

    def assert_right_in_place(self, operand):
        self.out.write(self.arguments[operand])
        assert self.launch(**{operand: self.out.pointer}) == 0
        assert_close(self.op, self.out.read(), self.arguments)
