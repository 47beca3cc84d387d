"""What a mixture of experts and quantised layers are made of, in graphs. These run on the CPU and on the GPU."""

import dataclasses
import operator

import ml_dtypes
import numpy as np
import pytest

import cutlass_gen as cg
from cutlass_gen import graph as G
from examples import mixture_of_experts
from tests.gpu import harness
from tests.graph_cases import ROWS, Cases, assert_close, graph_of, kinds, normal, wide
from tests.graphs import rms_norm, softmax

FLOAT8 = ml_dtypes.float8_e4m3fn
LENGTH = cg.Dim("length", 40, 100_000)


def with_ties(*shape, dtype="float32"):
    values = (normal(*shape) * 8).round()
    if np.dtype(dtype).kind in "iub":
        return values.astype(np.int64).astype(dtype)
    special = np.random.default_rng(0).choice([np.nan, np.inf, -np.inf, -0.0], shape)
    return np.where(normal(*shape, seed=1) > 1.7, special, values).astype(dtype)


def order_of(x, axis, descending):
    """NumPy puts NaN last. Turning the row round twice keeps equal values in their order."""
    x = wide({"x": x})["x"]
    if not descending:
        return np.argsort(x, axis, kind="stable")
    return x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, kind="stable"), axis)


def silu(x):
    return x / (1 + np.exp(-x))


class Built(Cases):
    def build(self, function, **inputs):
        return cg.build(graph_of(function, **inputs), self.arch, tune=False)


class Order(Built):
    @pytest.mark.parametrize("dtype", ["int8", "int32", "int64"])
    def test_whole_number_operators_are_numpys_and_never_trap(self, dtype):
        limits = np.iinfo(dtype)
        values = np.array([0, 1, -1, 2, -2, 7, -7, 8, 31, 32, 63, 64, 100, limits.min, limits.max], dtype)
        names = ("floordiv", "mod", "lshift", "rshift", "and_", "or_", "xor")

        def function(x, y):
            return {f"{name}1": getattr(operator, name)(x, y) for name in names} | {
                "inverted": ~x,
                "mixed": 100 % x // 3,
            }

        arrays = dict(zip("xy", map(np.ascontiguousarray, np.meshgrid(values, values)), strict=True))
        with np.errstate(all="ignore"):
            expected = function(**arrays)
        for name, found in self.build(function, **arrays)(**arrays).items():
            np.testing.assert_array_equal(found, expected[name], name, strict=True)

    @pytest.mark.parametrize(
        ("shape", "count", "axis", "dtype"),
        [
            ((300, 128), 8, -1, "float32"),
            ((5, 7), 7, 1, "float16"),
            ((2, 50_000), 16, 1, "bfloat16"),
            ((60, 3, 5), 1, 0, "int32"),
            ((3, 700), 50, 1, "float32"),
            ((4, 90), 3, 1, "int64"),
            ((2, 1), 1, 1, "int8"),
        ],
    )
    def test_topk_puts_nan_first_and_the_lower_index_before_its_equals(self, shape, count, axis, dtype):
        def function(x):
            ends = {"top": G.topk(x, count, axis), "bottom": G.topk(x, count, axis, largest=False)}
            return {f"{end}_{part}": value for end, own in ends.items() for part, value in own._asdict().items()}

        x = with_ties(*shape, dtype=dtype)
        found = self.build(function, x=x)(x=x)
        for end in ("top", "bottom"):
            expected = order_of(x, axis, descending=end == "top").take(range(count), axis)
            np.testing.assert_array_equal(found[f"{end}_indices"], expected, strict=True)
            np.testing.assert_array_equal(
                found[f"{end}_values"].astype(float), np.take_along_axis(x, expected, axis).astype(float)
            )

    def test_topk_joins_the_kernel_of_a_softmax_over_a_ranged_row(self):
        model = self.build(lambda x: G.topk(G.softmax(x), 5)._asdict(), x=((ROWS, LENGTH), "float32"))
        assert kinds(model) == ["fused"]
        for x in (normal(0, 50), normal(9, 40), normal(3, 5003)):
            found, expected = model(x=x), np.argsort(-x)[:, :5]
            np.testing.assert_array_equal(found["indices"], expected)
            assert_close(found["values"], np.take_along_axis(softmax(x, 1), expected, 1))

    @pytest.mark.parametrize("dtype", ["float16", "int64"])
    def test_argsort_is_stable_at_any_length(self, dtype):
        def function(x):
            return {"up": G.argsort(x), "down": x.argsort(descending=True), "across": G.argsort(x[:, :40], 0)}

        model = self.build(function, x=((cg.Dim("rows", 0, 30), LENGTH), dtype))
        for shape in ((0, 40), (30, 41), (3, 512), (2, 2048), (3, 2049), (2, 32768), (2, 70_001)):
            x = with_ties(*shape, dtype=dtype)
            found = model(x=x)
            np.testing.assert_array_equal(found["up"], order_of(x, 1, False))
            np.testing.assert_array_equal(found["down"], order_of(x, 1, True))
            np.testing.assert_array_equal(found["across"], order_of(x[:, :40], 0, False))

    @pytest.mark.parametrize("length", [cg.Dim("length", 0, 40_000), 24, 1000])
    def test_small_keys_are_sorted_and_counted_in_one_launch(self, length):
        def function(xp, x, **stable):
            keys = x % 37
            order = xp.argsort(keys, **stable)
            starts = (keys < xp.arange(38)[:, None]).sum(1)
            return {
                "order": order,
                "thirds": (order // 3).astype("int32"),
                "ranks": xp.argsort(order),
                "starts": starts,
            }

        model = self.build(lambda x: function(G, x), x=((length,), "int32"))
        assert kinds(model) == ["fused"]
        for count in (length,) if isinstance(length, int) else (0, 1, 257, 33_000):
            x = (normal(count) * 20).astype(np.int32)
            for name, found in model(x=x).items():
                np.testing.assert_array_equal(found, function(np, x, kind="stable")[name], name, strict=True)

    @pytest.mark.parametrize(("keys", "steps"), [(5, ["fused"]), (1000, ["fused", "argsort"])])
    def test_a_long_list_is_counted_only_if_it_has_few_keys(self, keys, steps):
        x = (normal(2**19) * 1000).astype(np.int32)
        model = self.build(lambda x: G.argsort(x % keys), x=x)
        assert kinds(model) == steps
        assert model.workspace_size <= 32 * len(x)
        np.testing.assert_array_equal(model(x=x)["out"], np.argsort(x % keys, kind="stable"))

    def test_a_divisor_that_wraps_round_bounds_no_keys(self):
        length = cg.Dim("length", 1, 300)
        model = self.build(lambda x: G.argsort(x % length), x=((length,), "int8"))
        x = (normal(200) * 30).astype(np.int8)
        keys = self.build(lambda x: x % length, x=((length,), "int8"))(x=x)["out"]
        np.testing.assert_array_equal(model(x=x)["out"], np.argsort(keys, kind="stable"))

    @pytest.mark.parametrize("shape", [(70, 5), (300, 64), (3, 1000), (2, 9000), (2000, 3, 24)])
    def test_running_sums_along_any_axis(self, shape):
        def function(xp, x, y):
            return {
                "rows": xp.cumsum(x, -1) / 16,
                "down": (x > 0).cumsum(0),
                "flat": xp.cumsum(y),
                "twice": y.cumsum(-1).cumsum(-1),
            }

        self.run(function, x=normal(*shape), y=with_ties(*shape, dtype="int32"))

    def test_running_sums_join_the_reductions_around_them(self):
        def function(xp, x):
            mass = xp.softmax(x, -1).cumsum(-1)
            return {"mass": mass, "centred": mass - mass.mean(-1, keepdims=True)}

        model = self.build(lambda x: function(G, x), x=((ROWS, LENGTH), "float32"))
        assert kinds(model) == ["fused"]
        for x in (normal(7, 40), normal(2, 3001)):
            mass = softmax(x.astype(float), -1).cumsum(-1)
            assert_close(model(x=x)["centred"], mass - mass.mean(-1, keepdims=True))

    def test_take_along_axis_broadcasts_and_gives_zeros_outside(self):
        x, indices = normal(4, 6, 5), np.random.default_rng(0).integers(-8, 8, (1, 9, 5))
        found = self.build(lambda x, i: G.take_along_axis(x, i, 1), x=x, i=indices)(x=x, i=indices)["out"]
        is_inside = (indices >= -6) & (indices < 6)
        np.testing.assert_array_equal(found, np.take_along_axis(x, indices * is_inside, 1) * is_inside)


class Quantised(Built):
    @pytest.mark.parametrize("scaling", ["row", "block"])
    @pytest.mark.parametrize("width", [128, 384, 4096, 200])
    def test_a_norm_quantises_its_own_result(self, scaling, width):
        def function(x, residual):
            total = x + residual
            return dict(zip(("values", "scales"), G.quantize(G.rms_norm(total, eps=1e-6), scaling), strict=True)) | {
                "total": total
            }

        model = self.build(function, x=((ROWS, width), "float32"), residual=((ROWS, width), "float16"))
        assert kinds(model) == ["fused"] or (scaling, width) == ("block", 200)
        x, residual = normal(37, width) * 4.0 ** (np.arange(width) // 128 % 3), normal(37, width, dtype="float16")
        x[3, :128] = residual[3, :128] = 0
        found, exact = model(x=x.astype(np.float32), residual=residual), rms_norm(x + residual, 1e-6)
        size = 128 if scaling == "block" else width
        largest = np.maximum.reduceat(np.abs(exact), range(0, width, size), 1)
        np.testing.assert_allclose(found["scales"], largest / 448, 1e-5, 1e-37)
        scales = found["scales"].repeat(size, 1)[:, :width]
        assert found["values"].dtype == FLOAT8
        assert (
            np.abs(found["values"].astype(float) * scales - exact) <= np.abs(exact) * 0.0626 + scales * 2**-10
        ).all()

    def test_float8_products_take_row_scales_as_an_epilogue(self):
        def function(x, w, w_scale):
            values, scales = G.quantize(x)
            return {"y": (values @ w.T) * scales * w_scale, "values": values, "scales": scales}

        arrays = {"x": normal(20, 160, dtype="float16"), "w": normal(48, 160, dtype=FLOAT8), "w_scale": normal(48) / 64}
        found = wide((model := self.build(function, **arrays))(**arrays))
        assert kinds(model) == ["fused", "gemm"]
        assert_close(
            found["y"], found["values"] @ arrays["w"].astype(float).T * found["scales"] * arrays["w_scale"], 5e-3
        )

    @pytest.mark.parametrize(
        "op",
        [
            cg.Gemm(m=6, n=200, k=256, b_dtype="int4", group_size=64, zero_points=True, gated=True),
            cg.Gemm(m=70, n=37, k=72, b_dtype="int4", group_size=72, dtype="bfloat16", epilogue="bias"),
            cg.Gemm(m=30, n=200, k=336, dtype="float8_e4m3", scaling="block", gated=True),
            cg.GemmGrouped(groups=5, m=90, n=40, k=64, epilogue="bias"),
            cg.GemmGrouped(groups=3, m=50, n=136, k=272, dtype="float8_e4m3", scaling="block", gated=True, gather=True),
            cg.GemmGrouped(groups=4, m=40, n=24, k=128, b_dtype="int4", gated=True, gather=True),
        ],
        ids=lambda op: op.summary,
    )
    def test_a_product_as_described_is_one_launch(self, op):
        def function(a, b, a_index=None, **others):
            if a_index is not None:
                a, others = a[a_index], others | {name: others[name][a_index] for name in others.keys() & {"a_scale"}}
            product = G.gemm(a, b, **others)
            gate, up = G.split(product, 2, -1) if op.gated else (product, None)
            return G.silu(gate) * up if op.gated else product

        arrays = harness.random_arguments(op)
        model = self.build(function, **arrays)
        assert kinds(model) == [op.kind]
        harness.assert_close(op, model(**arrays)["out"], arrays)

    @pytest.mark.parametrize("gated", [True, False])
    @pytest.mark.parametrize(
        "op",
        [
            cg.Gemm(m=6, n=128, k=256, b_dtype="int4", group_size=64, zero_points=True),
            cg.Gemm(m=30, n=256, k=336, dtype="float8_e4m3", scaling="block"),
            cg.GemmGrouped(groups=4, m=40, n=32, k=128, b_dtype="int4"),
        ],
        ids=lambda op: op.summary,
    )
    def test_described_products_of_one_input_are_joined_at_the_build(self, op, gated):
        op = dataclasses.replace(op, gated=True, epilogue="silu(gate) * up") if gated else op
        arrays, g = harness.random_arguments(op), G.Graph("joined")
        axes = {"b": -2, "b_scale": -2 if "a_scale" in arrays else -1, "b_zero": -1}
        weights = {name: np.split(arrays[name], 2, axis) for name, axis in axes.items() if name in arrays}
        given = {name: own for name, own in arrays.items() if name not in weights}
        shared = {name: g.input(name, own.shape, own.dtype) for name, own in given.items()}
        first, second = (
            G.gemm(**shared, **{name: g.weight(f"{name}{half}", own[half]) for name, own in weights.items()})
            for half in range(2)
        )
        g.output("out", G.silu(first) * second if gated else G.concatenate([first, second], -1))
        model = cg.build(g, self.arch, tune=False)
        assert len(model.steps) == (1 if gated else 2 - (kinds(model) == ["streamed"]))
        harness.assert_close(op, model(**given)["out"], arrays)

    def test_a_plain_product_takes_any_ranges(self):
        size = cg.Dim("b", 1, 8)
        model = self.build(lambda x, w: G.gemm(x, w), x=((4, 8 * size), "float16"), w=((size + 1, 8 * size), "float16"))
        x, w = normal(4, 24, dtype="float16"), normal(4, 24, dtype="float16", seed=1)
        assert_close(model(x=x, w=w)["out"], x.astype(float) @ w.astype(float).T)

    def test_groups_read_transposed_weights_where_they_lie_and_take_any_index(self):
        arrays = {"x": normal(9, 32, dtype="float16"), "w": normal(2, 32, 24, dtype="float16") / 4}
        arrays |= {"rows": np.array([8, -1, 2**32 + 1, 9, 0]), "offsets": np.array([0, 2, 5], np.int32)}
        model = self.build(lambda x, w, rows, offsets: G.relu(G.gemm(x[rows], w.mT, offsets=offsets)), **arrays)
        assert (kinds(model), model.workspace_size) == (["fused", "gemm_grouped"], 20)
        x, w = arrays["x"].astype(float), arrays["w"].astype(float)
        assert_close(
            model(**arrays)["out"], np.stack([x[8] @ w[0], x[8] @ w[0], *[0 * x[0] @ w[1]] * 2, x[0] @ w[1]]).clip(0)
        )


class Experts(Built):
    SIZES = mixture_of_experts.Sizes(hidden=64, intermediate=40, experts=20, chosen=4)

    def weights(self, sizes):
        shapes = {"router": (), "gate_up": (2 * sizes.intermediate,), "down": (sizes.hidden,)}
        depths = {"router": sizes.hidden, "gate_up": sizes.hidden, "down": sizes.intermediate}
        return {name: normal(sizes.experts, *shapes[name], depths[name], dtype="float16") / 8 for name in shapes}

    @pytest.mark.parametrize("normalised", [True, False])
    def test_the_layer_is_six_launches_and_gives_the_same_bits(self, normalised):
        sizes = dataclasses.replace(self.SIZES, normalised=normalised)
        model = cg.build(mixture_of_experts.layer(sizes, cg.Dim("tokens", 0, 600), "float16"), self.arch, tune=False)
        assert kinds(model) == ["gemm", "fused", "fused", "gemm_grouped", "gemm_grouped", "fused"]
        weights = self.weights(sizes)
        router, gate_up, down = wide(weights).values()
        for tokens in (0, 1, 7, 600):
            x = (normal(tokens, sizes.hidden) * 2).round().astype(np.float16)
            scores, expected = softmax((x @ router.T).astype(np.float16).astype(float), -1), np.zeros(x.shape)
            for token, chosen in enumerate(np.argsort(-scores, kind="stable")[:, : sizes.chosen]):
                shares = scores[token, chosen] / (scores[token, chosen].sum() if normalised else 1)
                for expert, share in zip(chosen, shares, strict=True):
                    gate, up = np.split(gate_up[expert] @ x[token], 2)
                    expected[token] += share * down[expert] @ (silu(gate) * up)
            first, second = (model(x=x, **weights)["y"] for _ in range(2))
            assert_close(first, expected, 1e-2)
            assert first.tobytes() == second.tobytes()

    def test_the_layer_agrees_with_the_block_of_qwen3(self):
        torch = pytest.importorskip("torch")
        qwen = pytest.importorskip("transformers.models.qwen3_moe.modeling_qwen3_moe")
        sizes, fields = self.SIZES, {"norm_topk_prob": True, "experts_implementation": "eager"}
        config = qwen.Qwen3MoeConfig(
            hidden_size=sizes.hidden,
            moe_intermediate_size=sizes.intermediate,
            num_experts=sizes.experts,
            num_experts_per_tok=sizes.chosen,
            **fields,
        )
        block, weights = qwen.Qwen3MoeSparseMoeBlock(config), self.weights(sizes)
        # Small whole numbers give logits that are exact in both types. The fractions leave no ties.
        weights["router"] = np.sign(weights["router"]) / 8
        weights["router"][:, 0] = np.arange(sizes.experts) / 256
        x = normal(50, sizes.hidden).round().clip(-1, 1).astype(np.float16)
        x[:, 0] = 1
        for name, own in mixture_of_experts.weights_of(block.state_dict()).items():
            own.copy_(torch.from_numpy(weights[name]))
        model = cg.build(mixture_of_experts.layer(sizes, len(x), "float16"), self.arch, tune=False)
        assert_close(model(x=x, **weights)["y"], block(torch.from_numpy(x).float()[None])[0].detach().numpy())
