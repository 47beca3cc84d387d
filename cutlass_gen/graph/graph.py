"""A graph: its inputs, and the named nodes that it gives or writes back."""

import copy
from collections.abc import Callable, Mapping

from cutlass_gen.core.checks import flag
from cutlass_gen.core.errors import InputError
from cutlass_gen.core.names import function_name, parameter_name
from cutlass_gen.core.signature import WEIGHTS
from cutlass_gen.core.sizes import Dim, Size, Symbolic, dims_in
from cutlass_gen.graph import shapes
from cutlass_gen.graph.arithmetic import read_dtype
from cutlass_gen.graph.nodes import Attend, ExternalCall, Input, Move, Node, Number, Slice, Weight, in_order
from cutlass_gen.graph.printing import listing
from cutlass_gen.graph.value import Value, node_of, nodes_of_one_type
from cutlass_gen.weights.layout import OWN_PREFIX
from cutlass_gen.weights.sources import WeightSource, type_and_shape

_OWN_PARAMETERS = ("workspace", "workspace_bytes", "stream")
_LONGEST_WEIGHT_NAME = 1000

Users = dict[Node, set[Node | None]]  # None stands for the caller.


def sizes_in(node: Node) -> list[Size]:
    match node:
        case Number(value=Symbolic() as size):
            return [*node.shape, size]
        case Slice():
            return [*node.shape, *node.starts]
        case Attend(longest=(_, _) as longest):
            return [*node.shape, *longest]
        case ExternalCall():
            return [*(extent for shape, _ in node.types for extent in shape), *node.sizes, node.workspace]
    return list(node.shape)


class Graph:
    """Declare inputs, compute with them, and name the outputs. `name` becomes the C function."""

    def __init__(self, name: str = "graph") -> None:
        self.name = function_name("name", name)
        self._inputs: dict[str, Input] = {}
        self._weights: dict[str, Weight] = {}
        self._copied_buffers: frozenset[str] = frozenset()  # Those that an import has made constants.
        self._results: dict[str, Node] = {}  # The name of an input or a weight means that it is updated.
        self._dims: dict[str, Dim] = {}
        self._conditions: tuple[str, ...] = ()  # In C, on the sizes, beyond their ranges.
        self._token = object()  # Marks its values, which the graphs that passes make of it share.
        self._seen: set[Node] = set()
        self._joins_launches = False  # Set by the pass that fuses.
        self._warnings: tuple[str, ...] = ()  # Left by passes, which may run several times for one source.

    def __str__(self) -> str:
        return listing(self.name, self._given, self._dims.values(), self._results)

    def __repr__(self) -> str:
        return f"<Graph {self.name}: {len(self._inputs)} input(s), {len(self._results)} result(s)>"

    @property
    def _given(self) -> dict[str, Input]:
        return {**self._inputs, **self._weights}

    @property
    def _updates_weights(self) -> bool:
        return not self._results.keys().isdisjoint(self._weights)

    def input(self, name: str, shape: object, dtype: object = "float16", *, writable: bool = False) -> Value:
        """A packed tensor. Only a `writable` one can be updated."""
        if name == "out":
            raise InputError("name: 'out' is an option of a call, so only an output can have it")
        extents = shapes.read_shape("shape", shape, owner=self._new_name(name))
        node = Input((), extents, read_dtype("dtype", dtype), name, flag("writable", writable))
        self._declare(node, name)
        self._inputs[name] = node
        return Value(node, self._token)

    def weight(self, name: str, array: object, *, writable: bool = False) -> Value:
        """A tensor that belongs to the model. Its array is read when the model is built, and is not copied before."""
        return self._weight((name,), array, flag("writable", writable), is_optional=False)

    def _weight(self, names: tuple[str, ...], array: object, writable: bool, is_optional: bool) -> Value:
        for name in names:
            is_text = isinstance(name, str) and name.isprintable() and 0 < len(name) <= _LONGEST_WEIGHT_NAME
            if not is_text or name.startswith(OWN_PREFIX) or name == "__metadata__":
                rule = f"up to {_LONGEST_WEIGHT_NAME} printable characters, of which the first is not {OWN_PREFIX}"
                raise InputError(f"name: a weight needs {rule}; got {name!r}")
        name = names[0]
        if self._has_tensor(name):
            raise InputError(f"name: {name!r} is already a tensor of {self.name}")
        if any(WEIGHTS in own for own in (self._inputs, self._results.keys() - self._weights, self._dims)):
            raise InputError(
                f"{name}: a model's weights are the parameter {WEIGHTS!r}, so nothing else can have that name"
            )
        dtype, shape = type_and_shape(name, array)
        shapes.read_shape(name, shape)
        source = WeightSource(names, dtype, shape, is_optional)
        self._weights[name] = Weight((), shape, dtype, name, writable, source, array)
        return Value(self._weights[name], self._token)

    def output(self, name: str, value: object) -> None:
        node = self._own_node(value)
        self._declare(node, self._new_name(name))
        self._results[name] = node

    def update(self, target: Value, value: object) -> None:
        """Each call leaves `value` in the memory of `target`. Everything in the graph reads the old contents."""
        old, new = self._own_node(target), self._own_node(value)
        if isinstance(old, Move):
            raise InputError(
                "update: the target is a slice or another view, and only a whole input can be updated; "
                "build all of its new value, with index_copy, concatenate or where"
            )
        if not (isinstance(old, Input) and old.writable):
            raise InputError("update: the target must be an input or a weight that was declared with writable=True")
        if old.name in self._results:
            raise InputError(f"update: {old.name} is already updated")
        new = nodes_of_one_type(target, value)[1]
        if (new.shape, new.dtype) != (old.shape, old.dtype):
            raise InputError(f"update: {old.name} is {target!r}, and its new value {Value(new, None)!r}")
        self._declare(new, old.name)
        self._results[old.name] = new

    def _own_node(self, value: object) -> Node:
        if isinstance(value, Value) and value._owner not in (None, self._token):
            raise InputError(f"value: belongs to another graph than {self.name}")
        return node_of(value)

    def _has_tensor(self, name: str) -> bool:
        return name in self._inputs or name in self._weights or name in self._results

    def _is_taken(self, name: str) -> bool:
        return self._has_tensor(name) or name in (*_OWN_PARAMETERS, *[WEIGHTS] * bool(self._weights))

    def _new_name(self, name: object) -> str:
        if self._is_taken(checked := parameter_name("name", name)) or checked in self._dims:
            raise InputError(f"name: {checked!r} is already a parameter of {self.name}")
        return checked

    def _declare(self, root: Node, name: str) -> None:
        """Takes on the ranges that a new parameter brings."""
        nodes, dims = in_order([root], lambda node: () if node in self._seen else node.inputs), dict(self._dims)
        for dim in dims_in(*dict.fromkeys(size for node in nodes for size in sizes_in(node))):
            if dims.setdefault(dim.name, dim) != dim:
                raise InputError(f"{name}: {dim.name} is one size, but is given different ranges")
            if self._is_taken(dim.name) or dim.name in (name, "out"):
                raise InputError(f"{name}: the size {dim.name!r} is already a parameter; choose another name")
        self._dims = dims
        self._seen.update(nodes)


def nodes_of(graph: Graph) -> list[Node]:
    """Those that a result needs, in an order in which they can run. Updates come last."""
    if not isinstance(graph, Graph):
        raise InputError(f"graph: expected a Graph, got {graph!r}")
    return in_order([graph._results[name] for name in sorted(graph._results, key=graph._given.__contains__)])


def users_in(graph: Graph) -> Users:
    users: Users = {node: set() for node in nodes_of(graph)}
    for node in users:
        for each in node.inputs:
            users[each].add(node)
    for node in graph._results.values():
        users[node].add(None)
    return users


def with_results(graph: Graph, new: Mapping[Node, Node]) -> Graph:
    other = copy.copy(graph)
    other._inputs, other._weights, other._seen = dict(graph._inputs), dict(graph._weights), set()
    other._results = {name: new[node] for name, node in graph._results.items()}
    return other


def rewritten(graph: Graph, rule: Callable[[Node], Node]) -> Graph:
    """Applies the rule to each node, once its inputs have been rewritten."""
    new: dict[Node, Node] = {}
    for node in nodes_of(graph):
        new[node] = rule(node.with_inputs(new[each] for each in node.inputs))
    return with_results(graph, new)


def replaced(graph: Graph, replacements: Mapping[Node, Node]) -> Graph:
    """A replacement may be built on nodes that are themselves replaced."""

    def inputs_of(node: Node) -> tuple[Node, ...]:
        return (replacements[node],) if node in replacements else node.inputs

    new: dict[Node, Node] = {}
    for node in in_order(list(graph._results.values()), inputs_of):
        inputs = [new[each] for each in inputs_of(node)]
        new[node] = inputs[0] if node in replacements else node.with_inputs(inputs)
    return with_results(graph, new)
