"""Graphs with known results. The classes here run on the CPU under compile/, and on the GPU under gpu/."""

import ctypes

import ml_dtypes
import numpy as np
import pytest

import cutlass_gen as cg
from cutlass_gen import graph as G
from tests import graphs

ROWS = cg.Dim("rows", 0, 300)


def normal(*shape, dtype="float32", seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(dtype)


def graph_of(function, name="model", **inputs):
    """Each input is an array or a (shape, dtype). `function` returns a value, or a dict of them."""
    g = G.Graph(name)
    described = {key: own if isinstance(own, tuple) else (own.shape, own.dtype) for key, own in inputs.items()}
    results = function(**{key: g.input(key, *own) for key, own in described.items()})
    for key, value in results.items() if isinstance(results, dict) else [("out", results)]:
        g.output(key, value)
    return g


def kinds(model):
    return [step.kind for step in model.steps]


def generated(model):
    """The kernels of its fused steps, several of which may share a launch."""
    return [name for step in model.steps if step.kind == "fused" for name in step.kernel.split("+")]


def assert_close(found, expected, tolerance=None):
    tolerance = tolerance or {"float16": 4e-3, "bfloat16": 3e-2}.get(found.dtype.name, 2e-5)
    assert found.shape == expected.shape
    np.testing.assert_allclose(found.astype(np.float64), expected, tolerance, tolerance)


def wide(arrays):
    return {name: array.astype(np.float64) if array.dtype.kind in "fV" else array for name, array in arrays.items()}


class Cases:
    arch: str

    def run(self, function, **arrays):
        """Holds `function(G, ...)` against `function(NumPy, ...)`."""
        model = cg.build(graph_of(lambda **values: function(G, **values), **arrays), self.arch, tune=False)
        found, expected = model(**arrays), function(graphs.NUMPY, **wide(arrays))
        for name, array in expected.items() if isinstance(expected, dict) else [("out", expected)]:
            assert_close(found[name], np.asarray(array))
        return model


class Fusion(Cases):
    def test_a_chain_with_broadcasts_constants_and_several_outputs_is_one_launch(self):
        def function(xp, x, row, column):
            shared = xp.exp(x * row - 1.5) + column * np.arange(7, dtype=np.float32)
            xp.tanh(shared)  # Never an output.
            return {"a": shared * shared, "b": xp.where(shared > x, shared, -x), "c": xp.cos(shared) ** 3}

        model = self.run(function, x=normal(3, 11, 7), row=normal(7), column=normal(11, 1))
        assert (kinds(model), model.workspace_size) == (["fused"], 0)

    def test_moves_are_index_arithmetic(self):
        def function(xp, x, y):
            first, second, third = xp.split(xp.transpose(x, (2, 0, 1)).reshape(24, -1), [8, 12], 0)
            joined = xp.concatenate([third[::-1], xp.squeeze(y[:, 1:2], 1), first * 2, second], 0)
            return xp.stack([joined[:, ::3], joined[:, 1::3]], -1)

        assert kinds(self.run(function, x=normal(5, 6, 24, dtype="float16"), y=normal(4, 3, 30, dtype="float16"))) == [
            "fused"
        ]

    def test_a_bad_index_gives_zeros(self):
        indices = np.array([[0, 9, -1, -10], [10, -11, 2**32, -(2**63)], [2**63 - 1, 2**31, 3, 3]])
        self.run(lambda xp, table, indices: xp.take(xp.exp(table), indices, 0), table=normal(10, 16), indices=indices)

    @pytest.mark.parametrize(
        ("rows", "columns"), [(700, 768), (3, 1001), (300, 8192), (2, 50_000), (2, 200_000), (900, 3)]
    )
    def test_normalisations_are_one_launch_each_with_their_residual(self, rows, columns):
        def function(xp, x, residual, other, third):
            total = x + residual
            return {
                "total": total,
                "y": xp.layer_norm(total, eps=1e-5),
                "z": xp.rms_norm(other, eps=1e-6),
                "p": xp.softmax(third * 3, -1),
            }

        dtypes = {"x": "float16", "residual": "float32", "other": "bfloat16", "third": "float32"}
        arrays = {
            name: normal(rows, columns, dtype=dtype, seed=seed) for seed, (name, dtype) in enumerate(dtypes.items())
        }
        model = self.run(function, **arrays)
        assert (len(generated(model)), set(kinds(model)), model.workspace_size) == (3, {"fused"}, 0)

    def test_a_group_norm_keeps_the_reshapes_around_it(self):
        def function(xp, x, scale):
            return xp.layer_norm(x.reshape(2, 4, -1), eps=1e-5).reshape(x.shape) * scale

        assert kinds(self.run(function, x=normal(2, 8, 6, 4), scale=normal(8, 1, 1))) == ["fused"]

    def test_reductions_along_any_axes(self):
        def function(xp, x):
            return {
                "a": x.mean(0),
                "b": xp.softmax(x, 1),
                "c": x.max((0, 2), keepdims=True),
                "d": x.argmax(),
                "e": x.argmax(0),
            }

        self.run(function, x=normal(40, 30, 50))

    def test_a_few_long_rows_are_reduced_in_two_steps(self):
        model = self.run(lambda xp, x: {"mean": abs(x).mean(), "top": x.max()}, x=normal(2**20, dtype="float16"))
        assert 2 <= len(model.steps) <= 3

    def test_ties_and_nan_follow_numpy(self):
        x = np.tile(np.float32([1, 5, 2, 5]), (4, 600))
        x[1, [1700, 900]], x[2] = np.nan, -np.inf
        self.run(lambda xp, x: {"place": x.argmax(1), "top": x.max(1), "low": xp.minimum(x, 3).min(1)}, x=x)

    def test_a_huge_score_less_its_own_maximum_is_zero(self):
        x = np.repeat(np.float32([[-1e10], [-3e38], [7e20]]), 100, 1)
        model = cg.build(graph_of(lambda x: G.softmax(x * 0.3), x=((3, "1..4096"), "float32")), self.arch)
        assert_close(model(x=x)["out"], np.full(x.shape, 0.01))

    def test_comparisons_see_rounded_values(self):
        def function(x):
            return {"same": x == 0.1, "top": (x * 0.3 == (x * 0.3).max()).sum()}

        x = np.full(2**19, 0.1, np.float16)
        found = cg.build(graph_of(function, x=x), self.arch)(x=x)
        assert found["same"].all() and found["top"] == x.size

    def test_integers_are_exact(self):
        x, small = np.array([[2**53 + 1, -3, 2**62]] * 2), np.int8([[100, -128, 77]] * 2)

        def function(xp, x, small):
            return {"a": x * 3 - 1, "b": small * 3 + 1, "c": small.sum(1), "d": xp.maximum(x, small), "e": small > 0}

        found = cg.build(graph_of(lambda **values: function(G, **values), x=x, small=small), self.arch)(
            x=x, small=small
        )
        for name, expected in function(np, x, small).items():
            np.testing.assert_array_equal(found[name], expected, strict=True)

    @pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
    def test_conversions_round_as_numpy_does(self, dtype):
        every = np.arange(2**16, dtype=np.uint16).view(dtype)
        with np.errstate(all="ignore"):
            exact = every.astype(np.float32)
            x = np.stack(
                [exact, exact / 2 + np.roll(exact, 1) / 2, exact * np.float32(1.0003), exact * np.float32(0.37)]
            )
            graph = graph_of(
                lambda x, every: {"narrow": x.astype(dtype), "wide": every.astype("float32")}, x=x, every=every
            )
            found = cg.build(graph, self.arch)(x=x, every=every)
            np.testing.assert_array_equal(found["narrow"].astype(np.float32), x.astype(dtype).astype(np.float32))
        np.testing.assert_array_equal(found["wide"], exact)

    def test_sizes_are_expressions_of_ranges(self):
        m, n = cg.Dim("m", 1, 3000), cg.Dim("n", 2)

        def function(x, flat):
            steps = x[:, 1:] - x[:, :-1] + flat.reshape(m, n)[:, 1:]
            return {"steps": steps.reshape(-1) * n, "p": G.softmax(x + G.arange(n) / n, -1)}

        model = cg.build(graph_of(function, x=((m, n), "float32"), flat=((m * n,), "float32")), self.arch)
        for rows, columns in ((1, 2), (7, 33), (2500, 16), (3, 5000)):
            x, flat = normal(rows, columns), normal(rows * columns)
            found = model(x=x, flat=flat)
            assert_close(found["steps"] / columns, (np.diff(x) + flat.reshape(x.shape)[:, 1:]).ravel())
            assert_close(found["p"], graphs.softmax(x + np.arange(columns) / columns, -1))

    def test_rows_of_a_ranged_length(self):
        n = cg.Dim("n", 1, 1500)

        def function(xp, x, y, z):
            return xp.softmax(xp.layer_norm(x, eps=1e-5).max(-1, keepdims=True) * y + z, -1)

        types = {"x": "float16", "y": "float32", "z": "bfloat16"}
        graph = graph_of(
            lambda **values: function(G, **values), **{name: ((ROWS, 8 * n), own) for name, own in types.items()}
        )
        model = cg.build(graph, self.arch)
        assert kinds(model) == ["fused"]
        for shape in ((0, 8), (5, 8), (300, 1000), (9, 12_000)):
            arrays = {name: normal(*shape, dtype=dtype, seed=seed) for seed, (name, dtype) in enumerate(types.items())}
            assert_close(model(**arrays)["out"], function(graphs.NUMPY, **wide(arrays)), 4e-3)

    def test_updates_see_only_old_values(self):
        g = G.Graph("step")
        a, b, c, d = (g.input(name, (64, 64), "float32", writable=True) for name in "abcd")
        for target, value in ((a, b), (b, a), (c, c * 2 + d), (d, d.T - c)):
            g.update(target, value)
        g.output("old", c)
        arrays = {name: normal(64, 64, seed=seed) for seed, name in enumerate("abcd")}
        a, b, c, d = (array.copy() for array in arrays.values())
        assert_close(cg.build(g, self.arch)(**arrays)["old"], c)
        for found, expected in zip(arrays.values(), (b, a, c * 2 + d, d.T - c), strict=True):
            assert_close(found, expected)

    def test_an_update_in_place_needs_no_workspace(self):
        g = G.Graph("step")
        x, y = (g.input(name, (ROWS, 64), "float16", writable=True) for name in "xy")
        w = g.input("w", (64, 64))
        g.output("z", z := G.rms_norm(y, eps=1e-6))
        g.update(y, y * 0.5)
        g.update(x, x + z @ w)
        model = cg.build(g, self.arch, tune=False)
        assert (kinds(model), model.workspace_size) == (["fused", "gemm"], 0)
        x, y, w = (normal(rows, 64, dtype="float16", seed=seed) for seed, rows in enumerate((77, 77, 64)))
        old = wide({"x": x, "y": y})
        z = model(x=x, y=y, w=w)["z"]
        assert_close(x, old["x"] + z.astype(np.float64) @ w)
        assert_close(y, old["y"] / 2)


class Offload(Cases):
    def test_products_take_transposes_slices_and_epilogues(self):
        def function(xp, x, w, bias, residual, gate):
            total = x[:, :, 8:] @ w.T + bias
            activated = 0.5 * total * (1 + xp.erf(total / 2**0.5))
            return {"y": activated * gate + residual, "z": xp.relu(x.mT @ residual / 8)}

        shapes = {"x": (3, 40, 72), "w": (48, 64), "bias": (48,), "residual": (3, 40, 48), "gate": (3, 40, 1)}
        arrays = {name: normal(*shape, dtype="float16") / 2 for name, shape in shapes.items()}
        model = self.run(function, **arrays)
        assert kinds(model) == ["gemm", "gemm_batched"]
        assert "(gelu(acc + bias) * operand2) + residual" in model.steps[0].summary

    def test_the_halves_of_a_product_meet_in_a_gated_one(self):
        def function(xp, x, w, columns, each, bias, row, residual):
            w1, w3 = xp.split(w, 2)
            value, gate = xp.split(x @ columns * row + bias, 2, -1)
            both = (x @ each.mT).reshape(3, 11, 2, 200)
            return {
                "weights": xp.silu(x @ w1.T) * (x @ w3.T) + residual,
                "sliced": value * xp.gelu(gate),
                "batched": xp.relu(both[:, :, 1]) - both[:, :, 0] * bias[:200],
            }

        shapes = {"x": (3, 11, 64), "w": (400, 64), "columns": (64, 400), "each": (3, 400, 64), "bias": (400,)}
        shapes |= {"row": (3, 11, 1), "residual": (3, 11, 200)}
        model = self.run(function, **{name: normal(*shape, dtype="float16") / 2 for name, shape in shapes.items()})
        assert sorted(kinds(model)) == ["gemm", "gemm", "gemm_batched"]
        assert all("gated" in step.summary for step in model.steps)

    def test_a_gated_product_of_ranged_sizes(self):
        def function(xp, x, w):
            return xp.silu(x @ w[0].T) * (x @ w[1].T)

        declared = {"x": ((ROWS, 24), "float32"), "w": ((2, cg.Dim("n", 1, 70), 24), "float32")}
        model = cg.build(graph_of(lambda **values: function(G, **values), **declared), self.arch, tune=False)
        assert kinds(model) == ["gemm"]
        for rows, n in ((0, 3), (1, 1), (77, 33), (300, 70)):
            arrays = {"x": normal(rows, 24) / 2, "w": normal(2, n, 24) / 2}
            assert_close(model(**arrays)["out"], function(graphs.NUMPY, **wide(arrays)))

    def test_convolutions_with_groups(self):
        def function(xp, x, depthwise, grouped, scale, bias):
            x = xp.conv2d(x, depthwise, padding=1, groups=6) * scale + x
            return xp.relu(xp.conv2d(x, grouped, stride=2, groups=2) + bias)

        shapes = {"x": (2, 9, 8, 6), "depthwise": (6, 3, 3, 1), "grouped": (10, 2, 3, 3), "scale": (6,), "bias": (10,)}
        model = self.run(function, **{name: normal(*shape) / 2 for name, shape in shapes.items()})
        assert kinds(model) == ["conv2d", "conv2d"]

    def test_convolutions_take_their_epilogues_and_share_kernels(self):
        def function(xp, x, stem, first, second, bias):
            x = xp.relu(xp.conv2d(x.transpose(0, 2, 3, 1), stem, stride=2, padding=2) + bias)
            for w in (first, second):
                x = xp.relu(xp.relu(xp.conv2d(x, w, padding=1) + bias) * x)
            return x

        shapes = {"x": (2, 3, 15, 12), "stem": (16, 5, 5, 3), "first": (16, 3, 3, 16), "second": (16, 3, 3, 16)}
        arrays = {name: normal(*shape, dtype="float16", seed=len(name)) / 8 for name, shape in shapes.items()}
        model = self.run(function, **arrays | {"x": arrays["x"] * 8}, bias=normal(16, dtype="float16") / 2)
        assert kinds(model) == ["fused", "conv2d", "conv2d", "conv2d"]
        assert model.steps[2] == model.steps[3]
        assert model.steps[2].summary.endswith("relu(relu(acc + bias) * residual)")

    def test_a_convolution_of_a_ranged_batch(self):
        def function(xp, x, w, gate):
            return xp.conv2d(x[1:], w) * gate[1:]

        images, w = cg.Dim("images", 1, 20), normal(5, 2, 3, 4)
        declared = {"x": ((images, 6, 7, 4), "float32"), "w": w, "gate": ((images, 1, 1, 5), "float32")}
        model = cg.build(graph_of(lambda **values: function(G, **values), **declared), self.arch, tune=False)
        for count in (1, 2, 20):
            arrays = {"x": normal(count, 6, 7, 4), "w": w, "gate": normal(count, 1, 1, 5)}
            assert_close(model(**arrays)["out"], function(graphs.NUMPY, **wide(arrays)))

    def test_any_batch_axes(self):
        def function(xp, a, b, v):
            return {"both": a @ b, "left": a[0, 0] @ b, "vector": a @ v, "dot": v @ v}

        self.run(function, a=normal(2, 1, 5, 8), b=normal(3, 8, 4), v=normal(8))

    def test_int8_products_are_exact(self):
        a, b = ((normal(*shape) * 40).astype(np.int8) for shape in ((33, 64), (24, 64)))
        graph = graph_of(lambda a, b: a @ b.T + 1, a=a, b=b)
        np.testing.assert_array_equal(cg.build(graph, self.arch, tune=False)(a=a, b=b)["out"], a.astype(int) @ b.T + 1)

    def test_repeated_heads_are_read_once(self):
        def function(xp, q, k, v, keep):
            k, v = (xp.broadcast_to(own[:, :, None], (2, 2, 3, 24, 8)).reshape(2, 6, 24, 8) for own in (k, v))
            return xp.softmax(xp.where(keep, q @ k.mT * 0.3, -np.inf), -1) @ v

        q, k, v = (normal(2, heads, 24, 8, dtype="float16", seed=seed) for seed, heads in enumerate((6, 2, 2)))
        assert kinds(self.run(function, q=q, k=k, v=v, keep=np.tri(24, dtype=bool))) == ["fused", "attention"]

    def test_attention_reads_a_stacked_tensor_where_it_lies(self):
        def function(xp, qkv, bias):
            q, k, v = (part.reshape(2, 24, 4, 16).swapaxes(1, 2) for part in xp.split(qkv, 3, -1))
            return (xp.softmax((q * 0.25) @ k.mT + bias, -1) @ v).swapaxes(1, 2).reshape(2, 24, 64)

        model = self.run(function, qkv=normal(2, 24, 192, dtype="float16"), bias=normal(4, 1, 24, dtype="float16"))
        assert (kinds(model), model.workspace_size) == (["attention"], 0)

    @pytest.mark.parametrize(
        "fields",
        [
            {"seq_kv": 50, "kv_heads": 2, "causal": "bottom_right", "window": 9, "kv_lengths": True},
            {"layout": "bhsd", "bias": "bq", "head_dim_v": 8, "scale": -0.3},
            {"layout": "stacked", "kv_heads": 1, "causal": True},
            {"varlen": True, "seq_kv": 30, "bias": "hqk"},
        ],
    )
    def test_attention_as_described(self, fields):
        op = cg.Attention(batch=3, seq_q=20, heads=4, head_dim=16, **fields)
        arrays = {tensor.name: normal(*tensor.shape, dtype="float16", seed=i) for i, tensor in enumerate(op.inputs)}
        arrays |= op.sample_indices(np.random.default_rng(0))
        options = {name: getattr(op, name) for name in ("layout", "causal", "window", "scale", "heads", "kv_heads")}
        options |= {"seq_q": op.seq_q, "seq_kv": op.seq_kv} if op.varlen else {}

        def function(**values):
            main_inputs = [values.pop(name) for name in op.main_inputs]
            return G.attention(*main_inputs, **values, **options)

        graph = graph_of(function, **arrays)
        model, expected = cg.build(graph, self.arch, tune=False), op.reference(**arrays)
        assert kinds(model) == ["attention"]
        assert_close(model(**arrays)["out"][~np.isnan(expected)], expected[~np.isnan(expected)])

    def test_a_call_to_a_function_of_ones_own(self, tmp_path):
        # Another built graph has the signature that a call expects, on either kind of machine.
        name = f"centred_on_{self.arch}"
        inner = cg.build(
            graph_of(lambda x: x - x.mean(0) + x.max(1)[:, None], name, x=((ROWS, 8), "float32")), self.arch
        )
        inner.save(tmp_path)

        def function(x):
            (centred,) = G.call(
                name, [x[:, ::2] * 2], [((ROWS, 8), "float32")], sizes=[ROWS], workspace=inner.workspace_size
            )
            return G.tanh(centred)

        model, x = cg.build(graph_of(function, x=((ROWS, 16), "float32")), self.arch), normal(21, 16)
        assert kinds(model) == ["fused", "call", "fused"] and inner.workspace_size > 0
        with pytest.raises(cg.Error, match=f"calls {name}, which is not defined"):
            model(x=x)
        ctypes.CDLL(str(tmp_path / f"lib{name}.so"), ctypes.RTLD_GLOBAL)
        own = x[:, ::2] * 2
        assert_close(model(x=x)["out"], np.tanh(own - own.mean(0) + own.max(1)[:, None]))
