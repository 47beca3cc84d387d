"""Graphs from the programs of `torch.export`."""

import contextlib
import itertools
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils import _pytree as pytree

from cutlass_gen import graph as G
from cutlass_gen.core.errors import InputError, log
from cutlass_gen.core.names import parameter_name
from cutlass_gen.core.signature import WEIGHTS
from cutlass_gen.core.sizes import LARGEST_DIM, Dim
from cutlass_gen.graph.arithmetic import MOST_CONSTANT_BYTES
from cutlass_gen.graph.passes.tidying import tidied
from cutlass_gen.torch.aten.table import typed
from cutlass_gen.torch.guards import conditions, keys_of
from cutlass_gen.torch.symbols import SYMBOLIC, Symbols, type_name
from cutlass_gen.torch.translation import Translation, decompositions, described, example
from cutlass_gen.weights.sources import as_numpy

PLAIN_CACHES = "A cache must go in and out as plain tensors; for transformers, pass use_cache=False"


def _free_name(wanted: str, is_taken: Callable[[str], bool]) -> str:
    """The nearest one that C allows."""
    plain = re.sub("[^A-Za-z0-9]+", "_", wanted).strip("_")[:80]
    for name in itertools.chain(
        [wanted, plain], (f"t_{plain}_{count}".replace("__", "_") for count in itertools.count())
    ):
        with contextlib.suppress(InputError):
            if not is_taken(parameter_name("name", name)) and name not in ("out", WEIGHTS):
                return name
    raise AssertionError


def _output_names(spec: Any) -> list[str]:
    """By their keys or fields, else by their places."""
    names = [f"output{place}" for place in range(spec.num_leaves)]
    with contextlib.suppress(ValueError):  # A class of the user's may have been registered without keys.
        for path, place in pytree.tree_leaves_with_path(spec.unflatten(range(spec.num_leaves))):
            keys = keys_of(path)
            names[place] = "_".join(keys) if keys and keys[0][:1].isalpha() else names[place]
    return names


class _Import:
    def __init__(self, program: Any, name: str) -> None:
        self._program, self.graph = program, G.Graph(name)
        placeholders = program.graph.find_nodes(op="placeholder")
        self._placeholders = dict(zip(placeholders, program.graph_signature.input_specs, strict=True))
        self._written = {spec.target for spec in program.graph_signature.output_specs if spec.target}
        self._given: dict[str, G.Value] = {}  # By the names that PyTorch's mutations have for them.
        self._stored = {**program.constants, **program.state_dict}
        self._symbols = Symbols(dict(self._ranges()))
        self._translation = Translation(self._symbols)

    def _user_inputs(self) -> list[Any]:
        return [node for node, spec in self._placeholders.items() if spec.kind.name == "USER_INPUT"]

    def _ranges(self) -> Iterator[tuple[Any, Dim]]:
        """Each is named after the first axis that has it, since a program does not keep its users' names."""
        names: dict[Any, str] = {}
        for node in self._user_inputs():
            sizes = {f"{node.name}_axis{axis}": own for axis, own in enumerate(getattr(example(node), "shape", ()))}
            for name, size in (sizes or {node.name: example(node)}).items():
                symbols = size.node.expr.free_symbols if isinstance(size, torch.SymInt) else ()
                names |= {symbol: name for symbol in symbols if symbol not in names}
        for symbol, name in names.items():
            limits = self._program.range_constraints[symbol]
            high = int(limits.upper) if limits.upper <= LARGEST_DIM else None
            if high is None:
                log.warning("%s: has no bound, which a workspace needs; export it with torch.export.Dim(max=...)", name)
            yield symbol, Dim(_free_name(name, self._stored.__contains__), int(max(1, limits.lower)), high)

    def _add_stored(self) -> None:
        """Tied weights are one."""
        tied: dict[object, list[Any]] = defaultdict(list)
        for node, spec in self._placeholders.items():
            if spec.kind.name in ("PARAMETER", "BUFFER", "CONSTANT_TENSOR"):
                own = self._stored[spec.target]
                place = (own.device, own.data_ptr(), own.shape, own.stride(), own.dtype) if own.numel() else node
                tied[place].append(node)
        for nodes in tied.values():
            names = tuple(dict.fromkeys(self._placeholders[node].target for node in nodes))
            tensor, is_written = self._stored[names[0]], not self._written.isdisjoint(names)
            is_optional = self._program.state_dict.keys().isdisjoint(names)
            if not (is_written or any(node.users for node in nodes) or (not is_optional and _has_a_type(tensor))):
                continue
            if is_optional and not is_written and tensor.nbytes <= MOST_CONSTANT_BYTES and _has_a_type(tensor):
                value = G.constant(as_numpy(tensor), type_name(tensor))
                self.graph._copied_buffers |= set(names)
            else:
                value = self.graph._weight(names, tensor, is_written, is_optional)
            self._translation.values |= dict.fromkeys(nodes, value)
            self._given |= dict.fromkeys(names, value)

    def _add_inputs(self) -> None:
        for node in self._user_inputs():
            if isinstance(tensor := example(node), torch.Tensor):
                try:
                    shape, dtype = self._symbols.shape(tensor), type_name(tensor)
                except InputError as error:
                    raise InputError(f"{node.name}: {error}") from None
                name = _free_name(node.name, self.graph._is_taken)
                value = self.graph.input(name, shape, dtype, writable=node.name in self._written)
                self._translation.values[node] = self._given[node.name] = value
                if shape[:1] == (1,):
                    message = "%s: its first axis is fixed at 1. torch.export fixes every size that is 1 in the example"
                    (log.warning if self._program.range_constraints else log.info)(message, name)
            elif not isinstance(tensor, (*SYMBOLIC, int, float, str, type(None))):
                raise InputError(f"{node.name}: is no tensor. {PLAIN_CACHES}")

    def _add_results(self, output: Any) -> None:
        names = iter(_output_names(self._program.call_spec.out_spec))
        for spec, result in zip(self._program.graph_signature.output_specs, output.args[0], strict=True):
            value = self._translation.value_of(result) if isinstance(result, torch.fx.Node) else result
            if spec.target:
                target = self._given[spec.target]
                self.graph.update(target, G.broadcast_to(typed(value, target.dtype), target.shape))
            elif spec.kind.name == "USER_OUTPUT":
                name = _free_name(next(names), lambda own: self.graph._is_taken(own) or own in self.graph._dims)
                if value is not None and not isinstance(value, str):
                    self.graph.output(name, value)

    def run(self, original: Any) -> G.Graph:
        self._add_stored()
        self._add_inputs()
        for node in self._program.graph.nodes:
            if node.op == "call_function":
                self._translation.add(node)
        if lines := described(self._translation.problems):
            raise InputError("\n  ".join([f"exported: {len(lines)} operator(s) cannot be taken:", *lines]))
        self._add_results(self._program.graph.output_node())
        self.graph._conditions = tuple(conditions(original, self._user_inputs(), self._symbols))
        return tidied(self.graph)


def _has_a_type(tensor: Any) -> bool:
    with contextlib.suppress(InputError):
        return bool(type_name(tensor))
    return False


def to_graph(exported: Any, name: str | None = None) -> G.Graph:
    """Parameters and buffers become weights, and dynamic sizes become ranges."""
    if not isinstance(exported, torch.export.ExportedProgram):
        raise InputError(
            f"exported: expected what torch.export.export returns, got {type(exported).__name__}. "
            f"Export with an example batch of 2 or more, since a size of 1 becomes fixed. {PLAIN_CACHES}"
        )
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # About PyTorch's own classes.
            program = exported.run_decompositions(decompositions())
    except (AssertionError, RuntimeError) as error:
        advice = "One cause is a change to a buffer that shares its memory with another"
        raise InputError(f"exported: PyTorch could not decompose it: {error}. {advice}") from error
    return _Import(program, "model" if name is None else name).run(exported)
