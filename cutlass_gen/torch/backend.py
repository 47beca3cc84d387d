"""`torch.compile(module, backend="cutlass_gen")`. Weights stay PyTorch's: each call reads them where they lie."""

import contextlib
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

from cutlass_gen import api
from cutlass_gen import graph as G
from cutlass_gen.core.errors import InputError, log
from cutlass_gen.core.signature import TENSOR_ALIGNMENT
from cutlass_gen.core.sizes import Dim, Size, bounds
from cutlass_gen.graph.passes.tidying import tidied
from cutlass_gen.graph.shapes import inverse_order
from cutlass_gen.runtime import driver
from cutlass_gen.runtime.module import Model
from cutlass_gen.torch.partition import IS_NUMBER, Partition, symbols_in
from cutlass_gen.torch.symbols import Symbols, type_name
from cutlass_gen.torch.translation import Translation, decompositions, described, example
from cutlass_gen.weights.sources import as_numpy

# Ranges end at 16, 64, 256 and so on: wider ones take longer to tune, and waste more workspace.
_FIRST_RANGE, _GROWTH = 16, 4
_MOST_BUILDS = 32  # Of one part.
_PREFIX = "torch.compile:"


def _hint(size: Any) -> int:
    return int(size.node.hint if isinstance(size, torch.SymInt) else size)


def _order_in_memory(tensor: Any) -> list[int]:
    """Axes with one element, or that are broadcast, keep their places."""
    moved = [axis for axis in range(tensor.ndim) if _hint(tensor.shape[axis]) != 1 and _hint(tensor.stride(axis))]
    by_stride = iter(sorted(moved, key=lambda axis: -_hint(tensor.stride(axis))))
    return [next(by_stride) if axis in moved else axis for axis in range(tensor.ndim)]


def _range_around(name: str, size: Any, value: int) -> Size:
    """Within what PyTorch's guards promise of it."""
    limits, high = size.node.shape_env.bound_sympy(size.node.expr), _FIRST_RANGE
    while high < value:
        high *= _GROWTH
    low = max(2, limits.lower, 0 if high == _FIRST_RANGE else high // _GROWTH + 1)
    return Dim(name, int(low), int(min(high, limits.upper))) if low <= value <= limits.upper else value


def _as_tensor(array: Any) -> Any:
    """Through whole numbers, since PyTorch does not know NumPy's narrow floats."""
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))


class _Build(NamedTuple):
    sizes: list[Size]  # One for each symbol.
    numbers: list[float] | None  # None stands for any.
    model: Model | None  # Without one, PyTorch runs the part.
    passed: Mapping[str, int]  # The model's size arguments, with their places among the symbols.

    def takes(self, values: Sequence[int], numbers: list[float]) -> bool:
        ranges = zip(map(bounds, self.sizes), values, strict=True)
        # As text, since 0 equals -0, and NaN nothing.
        return self.numbers is None or (
            repr(self.numbers) == repr(numbers) and all(low <= n <= high for (low, high), n in ranges)
        )


class _Part:
    """Its arguments are the values of the symbols, then its inputs. It is built for each range that it meets."""

    def __init__(self, module: Any) -> None:
        self._module, self._symbols = module, symbols_in(module.graph)
        placeholders = list(module.graph.find_nodes(op="placeholder"))
        self._places = [placeholders.index(node) for node in self._symbols.values()]
        self._inputs = {
            place: (node, _order_in_memory(example(node)))
            for place, node in enumerate(placeholders)
            if isinstance(example(node), torch.Tensor) and not node.meta[IS_NUMBER]
        }
        self._numbers = {place: node for place, node in enumerate(placeholders) if node.meta[IS_NUMBER]}
        self._outputs = [(node, _order_in_memory(example(node))) for node in module.graph.output_node().args[0]]
        self._device = example(self._outputs[0][0]).device
        self._builds: list[_Build] = []
        self._lock = threading.Lock()

    def _graph(self, sizes: Sequence[Size], numbers: Sequence[float]) -> G.Graph:
        graph, symbols = G.Graph("part"), Symbols(dict(zip(self._symbols, sizes, strict=True)))
        translation = Translation(symbols)
        for node, number in zip(self._numbers.values(), numbers, strict=True):
            translation.values[node] = G.full((), number, type_name(example(node)))
        for node, order in self._inputs.values():
            shape = symbols.shape(example(node))
            value = graph.input(node.name, [shape[axis] for axis in order], type_name(example(node)))
            translation.values[node] = value.transpose(inverse_order(order)) if order else value
        for node in self._module.graph.nodes:
            if node.op == "call_function":
                translation.add(node)
        if translation.problems:
            raise InputError("; ".join(described(translation.problems)))
        for place, (node, order) in enumerate(self._outputs):
            value = translation.value_of(node)
            graph.output(f"out{place}", value.transpose(order) if order else value)
        return tidied(graph)

    def _widest_graph(self, values: list[int], numbers: list[float]) -> tuple[list[Size], G.Graph]:
        """With a range for each size that may have one. An image's height, for one, must be fixed."""
        given = zip(self._symbols.values(), values, strict=True)
        ranges = [_range_around(f"size{place}", example(node), value) for place, (node, value) in enumerate(given)]
        with contextlib.suppress(InputError):
            return ranges, self._graph(ranges, numbers)
        sizes, graph = values, self._graph(values, numbers)
        for place, size in enumerate(ranges):
            with contextlib.suppress(InputError):
                wider = [*sizes[:place], size, *sizes[place + 1 :]]
                graph, sizes = self._graph(wider, numbers), wider
        return sizes, graph

    def _new_build(self, values: list[int], numbers: list[float]) -> _Build:
        is_on_cpu = self._device.type == "cpu"
        if not is_on_cpu and torch.cuda.is_current_stream_capturing():
            raise InputError(f"{_PREFIX} these sizes need a build, so call the model with them once before capturing")
        if len(self._builds) >= _MOST_BUILDS:
            log.warning("%s PyTorch runs all further sizes of a part, after %d builds", _PREFIX, _MOST_BUILDS)
            return _Build(values, None, None, {})
        try:
            sizes, graph = self._widest_graph(values, numbers)
            with contextlib.nullcontext() if is_on_cpu else driver.on_device(self._device.index):
                model = api.build(graph, "cpu" if is_on_cpu else None)
        except InputError as error:
            log.warning("%s PyTorch runs a part: %s", _PREFIX, error)
            return _Build(values, numbers, None, {})
        log.info("%s built %d launch(es) for %s", _PREFIX, len(model.steps), ", ".join(map(str, sizes)) or "its sizes")
        passed = {own.name: place for place, own in enumerate(sizes) if own in graph._dims.values()}
        return _Build(sizes, numbers, model, passed)

    def run(self, *arguments: Any) -> Any:
        values, numbers = (
            [int(arguments[own]) for own in self._places],
            [arguments[own].item() for own in self._numbers],
        )
        with self._lock:
            if not (build := next((own for own in self._builds if own.takes(values, numbers)), None)):
                self._builds.append(build := self._new_build(values, numbers))
        if build.model is None:
            return self._module(*arguments)
        inputs = [self._packed(arguments[place], order) for place, (_, order) in self._inputs.items()]
        sizes = {name: values[place] for name, place in build.passed.items()}
        if self._device.type == "cpu":
            results = list(map(_as_tensor, build.model(*map(as_numpy, inputs), **sizes).values()))
        else:
            results = list(build.model(*inputs, **sizes, **self._allocated(build.model, inputs, sizes)).values())
        return [own.permute(inverse_order(order)) for own, (_, order) in zip(results, self._outputs, strict=True)]

    @staticmethod
    def _packed(tensor: Any, order: list[int]) -> Any:
        """A dense tensor is not copied, in whatever order its axes lie."""
        packed = tensor.permute(order).contiguous()
        return packed.clone() if packed.is_cuda and packed.data_ptr() % TENSOR_ALIGNMENT else packed

    def _allocated(self, model: Model, inputs: Sequence[Any], sizes: dict[str, int]) -> dict[str, Any]:
        """Only an input could tell the model where to put its outputs."""
        outputs = [] if inputs else model._signature.at({}, sizes)[0]
        types = (getattr(torch, own.dtype.array_name) for own in outputs)
        return {
            "out": {
                own.name: torch.empty(own.shape, dtype=dtype, device=self._device)
                for own, dtype in zip(outputs, types, strict=True)
            }
        }


def _for_inference(module: Any, examples: Sequence[Any]) -> Any:
    module.graph.eliminate_dead_code()
    partition = Partition(module)
    for line in described(partition.problems):
        log.warning("%s PyTorch runs %s", _PREFIX, line)

    def compiled(part: Any) -> Callable[..., Any]:
        run = _Part(part).run
        return lambda *arguments: run(*arguments)  # FX takes only plain functions.

    return make_boxed_func(partition.with_parts(compiled))


def _in_pytorch(module: Any, examples: Sequence[Any]) -> Any:
    return make_boxed_func(module)


def compile_graph(module: Any, examples: Sequence[Any], **settings: object) -> Any:
    """PyTorch finds it through an entry point."""
    if settings:
        log.warning("%s ignoring %s", _PREFIX, ", ".join(settings))
    if torch.is_grad_enabled() and any(getattr(own, "requires_grad", False) for own in examples):
        log.warning("%s PyTorch runs this graph, since it needs gradients; for inference, use torch.no_grad()", _PREFIX)
        return module.forward
    compilers = {"inference_compiler": _for_inference, "fw_compiler": _in_pytorch}
    return aot_autograd(**compilers, decompositions=dict(decompositions().items()))(module, examples)
