"""Finds attention where it is spelled out as two products and a softmax, or the reason that it must stay so."""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import cast

from cutlass_gen.core.errors import InputError
from cutlass_gen.core.tensor import FLOAT32
from cutlass_gen.graph import arithmetic, products, shapes
from cutlass_gen.graph.access import strided
from cutlass_gen.graph.graph import Graph, Users, users_in
from cutlass_gen.graph.nodes import (
    Apply,
    Attend,
    Broadcast,
    Cast,
    Concatenate,
    Matmul,
    Node,
    Number,
    Reduce,
    Reshape,
    Slice,
    Softmax,
    View,
)
from cutlass_gen.graph.passes.attention import describe
from cutlass_gen.graph.passes.masks import recognising_masks
from cutlass_gen.graph.passes.rules import operands, scaled
from cutlass_gen.graph.passes.scores import MOST_TERMS, TOO_LONG, Scores, is_float_cast, smallest

_LARGEST_GROUP = 256


def _by_token(node: Node) -> Node:
    """From [..., heads, tokens, width] to [batch, tokens, heads, width]."""
    *leading, heads, tokens, width = (1, *node.shape)
    return shapes.swap_axes(shapes.reshape(node, (math.prod(leading), heads, tokens, width)), 1, 2)


def without_repeated_heads(*sides: Node) -> list[Node]:
    """Grouped-query attention is spelled with each head of k and v broadcast to its group."""
    heads = sides[0].shape[2]
    for group in range(min(heads, _LARGEST_GROUP), 1, -1) if isinstance(heads, int) else ():
        if heads % group == 0:
            grouped = [shapes.reshape(side, (*side.shape[:2], heads // group, group, side.shape[3])) for side in sides]
            if all(strided(side, side.shape).strides[3] == 0 for side in grouped):
                return [shapes.squeeze(shapes.first_along(side, [3]), [3]) for side in grouped]
    return list(sides)


class _Weights:
    """The nodes from the finished scores to the second product."""

    def __init__(self, softmax: Node, after: Sequence[Node]) -> None:
        self.nodes, self.sinks = {softmax, *after}, list[Node]()
        self.moves = [node for node in after if not is_float_cast(node)]
        self.scores = self._before_shift(softmax.inputs[0])
        joined, last = self.scores, len(softmax.shape) - 1
        while is_float_cast(joined):
            self.nodes.add(joined)
            (joined,) = joined.inputs
        if isinstance(joined, Concatenate) and joined.axis == last and len(joined.inputs) == 2 and self.moves:
            for start, (scores, column) in enumerate((joined.inputs, joined.inputs[::-1])):
                kept = Slice((), scores.shape, self.moves[-1].dtype, (*[0] * last, start), (1,) * (last + 1))
                if column.shape[-1] == 1 and self.moves[-1].key == kept.key:
                    self.nodes.add(joined)
                    self.scores, self.sinks, self.moves = scores, [column], self.moves[:-1]
                    break
        self.nodes.add(self.scores)

    def _before_shift(self, node: Node) -> Node:
        """Taking away each row's maximum does not change a softmax."""
        for scores, shift in operands(node, "subtract"):
            top = shift.inputs[0] if isinstance(shift, Broadcast) else shift
            if isinstance(top, Reduce) and (top.name, top.axes, *top.inputs) == ("max", (len(node.shape) - 1,), scores):
                self.nodes |= {node, shift, top}
                return scores
        return node

    def check(self, second: Node, users: Users) -> None:
        if self.moves:
            raise InputError("its weights are sliced, reshaped, broadcast or quantised after the softmax")
        if second.inputs[1] in self.nodes or any(users[node] - self.nodes - {second} for node in self.nodes):
            raise InputError("its scores or weights are also needed elsewhere")


def _weights(second: Node) -> _Weights | None:
    node, after = second.inputs[0], []
    while isinstance(node, Cast | Reshape | Broadcast | Slice):
        after.append(node)
        (node,) = node.inputs
    return _Weights(node, after) if isinstance(node, Softmax) and node.axis == len(node.shape) - 1 else None


def _products_under(scores: Node) -> Iterator[Node]:
    """From left to right. All but one are part of a bias."""
    waiting, seen = [scores], set()
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            if isinstance(node, Matmul):
                yield node
            elif isinstance(node, Apply | Cast | View):
                waiting += reversed(node.inputs)


def _between(product: Node, scores: Node, users: Users) -> Collection[Node]:
    nodes = [product]
    for node in nodes:
        if len(nodes) > MOST_TERMS:
            raise InputError(TOO_LONG)
        for user in users[node] if node is not scores else ():
            if user is None or (user.depth >= scores.depth and user is not scores):
                raise InputError("its scores or weights are also needed elsewhere")
            nodes += [user] * (user not in nodes)
    if not all(isinstance(node, Apply | Cast) for node in nodes[1:]):
        raise InputError("its scores are reshaped, broadcast, reduced or otherwise moved before the softmax")
    return set(nodes)


def _attend(product: Node, v: Node, scores: Scores, sinks: Sequence[Node]) -> Attend:
    sides, scale = [], scores.scale
    for side in product.inputs:  # Scaling q or k instead would cost a copy.
        plain, factor = scaled(side) or (side, 1.0)
        sides.append(plain)
        scale *= factor
    q, k = sides[0], shapes.swap_axes(sides[1], -1, -2)
    if len(product.shape) == 3 and not isinstance(product.shape[0], int):  # Only the batch can be a range.
        q, k, v = (shapes.subscript(each, (slice(None), None)) for each in (q, k, v))
    q, k, v = map(_by_token, (q, k, v))
    k, v = without_repeated_heads(k, v)

    def by_head(node: Node) -> Node:
        return shapes.reshape(shapes.broadcast(node, product.shape), (q.shape[0], q.shape[2], q.shape[1], k.shape[1]))

    bias = arithmetic.cast(scores.bias, FLOAT32) if scores.bias and q.dtype == FLOAT32 else scores.bias
    others = {"bias": by_head(bias)} if bias else {}
    for column in map(smallest, sinks):
        spread = by_head(arithmetic.filled(column.value, (), FLOAT32) if isinstance(column, Number) else column)
        if any(stride != 0 for stride in strided(spread, spread.shape).strides[::2]):
            raise InputError("the column that joins its scores varies along more than the heads")
        others["sinks"] = shapes.squeeze(shapes.first_along(spread, [0, 2, 3]), [0, 2, 3])
    named = {name: shapes.first_along(by_head(node), [2, 3]) for name, node in scores.operands.items()}
    return products.attend(q, k, v, others, named, None, scale=scale, score=scores.text)


def _fused(product: Node, second: Node, weights: _Weights, users: Users, prefers_bias: bool) -> Attend:
    """With only a bias where that will do, since stored winners have that description."""
    weights.check(second, users)
    between, found = _between(product, weights.scores, users), None
    for is_plain in (True, False):
        try:
            (scores := Scores(product, between, users, is_plain)).follow(weights.scores)
            node = _attend(product, second.inputs[1], scores, weights.sinks)
            op = describe(node if is_plain else cast(Attend, recognising_masks()(node)))[0]
        except InputError:
            if is_plain or found:
                continue
            raise
        # But a bias for each head, query and key is as large as the scores, and positions may give it for nothing.
        is_small = "hqk" not in (op.bias or "") or (is_plain and prefers_bias)
        if is_small and (not found or "k_index" in (op.score or "")):
            return node
        found = found or node
    assert found
    return found


def spelled_out(graph: Graph, prefers_bias: bool = False) -> tuple[dict[Node, Node], list[str]]:
    """A replacement for the second product of each softmax(score(q k^T) + bias) v, and warnings for the rest."""
    users, replacements, warnings = users_in(graph), dict[Node, Node](), list[str]()
    for node in users:
        if isinstance(node, Matmul) and (weights := _weights(node)):
            reasons = []
            for product in _products_under(weights.scores):
                try:
                    attend = _fused(product, node, weights, users, prefers_bias)
                except InputError as error:
                    reasons.append(str(error).removeprefix("attention: "))
                else:
                    replacements[node] = shapes.reshape(shapes.swap_axes(attend, 1, 2), node.shape)
                    break
            else:
                warnings += (f"attention is not fused, so all its scores are stored: {own}" for own in reasons[:1])
    return replacements, warnings
