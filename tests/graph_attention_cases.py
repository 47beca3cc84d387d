"""Attention in graphs, against naive NumPy. It runs on the CPU under compile/, and on the GPU under gpu/."""

import random

import ml_dtypes
import numpy as np
import pytest

import cutlass_gen as cg
from cutlass_gen import graph as G
from tests import graphs
from tests.graph_cases import Cases, assert_close, graph_of, kinds, normal, wide

FLOAT8 = ml_dtypes.float8_e4m3fn
# Each with its meaning. `slope` is by head, `heat` by sequence, `both` by both, and `cap` is one number.
SCORES = {
    None: lambda s, i, j, own: s,
    "2 * tanh(score / 2)": lambda s, i, j, own: 2 * np.tanh(s / 2),
    "score + slope * (k_index - q_index) / 8": lambda s, i, j, own: s + own["slope"] * (j - i) / 8,
    "cap * tanh(score / cap) * heat": lambda s, i, j, own: own["cap"] * np.tanh(s / own["cap"]) * own["heat"],
    "where(k_index < q_index, score, both)": lambda s, i, j, own: s if j < i else own["both"],
}


class RandomAttention:
    """One draw of the fields. Each sequence's tokens are made first, then laid out as the fields say."""

    def __init__(self, seed):
        self.chance = chance = random.Random(seed)
        flags = ("is_packed", "is_ranged", "is_float8", "shares_pool", "has_lengths", "has_bias", "has_sinks", "lse")
        vars(self).update({name: chance.random() < 0.5 for name in flags})
        self.page_size = chance.choice((None, None, 1, 2, 16, 64))
        self.layout = "bshd" if self.is_packed and not self.page_size else chance.choice(("bshd", "bhsd"))
        self.dtype, self.score = chance.choice(("float16", "bfloat16", "float32")), chance.choice(list(SCORES))
        self.kv_heads, self.group = chance.choice((1, 2)), chance.choice((1, 3))
        self.width = chance.choice((16, 32))
        self.value_width = self.width if self.shares_pool else chance.choice((16, 48))
        self.causal = chance.choice((False, "top_left", "bottom_right", "bottom_right"))
        self.window = chance.choice((None, 1, 7)) if self.causal else None
        self.scale = chance.choice((None, 0.2))

    def _cache(self, keys, values, seq_kv, random):
        """NaN fills every slot that holds no key."""
        if not self.page_size and self.is_packed:
            offsets = np.cumsum([0, *map(len, keys)], dtype=np.int32)
            return {"k": np.concatenate(keys), "v": np.concatenate(values), "offsets_kv": offsets}
        size = self.page_size or seq_kv
        table = np.arange(len(keys))[:, None]
        if self.page_size:
            table = random.permutation(len(keys) * (seq_kv // size) + 3)[3:].reshape(len(keys), -1).astype(np.int32)
        arrays = {}
        for name, own in {"k": keys, "v": values}.items():
            pool = np.full((table.size + 3 * bool(self.page_size), size, *own[0].shape[1:]), np.nan, own[0].dtype)
            for pages, tokens in zip(table, own, strict=True):
                pool[pages[np.arange(len(tokens)) // size], np.arange(len(tokens)) % size] = tokens
            arrays[name] = pool.swapaxes(1, 2).copy() if self.layout == "bhsd" else pool
        if self.page_size:
            is_used = np.arange(table.shape[1]) * size < np.array([len(own) for own in keys])[:, None]
            arrays = {"pool": np.stack(list(arrays.values()), 1)} if self.shares_pool else arrays
            arrays["page_table"] = np.where(is_used, table, np.int32(-1))
        return arrays

    def _row(self, q, k, v, sequence, head, position, bias, arrays):
        given = {"slope": (head,), "heat": (sequence, 0), "both": (sequence, head), "cap": ()}
        own = {name: arrays[name][index] for name, index in given.items() if name in arrays}
        first = max(0, position + 1 - self.window) if self.window else 0
        seen = range(first, min(len(k), position + 1) if self.causal else len(k))
        scale = (self.scale or self.width**-0.5) * arrays.get("k_scale", 1)
        weights = np.exp([SCORES[self.score](q @ k[j] * scale, position, j, own) + bias[j] for j in seen])
        total = weights.sum() + (np.exp(arrays["sinks"][head]) if self.has_sinks else 0)
        out = weights @ v[list(seen)] * arrays.get("v_scale", 1)
        return (out / total, np.log(total)) if total else (out, -np.inf)

    def draw(self, batch, seq_q, seq_kv):
        """The arrays of a call, and its outputs."""
        random, heads = np.random.default_rng(self.chance.getrandbits(32)), self.kv_heads * self.group
        takes_lengths = self.page_size or self.has_lengths
        choices = (0, 1, min(seq_kv, 16), min(seq_kv, 17), seq_kv, seq_kv) if takes_lengths or self.is_packed else ()
        lengths = random.choice(choices or [seq_kv], batch)
        counts = random.choice((0, 1, seq_q, seq_q) if self.is_packed else [seq_q], batch)
        queries = [random.normal(size=(count, heads, self.width)).astype(self.dtype) for count in counts]
        keys, values = (
            [
                random.normal(size=(length, self.kv_heads, width)).astype(FLOAT8 if self.is_float8 else self.dtype)
                for length in lengths
            ]
            for width in (self.width, self.value_width)
        )
        arrays = self._cache(keys, values, seq_kv, random)
        shapes = {"slope": (heads,), "heat": (batch, 1), "both": (batch, heads), "cap": ()}
        shapes = {name: shape for name, shape in shapes.items() if name in (self.score or "")}
        shapes |= dict.fromkeys(["k_scale", "v_scale"] * self.is_float8, ()) | {"sinks": (heads,)}
        arrays |= {name: np.array(random.uniform(0.5, 1.5, shape), np.float32) for name, shape in shapes.items()}
        arrays |= {"lengths_kv": np.int32(lengths), "offsets_q": np.cumsum([0, *counts], dtype=np.int32)}
        arrays["bias"] = random.normal(size=(heads, 1, seq_kv)).astype(self.dtype) * self.has_bias

        out, lse = np.zeros((counts.sum(), heads, self.value_width)), np.zeros((counts.sum(), heads))
        exact = wide(arrays)
        for sequence, tokens in enumerate(zip(queries, keys, values, strict=True)):
            q, k, v = (own.astype(np.float64) for own in tokens)
            for query, head in np.ndindex(q.shape[:2]):
                position, shared = query + (len(k) - len(q)) * (self.causal == "bottom_right"), head // self.group
                row = (q[query, head], k[:, shared], v[:, shared], sequence, head, position, exact["bias"][head, 0])
                at = arrays["offsets_q"][sequence] + query, head
                out[at], lse[at] = self._row(*row, exact)
        q = np.concatenate(queries)
        if not self.is_packed:
            q, out, lse = (own.reshape(batch, seq_q, *own.shape[1:]) for own in (q, out, lse))
            q, out = (own.swapaxes(1, 2).copy() if self.layout == "bhsd" else own for own in (q, out))
        taken = {"lengths_kv": takes_lengths, "offsets_q": self.is_packed, "bias": self.has_bias}
        taken["sinks"] = self.has_sinks
        arrays = {name: array for name, array in arrays.items() if taken.get(name, True)} | {"q": q}
        return arrays, {"out": out} | ({"lse": lse.mT} if self.lse else {})

    def graph(self, arrays, batch, seq_q, seq_kv):
        """With the shapes of `arrays`, but for the sizes, which may be ranges."""
        tokens = 2 if self.layout == "bhsd" else 1
        total_q, total_kv, pages = (cg.Dim(name, 0, 2000) for name in ("queries", "keys", "pages"))
        cache = {0: pages} if self.page_size else {0: total_kv} if self.is_packed else {0: batch, tokens: seq_kv}
        sizes = dict.fromkeys(("k", "v", "pool"), cache) | {own: {0: batch} for own in ("lengths_kv", "heat", "both")}
        sizes |= {"offsets_q": {0: batch + 1}, "offsets_kv": {0: batch + 1}, "bias": {2: seq_kv}}
        sizes["q"] = {0: total_q} if self.is_packed else {0: batch, tokens: seq_q}
        sizes["page_table"] = {0: batch, 1: seq_kv // (self.page_size or 1)}
        declared = {
            name: ([sizes.get(name, {}).get(axis, extent) for axis, extent in enumerate(array.shape)], array.dtype)
            for name, array in arrays.items()
            if self.is_ranged
        }
        options = {name: getattr(self, name) for name in ("layout", "causal", "window", "scale", "score", "lse")}
        options |= {"seq_q": 9, "seq_kv": seq_kv} if self.is_packed else {}

        def function(pool=None, **values):
            values |= {} if pool is None else {"k": pool[:, 0], "v": pool[:, 1]}
            operands = {name: values.pop(name) for name in ("slope", "heat", "both", "cap") if name in values}
            found = G.attention(**values, operands=operands, **options)
            return dict(zip(("out", "lse"), found, strict=True)) if self.lse else found

        return graph_of(function, **arrays | declared)

    def check(self, arch):
        if arch != "cpu" and self.is_float8 and self.dtype == "float32":  # No GPU kernel takes both.
            self.dtype = "float16"
        unit = self.page_size or 1
        calls = [(3, 9, max(unit * 2, 40 // unit * unit)), (1, 1, unit), (5, 4, unit * 3)][: 3 if self.is_ranged else 1]
        ranges = (cg.Dim("batch", 1, 5), cg.Dim("seq_q", 1, 9), unit * cg.Dim("width", 1, 40))
        drawn = [self.draw(*sizes) for sizes in calls]
        graph = self.graph(drawn[0][0], *(ranges if self.is_ranged else calls[0]))
        model = cg.build(graph, arch, tune=False)
        assert kinds(model) == ["attention"]  # So nothing is copied.
        for (*_, seq_kv), (arrays, expected) in zip(calls, drawn, strict=True):
            found = model(**arrays, **{"width": seq_kv // unit} if self.is_ranged else {})
            for name, array in expected.items():
                # A GPU rounds the weights to the type of q.
                assert_close(found[name], array, {"float16": 6e-3, "bfloat16": 4e-2}.get(self.dtype, 2e-5))


def widened(xp, x):
    return x.astype("float32") if xp is G else x


def narrowed(xp, x):
    return x.astype("float16") if xp is G else x


def distances(xp):
    return xp.arange(24) - xp.arange(20)[:, None]


def with_sinks(xp, s, sinks):
    joined = xp.concatenate([s, xp.broadcast_to(sinks.reshape(1, -1, 1, 1), (2, 4, 20, 1))], -1)
    return xp.softmax(joined - joined.max(-1, keepdims=True), -1)[..., :-1]


# From the scaled scores, [2, 4, 20, 24], to what the softmax takes. Each has words of its description, and not others.
SPELLINGS = {
    "capped": (lambda xp, s, t: xp.tanh(s / 2) * 2, "score = tanh(score) * 2.0", "bias"),
    "capped_masked": (
        lambda xp, s, t: xp.where(t["keep"], narrowed(xp, xp.tanh(widened(xp, s) / 2) * 2) + t["bias"], -np.inf),
        "bias along qk",
        "causal",
    ),
    "alibi": (
        lambda xp, s, t: xp.where(distances(xp) > 0, -np.inf, s + t["slope"][:, None, None] * distances(xp) / 8),
        "k_index - q_index",
        "bias along hqk",
    ),
    "alibi_in_16_bits": (
        lambda xp, s, t: s + narrowed(xp, distances(xp)) * narrowed(xp, t["slope"] / 8)[:, None, None],
        "k_index - q_index",
        "bias",
    ),
    "computed_slopes_and_causal": (
        lambda xp, s, t: (
            s
            + xp.where(
                xp.arange(20)[:, None] >= xp.arange(24),
                (2.0 ** -(xp.arange(4) + 1.0))[:, None, None] * -abs(xp.arange(30)[6:] - 2 * xp.arange(20)[:, None]),
                -np.inf,
            )
        ),
        "causal top_left",
        "bias",
    ),
    "by_sequence": (lambda xp, s, t: s / (1 + xp.exp(-s)) / t["heat"] + t["bias"], "bias along k", "k_index"),
    "finite_mask": (lambda xp, s, t: xp.where(distances(xp) < 3, s, -1e4), "where(", "bias"),
}


class Attention(Cases):
    @pytest.mark.parametrize("seed", range(24))
    def test_random_fields(self, seed):
        RandomAttention(seed).check(self.arch)

    @pytest.mark.parametrize("spelling", SPELLINGS)
    def test_a_score_expression_is_found(self, spelling):
        rescore, present, absent = SPELLINGS[spelling]

        def function(xp, q, k, v, **tensors):
            return narrowed(xp, xp.softmax(rescore(xp, q @ k.mT * 0.25, tensors), -1)) @ v

        arrays = {name: normal(2, 4, 20 + 4 * (name != "q"), 16, dtype="float16", seed=ord(name)) for name in "qkv"}
        arrays |= {"keep": np.tri(20, 24, 2, dtype=bool), "bias": normal(24, dtype="float16"), "slope": normal(4)}
        last = self.run(function, **arrays, heat=np.float32([1, 2]).reshape(2, 1, 1, 1)).steps[-1]
        assert last.kind == "attention" and present in last.summary and absent not in last.summary

    @pytest.mark.parametrize("divisor", [41, 47, 55, 61])  # Each times its inverse is under 1 in float32.
    def test_a_quotient_in_a_condition_is_exact(self, divisor):
        def function(xp, q):
            scores = xp.where(xp.arange(64) / divisor >= 1, xp.tanh(q @ q.mT / 16), xp.tanh(q @ q.mT / 16) - 9)
            return xp.softmax(scores, -1) @ q

        assert kinds(self.run(function, q=normal(1, 2, 64, 16))) == ["attention"]

    def test_whole_numbers_that_float32_would_round_stay_out_of_a_score(self):
        def function(xp, q, start):
            positions = xp.arange(64) + start
            return xp.softmax(xp.where(positions >= positions[:, None], xp.tanh(q @ q.mT), -30.0), -1) @ q

        with pytest.warns(cg.SlowAttentionWarning, match="may exceed 2"):
            self.run(function, q=normal(1, 2, 64, 16), start=np.int32([2**25]))

    def test_an_empty_pool_gives_zeros(self):
        def function(q, pool, **indices):
            return G.attention(q, pool[:, 0], pool[:, 1], **indices)

        arrays = {"q": normal(2, 1, 2, 16, dtype="float16"), "pool": normal(0, 2, 16, 2, 16, dtype="float16")}
        arrays |= {"page_table": np.zeros((2, 3), np.int32), "lengths_kv": np.int32([0, 7])}
        graph = graph_of(function, **{name: (array.shape, array.dtype.name) for name, array in arrays.items()})
        (found,) = cg.build(graph, self.arch, tune=False)(**arrays).values()
        assert found.shape == (2, 1, 2, 16) and not found.any()

    def test_positions_that_count_from_a_ranged_size(self):
        m, n = cg.Dim("m", 1, 30), cg.Dim("n", 1, 5000)

        def function(xp, q, k, slope):
            queries, keys = q.shape[1], k.shape[1]
            ages = (xp.arange(queries) + (keys - queries))[:, None] - xp.arange(keys)
            return narrowed(xp, xp.softmax(q @ k.mT / 4 - slope * abs(ages), -1)) @ k

        slope = np.float32([0.1, 0.5]).reshape(2, 1, 1)
        declared = {"q": ((2, m, 16), "float16"), "k": ((2, n, 16), "float16"), "slope": slope}
        model = cg.build(graph_of(lambda **values: function(G, **values), **declared), self.arch, tune=False)
        assert kinds(model)[-1] == "attention" and "bias" not in model.steps[-1].summary
        for queries, keys in ((1, 1), (7, 300), (30, 9)):
            arrays = {"q": normal(2, queries, 16, dtype="float16"), "k": normal(2, keys, 16, dtype="float16", seed=1)}
            assert_close(model(**arrays, slope=slope)["out"], function(graphs.NUMPY, **wide(arrays), slope=slope))

    def test_sinks_are_found_in_a_column_that_is_dropped(self):
        def function(xp, q, k, bias, sinks):
            return with_sinks(xp, q @ k.mT * 0.25 + bias, sinks * 3) @ k

        shapes = {"q": (2, 4, 20, 16), "k": (2, 4, 24, 16), "bias": (20, 24), "sinks": (4,)}
        model = self.run(function, **{name: normal(*shape, dtype="float16") for name, shape in shapes.items()})
        assert model.steps[-1].summary.endswith("bias along qk, sinks")

    def test_two_halves_merged_by_their_lse_equal_the_whole(self):
        def function(q, k, v):
            options = {"layout": "bhsd", "score": "cap * tanh(score / cap)", "operands": {"cap": 2}, "lse": True}
            (a, x), (b, y) = (G.attention(q, k[:, :, own], v[:, :, own], **options) for own in np.s_[:8, 8:])
            return a + (b - a) * G.sigmoid(y - x)[..., None]

        arrays = {name: normal(2, 3, 24, 16, dtype="float16", seed=ord(name)) for name in "qkv"}
        q, k, v = wide(arrays).values()
        found = cg.build(graph_of(function, **arrays), self.arch, tune=False)(**arrays)["out"]
        assert_close(found, graphs.softmax(2 * np.tanh(q @ k.mT / 8), -1) @ v, 4e-3)

    def test_a_float8_pool_is_written_and_then_read_in_place(self):
        g = G.Graph("step")
        pool = g.input("pool", (cg.Dim("pages", 1), 2, 4, 1, 16), "float8_e4m3", writable=True)
        q, new, slot = g.input("q", (1, 1, 2, 16)), g.input("token", (2, 1, 1, 16)), g.input("slot", (), "int32")
        slots = G.arange(pool.shape[0] * 4).reshape(-1, 1, 4, 1, 1)
        g.update(pool, written := G.where(slots == slot, (new * 2).astype("float8_e4m3"), pool))
        cache = {"page_table": np.int32([[2, 0]]), "lengths_kv": np.int32([6]), "k_scale": 0.5, "v_scale": 0.5}
        g.output("out", G.attention(q, written[:, 0], written[:, 1], **cache))
        model = cg.build(g, self.arch, tune=False)  # A copy of a pool without a bound would be refused.
        q, new = normal(1, 1, 2, 16, dtype="float16"), normal(2, 1, 1, 16, dtype="float16")
        expected = (pool := normal(3, 2, 4, 1, 16, dtype=FLOAT8)).copy()
        expected[0, :, 1] = (new[:, 0] * 2).astype(FLOAT8)
        out = model(pool, q, new, np.array(1, np.int32))["out"]
        np.testing.assert_array_equal(pool.view(np.uint8), expected.view(np.uint8))
        k, v = np.concatenate([expected[2], expected[0]], 1)[:, :6, 0].astype(np.float64) / 2
        assert_close(out, graphs.softmax(q @ k.T / 4, -1) @ v)

    def test_a_pool_that_must_be_copied_says_so(self):
        def function(q, pool):
            return G.attention(q, pool[..., 0], pool[..., 1], page_table=np.int32([[2, 0]]), lengths_kv=np.int32([8]))

        arrays = {"q": normal(1, 1, 1, 16, dtype="float16"), "pool": normal(3, 4, 1, 16, 2, dtype="float16")}
        with pytest.warns(cg.SlowAttentionWarning, match="copies the whole pool of k and v"):
            model = cg.build(graph_of(function, **arrays), self.arch, tune=False)
        k, v = wide(arrays)["pool"][[2, 0]].reshape(8, 16, 2).transpose(2, 0, 1)
        assert_close(model(**arrays)["out"], graphs.softmax(arrays["q"] @ k.T / 4, -1) @ v)

    def test_float8_is_converted_and_moved(self):
        every = np.arange(256, dtype=np.uint8).view(FLOAT8)
        with np.errstate(all="ignore"):
            halves = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
            x = np.stack([halves, np.nextafter(halves, np.inf), np.nextafter(halves, -np.inf), halves * 1e30])

        def function(xp, x, every, w):
            taken = xp.take(every.reshape(16, 16).T, np.array([3, 40, -1]), 0).reshape(-1)
            moved = xp.concatenate([taken, xp.where(xp.arange(255) < 99, every[1:], 2), every[:3]])
            product = w @ w
            if xp is G:
                return {"x8": x.astype(FLOAT8), "y": moved, "z": moved.astype("float16"), "w8": product.astype(FLOAT8)}
            return {"x8": np.clip(x, -448, 448).astype(FLOAT8), "y": moved, "z": moved, "w8": product.astype(FLOAT8)}

        arrays = {"x": x, "every": every, "w": np.round(normal(16, 16, dtype="float16"))}
        found = cg.build(graph_of(lambda **own: function(G, **own), **arrays), self.arch, tune=False)(**arrays)
        assert found["x8"].dtype == found["y"].dtype == FLOAT8
        with np.errstate(all="ignore"):
            for name, expected in function(graphs.NUMPY, **arrays | {"every": every.astype(np.float32)}).items():
                np.testing.assert_array_equal(found[name].astype(np.float32), expected.astype(np.float32), name)
