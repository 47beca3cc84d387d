"""Models with weights of their own, and the rewrites that imported ones need. These run on the CPU and on the GPU."""

import math
import re

import numpy as np
import pytest
from safetensors.numpy import load_file

import cutlass_gen as cg
from cutlass_gen import graph as G
from tests import graphs
from tests.graph_cases import Cases, assert_close, graph_of, kinds, normal, wide

WIDTH, HEADS = 32, 4


def block_weights(seed=0, dtype="float16"):
    shapes = {"q.weight": (WIDTH, WIDTH), "k.weight": (WIDTH, WIDTH), "v.weight": (WIDTH, WIDTH), "q.bias": (WIDTH,)}
    shapes |= {"v.bias": (WIDTH,), "gate": (WIDTH, 40), "up": (WIDTH, 40), "down": (40, 7), "gain": (7,), "spare": (3,)}
    return {name: (normal(*own, seed=100 * seed + n) / 5).astype(dtype) for n, (name, own) in enumerate(shapes.items())}


def block(xp, x, w):
    parts = (x @ w["q.weight"].T + w["q.bias"], x @ w["k.weight"].T, x @ w["v.weight"].T + w["v.bias"])
    q, k, v = (own.reshape(x.shape[0], HEADS, WIDTH // HEADS).swapaxes(0, 1) for own in parts)
    mixed = (xp.softmax(q @ k.mT, -1) @ v).swapaxes(0, 1).reshape(x.shape)
    return (xp.silu(mixed @ w["gate"]) * (mixed @ w["up"])) @ w["down"] * xp.sqrt(1 + w["gain"] ** 2)


def with_weights(function, weights, name="model", **inputs):
    g = G.Graph(name)
    values = {
        key: g.input(key, *(own if isinstance(own, tuple) else (own.shape, own.dtype))) for key, own in inputs.items()
    }
    g.output("out", function(G, **values, w={key: g.weight(key, array) for key, array in weights.items()}))
    return g


def block_graph(weights):
    return with_weights(block, weights, x=((cg.Dim("rows", 1, 64), WIDTH), weights["gain"].dtype))


def assert_computes_block(model, weights):
    x = normal(9, WIDTH, dtype=weights["gain"].dtype)
    assert_close(model(x)["out"], block(graphs.NUMPY, x.astype(float), wide(weights)), 5e-3)


class Weights(Cases):
    def build(self, graph):
        return cg.build(graph, self.arch, tune=False)

    def test_work_on_weights_alone_is_done_at_the_build(self):
        model = self.build(block_graph(weights := block_weights()))
        assert kinds(model) == ["gemm", "attention", "gemm", "gemm"]
        assert "n=96" in model.steps[0].summary and "gated" in model.steps[2].summary
        assert_computes_block(model, weights)

    def test_a_saved_model_takes_another_checkpoint_without_a_compiler(self, tmp_path, monkeypatch):
        first, second = block_weights(), block_weights(1)
        self.build(block_graph(first)).save(tmp_path)
        monkeypatch.setenv("PATH", "")
        model = cg.load(tmp_path)["model"]
        assert_computes_block(model, first)
        model.load_weights(block_weights(1, "float32"))
        assert_computes_block(model, second)
        assert_computes_block(cg.load(tmp_path)["model"], first)
        model.save(tmp_path)
        assert_computes_block(cg.load(tmp_path)["model"], second)

    def test_arrays_are_read_when_it_is_built(self):
        model = self.build(block_graph(weights := block_weights()))
        weights["down"][:] = 0
        assert_computes_block(model, block_weights())

    def test_a_writable_weight_keeps_its_updates_until_weights_are_loaded(self):
        g = G.Graph("counter")
        total, step = g.weight("state.total", np.arange(5.0), writable=True), g.weight("step", np.float32(2))
        g.output("before", total * step)
        g.update(total, total + g.input("x", (5,), "float32"))
        model, x = self.build(g), np.ones(5, np.float32)
        assert [model(x)["before"][1] for _ in range(3)] == [2, 4, 6]
        model.load_weights({"state.total": np.zeros(5), "step": np.float32(3)})
        assert [model(x)["before"][1] for _ in range(2)] == [0, 3]

    @pytest.mark.parametrize("is_frozen", [True, False])
    def test_channels_stay_last_between_convolutions(self, is_frozen):
        def function(xp, x, w):
            def layer(x, name):
                y = xp.conv2d(x.transpose(0, 2, 3, 1), w[name], padding=1).transpose(0, 3, 1, 2)
                return (y + w["bias"][:, None, None]) * w["scale"][:, None, None] - 0.25

            first = xp.relu(layer(x, "one"))
            return xp.relu(layer(first, "two") + first)

        weights = {name: normal(8, 3, 3, 8, seed=n, dtype="float16") / 8 for n, name in enumerate(("one", "two"))}
        weights |= {name: normal(8, seed=n, dtype="float16") for n, name in enumerate(("bias", "scale"))}
        x = normal(2, 8, 5, 6, dtype="float16")
        if is_frozen:
            model, given = self.build(with_weights(function, weights, x=x)), {}
            assert "*" not in model.steps[1].summary
        else:
            model, given = self.build(graph_of(lambda x, **w: function(G, x, w), x=x, **weights)), weights
        assert kinds(model) == ["fused", "conv2d", "conv2d", "fused"]
        assert_close(model(x=x, **given)["out"], function(graphs.NUMPY, x.astype(float), wide(weights)), 1e-2)


def positions(xp, queries, keys):
    return xp.arange(queries)[:, None], xp.arange(keys)


class Rewrites(Cases):
    @pytest.mark.parametrize(
        ("is_seen", "summary"),
        [
            (lambda q, k, keep: k <= q, "scale=1.0, causal top_left"),
            (lambda q, k, keep: ~(k > q + 4), "scale=1.0, causal bottom_right"),
            (lambda q, k, keep: (q + 5 > k) & (q + 4 - k < 3), "window=3"),
            (lambda q, k, keep: q + 100 >= k, "scale=1.0$"),
            (lambda q, k, keep: np.tri(6, 10, dtype=bool), "scale=1.0, causal top_left"),
            (
                lambda q, k, keep: (k <= q) & (keep != 0),
                "causal top_left, bias along bk",
            ),
            (lambda q, k, keep: k <= q + 1, "bias along qk$"),
            (lambda q, k, keep: (k <= q) | (k == 9), "bias along qk$"),
        ],
    )
    def test_masks_are_recognised(self, is_seen, summary):
        def function(xp, q, k, keep):
            seen = is_seen(*positions(xp, 6, 10), keep)
            return xp.softmax(q @ k.mT + xp.where(seen, np.float16(0), -math.inf), -1) @ k

        keep = np.ones((2, 1, 1, 10), np.int32)
        keep[1, ..., 3:] = 0
        model = self.run(
            function, q=normal(2, 3, 6, 8, dtype="float16") / 2, k=normal(2, 3, 10, 8, dtype="float16"), keep=keep
        )
        assert re.search(summary, model.steps[-1].summary)

    @pytest.mark.parametrize("is_added", [False, True])
    def test_a_query_that_a_finite_mask_hides_every_key_from_sees_them_all(self, is_added):
        def function(xp, q, keep):
            rows, columns = positions(xp, 6, 6)
            if is_added:
                padding = (keep - 1) * 1e35
                return xp.softmax(q @ q.mT * 0.1 + (xp.where(columns <= rows, 0.0, -1e35) + padding), -1) @ q
            return xp.softmax(q @ q.mT * 0.1 + xp.where((columns <= rows) & (keep != 0), 0.0, -1e35), -1) @ q

        self.run(function, q=normal(2, 3, 6, 8), keep=np.array([0, 0, 1, 1, 1, 1], np.int32))

    def test_heads_that_are_merged_into_the_batch_cost_no_copy(self):
        def function(xp, q, k, v):
            q, k, v = (own.reshape(3, 9, 4, 8).swapaxes(1, 2).reshape(12, 9, 8) for own in (q, k, v))
            return (xp.softmax(q @ k.mT / 4, -1) @ v).reshape(3, 4, 9, 8).swapaxes(1, 2).reshape(3, 9, 32)

        arrays = {name: normal(3, 9, 32, dtype="float16", seed=n) for n, name in enumerate("qkv")}
        assert kinds(self.run(function, **arrays)) == ["attention"]

    def test_a_spelled_out_tanh_gelu_is_recognised_but_no_other_cubic(self):
        def function(xp, x, w, cubed):
            y = x @ w
            return 0.5 * y * (1 + xp.tanh(math.sqrt(2 / math.pi) * (y + cubed * y**3)))

        for cubed in (0.044715, 0.05):
            model = self.run(lambda xp, x, w, c=cubed: function(xp, x, w, c), x=normal(5, 8), w=normal(8, 8))
            assert ("gelu_tanh(acc)" in model.steps[0].summary) == (cubed == 0.044715)

    @pytest.mark.parametrize(
        "function",
        [
            lambda xp, x, y: x.sum(-1) + y.sum(-1),
            lambda xp, x, y: x.mean() + (y * y).mean() / 2 + x[:, :5].sum(),
            lambda xp, x, y: x.sum(1, keepdims=True) + y.T.sum(0)[:, None],
        ],
    )
    def test_sums_that_are_added_are_one_launch(self, function):
        assert kinds(self.run(function, x=normal(40, 64), y=normal(40, 21))) == ["fused"]


class SeveralGraphs(Cases):
    def graphs(self, w):
        """Two that fold the same work, and share an operation and a cache, and one without weights."""
        graphs = []
        for name, factor in (("first", 1), ("second", 2)):
            graphs.append(g := G.Graph(name))
            x, slots = g.input("x", (32, 64)), g.input("slots", (32,), "int32")
            cache, total = (
                g.input("cache", (64, 64), writable=True),
                g.weight("total", np.zeros(64, "f"), writable=True),
            )
            y = G.softmax(x @ (g.weight("w", w) * 0.125).T)
            g.update(cache, G.index_copy(cache, 0, slots, y))
            g.update(total, total + factor)
            g.output("seen", total * 1)
        graphs.append(g := G.Graph("third"))
        g.output("best", g.input("cache", (64, 64)).max(1))
        return graphs

    def test_they_share_weights_kernels_and_a_cache(self, tmp_path):
        w, x = normal(64, 64, dtype="float16"), normal(32, 64, dtype="float16")
        cg.build(self.graphs(w), self.arch, tune=False, name="both").save(tmp_path)
        module, cache, slots = cg.load(tmp_path), np.zeros((64, 64), "float16"), np.arange(32, dtype="int32")
        assert module.workspace_size == max(model.workspace_size for model in module.values()) > 0
        assert sorted(own.size for own in load_file(tmp_path / "both.safetensors").values()) == [64, w.size]
        assert {"first_gemm1"} < {step.kernel for step in module["first"].steps} & {
            step.kernel for step in module["second"].steps
        }
        seen = [module[name](x, slots + start, cache)["seen"][0] for name, start in (("first", 0), ("second", 32))]
        assert (*seen, module["first"](x, slots, cache)["seen"][0]) == (0, 1, 3)
        expected = np.tile(graphs.softmax(x.astype(float) @ w.T.astype(float) / 8, -1), (2, 1))
        assert_close(cache, expected)
        assert_close(module["third"](cache)["best"], expected.max(1))
        module.load_weights({"w": 0 * w, "total": np.ones(64, "f")})
        assert module["second"](x, slots, cache)["seen"][0] == 1 and (cache[:32] == 1 / 64).all()

    def test_what_they_cannot_share_is_refused(self):
        w = normal(64, 64, dtype="float16")
        first, second, _ = self.graphs(w)
        cg.emit([first, self.graphs(w.copy())[1]], self.arch)
        narrower = G.Graph("narrower")
        narrower.output("y", narrower.weight("w", w[:8]) + 1)
        for what, message in (
            ([first, self.graphs(-w)[1]], "w: graphs share a weight by its name, but second gives it other values"),
            ([first, narrower], "w: narrower gives it another shape"),
            ([first, second, first], "two graphs are called 'first'"),
            ([first, cg.Gemm(m=8, n=8, k=8)], "graphs or operations, not both"),
        ):
            with pytest.raises(ValueError, match=message):
                cg.emit(what, self.arch)
