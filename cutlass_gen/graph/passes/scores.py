"""Turns the work between attention's first product and its softmax into a scale, an expression, a bias and a mask.

Where that cannot be done, an InputError says why.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Collection

from cutlass_gen.core.errors import InputError
from cutlass_gen.core.sizes import Size, Symbolic, bounds
from cutlass_gen.core.tensor import BOOL, FLOAT32, FLOATS, INT8, INT32, INT64, OPERAND_DTYPES, UINT8
from cutlass_gen.expression import syntax
from cutlass_gen.expression.functions import FUNCTIONS
from cutlass_gen.graph import arithmetic, shapes
from cutlass_gen.graph.access import strided
from cutlass_gen.graph.graph import Users
from cutlass_gen.graph.known import KnownValues
from cutlass_gen.graph.nodes import Apply, Arange, Broadcast, Cast, Node, Number, Reshape, View, in_order
from cutlass_gen.graph.passes.masks import EXACT_IN_FLOAT32, mask_in
from cutlass_gen.graph.passes.rules import number_in, operands, scaled

MOST_TERMS = 64  # Each is computed for every score.
TOO_LONG = f"the work on the scores has over {MOST_TERMS} terms"
_LONGEST_OPEN_RANGE = 2**20  # Stands for positions that have no bound.


def _widens(node: Node) -> bool:
    return isinstance(node, Cast) and node.dtype == FLOAT32 and node.inputs[0].dtype.is_float


def smallest(node: Node) -> Node:
    """What it was before it was broadcast or widened."""
    while isinstance(node, Broadcast) or _widens(node):
        (node,) = node.inputs
    return node


def is_float_cast(node: Node) -> bool:
    """Attention computes in float32 throughout, so it leaves these out."""
    return isinstance(node, Cast) and node.dtype in FLOATS


def _masks(node: Node) -> list[tuple[Node, Node, bool]]:
    """If it hides scores: those, its condition, and whether that picks the hidden ones."""
    return [
        (scores, condition, bool(is_hidden))
        for condition, *choices in operands(node, "where")
        for is_hidden, (scores, other) in enumerate((choices, choices[::-1]))
        if number_in(other) == -math.inf
    ]


def _largest(root: Node) -> float:
    """A bound on the magnitude of a whole number."""
    found: dict[Node, float] = {}
    for node in in_order([root], lambda own: own.inputs if isinstance(own, Apply | Cast | View) else ()):
        if isinstance(node, Arange | Number) and node.dtype.is_integer:
            most = max(map(abs, bounds(node.value if isinstance(node, Number) else node.size)))
            found[node] = _LONGEST_OPEN_RANGE if most == math.inf else most
        elif isinstance(node, Apply) and node.function.kind == "whole":
            found[node] = 2.0**63
        elif node.dtype.is_integer and isinstance(node, Apply | Cast | View):
            is_product = isinstance(node, Apply) and node.function.name == "multiply"
            found[node] = (math.prod if is_product else sum)([found[each] for each in node.inputs])
        else:
            found[node] = {BOOL: 1, INT8: 128, UINT8: 255}.get(node.dtype, 2.0**63)
    return found[root]


def _call(function: str, *arguments: syntax.Node) -> syntax.Node:
    """Leaves out a term of 0 and a factor of 1."""
    neutral = {"add": 0, "multiply": 1}.get(function)
    kept = tuple(argument for argument in arguments if argument != neutral) or arguments[:1]
    return syntax.Call(FUNCTIONS[function], kept) if len(kept) == len(arguments) else kept[0]


class Scores:
    """`between` are the nodes from the product on. With `is_plain`, there is only a scale and a bias."""

    def __init__(self, product: Node, between: Collection[Node], users: Users, is_plain: bool) -> None:
        self.scale = 1.0
        self.bias: Node | None = None
        self._shape, self._dtype, self._between, self._is_plain = product.shape, product.dtype, between, is_plain
        self._expression: syntax.Node = "score"
        self._operands: dict[str, Node] = {}
        self._terms = 0
        self._start = product
        while len(users[self._start]) == 1 and (user := next(iter(users[self._start]))) and user in between:
            if not ((times := scaled(user)) or _widens(user)):
                break
            self._start, self.scale = user, self.scale * (times[1] if times else 1)

    @property
    def text(self) -> str | None:
        return None if self._expression == "score" else syntax.unparse(self._expression)

    @property
    def operands(self) -> dict[str, Node]:
        """Each has the product's shape."""
        return {name: node for name, node in self._operands.items() if name in syntax.names_in(self._expression)}

    def follow(self, node: Node) -> None:
        """Takes on all the work up to the node. Sums and masks at its end need not be expressions."""
        added = [pair for pair in operands(node, "add") if pair[1] not in self._between]
        masks = [mask for mask in _masks(node) if mask[1] not in self._between]
        if node is self._start:
            return
        if is_float_cast(node):
            self.follow(node.inputs[0])
        elif times := scaled(node):
            self.follow(times[0])
            self._multiply(times[1])
        elif added:
            self.follow(added[0][0])
            self._add(added[0][1])
        elif masks:
            self.follow(masks[0][0])
            self._mask(*masks[0][1:])
        else:
            self._expression = self._whole_term(node)

    def _multiply(self, factor: float) -> None:
        if self._expression == "score":
            self.scale *= factor
        else:
            self._expression = _call("multiply", self._expression, factor)
        self.bias = self.bias and arithmetic.apply("multiply", self.bias, factor)

    def _add_bias(self, bias: Node) -> None:
        self.bias = arithmetic.apply("add", self.bias, bias) if self.bias else bias

    def _add(self, side: Node, depth: int = 4) -> None:
        if (
            not self._is_plain
            and (mask := mask_in(shapes.broadcast(side, self._shape), KnownValues()))
            and not mask.bias
        ):
            self._add_bias(smallest(side))  # It becomes the operation's own mask, which skips keys.
            return
        with contextlib.suppress(InputError):
            self._expression = _call("add", self._expression, self._whole_term(side))
            return
        inner = side = smallest(side)
        if isinstance(side, Reshape) and side.shape[-len(side.inputs[0].shape) :] == side.inputs[0].shape:
            inner = smallest(side.inputs[0])
        if self._is_plain or not depth:
            self._add_bias(side)
        elif masks := _masks(inner):
            self._add(masks[0][0], depth - 1)
            self._mask(*masks[0][1:])
        elif operands(inner, "add") and inner.dtype.is_float:  # Such as ALiBi and a mask.
            for part in inner.inputs:
                self._add(part, depth - 1)
        else:
            self._add_bias(side)

    def _mask(self, condition: Node, is_hidden: bool) -> None:
        choices = [arithmetic.filled(number, (), self._dtype) for number in (0, -math.inf)]
        self._add_bias(arithmetic.where(smallest(condition), *(choices[::-1] if is_hidden else choices)))

    def _whole_term(self, node: Node) -> syntax.Node:
        if self._is_plain:
            raise InputError("the scores need an expression")
        self._terms = len(list(syntax.walk(self._expression)))
        return self._term(node, lambda own: shapes.broadcast(own, self._shape))

    def _operand(self, node: Node) -> str:
        self._operands[name := f"operand{len(self._operands) + 1}"] = node
        return name

    def _number(self, value: Size) -> syntax.Node:
        if isinstance(value, Symbolic):
            return self._operand(shapes.broadcast(arithmetic.filled(value, (), FLOAT32), self._shape))
        if not math.isfinite(value):
            raise InputError(f"the scores meet {value} other than in a last where(mask, scores, -inf)")
        return int(value) if isinstance(value, bool) else value

    def _term(self, node: Node, spread: Callable[[Node], Node]) -> syntax.Node:
        """`spread` applies the views that lie between the node and the scores."""
        self._terms += not isinstance(node, Broadcast)
        if self._terms > MOST_TERMS:
            raise InputError(TOO_LONG)
        if node is self._start:
            return "score"
        if isinstance(node, Number):
            return self._number(node.value)
        if isinstance(node, View):
            view = node
            return self._term(
                view.inputs[0], lambda own: spread(dataclasses.replace(view, inputs=(own,), dtype=own.dtype))
            )
        found = strided(spread(node), self._shape)
        *leading, along_q, along_k = found.strides
        if along_q == along_k == 0 and node not in self._between and not _widens(node):
            return self._operand(spread(node if node.dtype in OPERAND_DTYPES else arithmetic.cast(node, FLOAT32)))
        if isinstance(node, Arange) and set(leading) <= {0} and None not in (along_q, along_k):
            term = self._number(found.offset)
            for name, stride in (("q_index", along_q), ("k_index", along_k)):
                term = term if stride == 0 else _call("add", _call("multiply", name, self._number(stride)), term)
            return term
        if isinstance(node, Cast):
            if not (is_float_cast(node) or (node.dtype in (INT32, INT64) and not node.inputs[0].dtype.is_float)):
                raise InputError(f"the work on the scores has a conversion to {node.dtype.name}")
            return self._term(node.inputs[0], spread)
        if not isinstance(node, Apply):
            raise InputError(
                "the scores meet a tensor that varies along queries or keys, "
                "other than by adding it last or in a last where(mask, scores, -inf)"
            )
        if node.function.name not in FUNCTIONS:
            raise InputError(f"the work on the scores has {node.function.name}")
        if node.dtype in (INT8, UINT8) or (node.dtype == BOOL and node.function.kind == "smooth"):  # Those wrap round.
            raise InputError(f"the work on the scores has arithmetic in {node.dtype.name}")
        if any(own.dtype.is_integer and _largest(own) > EXACT_IN_FLOAT32 for own in (node, *node.inputs)):
            raise InputError("the work on the scores has whole numbers that may exceed 2^24; convert them to float32")
        return _call(node.function.name, *(self._term(each, spread) for each in node.inputs))
