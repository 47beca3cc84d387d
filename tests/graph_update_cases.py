"""Writes to slots, and the other work of a decoding step. These run on the CPU and on the GPU."""

import random

import ml_dtypes
import numpy as np
import pytest

import cutlass_gen as cg
from cutlass_gen import graph as G
from tests import graphs
from tests.graph_cases import Cases, assert_close, generated, graph_of, kinds, normal
from tests.graphs import index_copy, rotated


def updating(function, **inputs):
    """`function` gives the new `cache`, and any outputs by name."""
    g = G.Graph("model")
    described = {key: own if isinstance(own, tuple) else (own.shape, own.dtype) for key, own in inputs.items()}
    values = {key: g.input(key, *own, writable=key == "cache") for key, own in described.items()}
    results = function(G, **values)
    g.update(values["cache"], results.pop("cache"))
    for name, value in results.items():
        g.output(name, value)
    return g


class Updates(Cases):
    def update(self, function, **arrays):
        model = cg.build(updating(function, **arrays), self.arch, tune=False)
        expected = function(graphs.NUMPY, **{name: array.copy() for name, array in arrays.items()})
        found = model(**arrays) | {"cache": arrays["cache"]}
        for name, array in expected.items():
            assert_close(found[name], np.asarray(array).astype(np.float64))
        return model

    @pytest.mark.parametrize(("axis", "dtype"), [(0, "float16"), (1, ml_dtypes.float8_e4m3fn), (-1, "int64")])
    def test_only_slots_within_the_axis_are_written_and_the_last_of_equal_ones_counts(self, axis, dtype):
        cache, slots = (4 * normal(48, 48, 48)).astype(dtype), np.int64([5, -1, 48, 47, 5, 0, 2**40, -(2**63), 5, 0])
        rows = (4 * normal(48, 48, 48, seed=1)).astype(dtype).take(range(10), axis)
        expected = index_copy(cache, axis, slots, rows)
        graph = updating(
            lambda xp, cache, slots, rows: {"cache": xp.index_copy(cache, axis, slots, rows)},
            cache=cache,
            slots=slots,
            rows=rows,
        )
        (model := cg.build(graph, self.arch))(cache, slots, rows)
        assert cache.tobytes() == expected.tobytes() and model.workspace_size <= 256

    def test_many_slots_are_sorted_to_find_the_equal_ones(self):
        slots = np.random.default_rng(0).integers(-50, 3000, 9000, dtype=np.int32)
        model = self.update(
            lambda xp, cache, slots, rows: {"cache": xp.index_copy(cache, 0, slots, rows)},
            cache=normal(2900, 40),
            slots=slots,
            rows=normal(9000, 40),
        )
        assert "argsort" in kinds(model)

    def test_what_reads_the_old_contents_runs_first_and_what_reads_the_new_reads_them_in_place(self):
        def function(xp, cache, slot, row):
            new = xp.index_copy(cache, 0, slot, row + xp.take(cache, slot - 1, 0))
            return {"now": xp.take(new, slot, 0), "cache": new, "old": xp.take(cache, slot, 0), "sum": cache.sum(0)}

        model = self.update(function, cache=normal(500, 64), slot=np.int32([7]), row=normal(1, 64))
        assert model.workspace_size <= 256

    def test_a_tensor_that_is_still_needed_is_copied(self):
        def function(xp, cache, other, slots, rows):
            first, second = (xp.index_copy(cache, 1, slots, rows * factor) for factor in (1, 2))
            swapped = xp.index_copy(cache.T, 0, slots, cache.T[:3]).T
            return {"cache": first, "change": second - cache, "other_too": xp.index_copy(other, 1, slots, rows)} | {
                "swapped": swapped,
                "before": cache,
            }

        other = normal(5, 9, seed=1)
        self.update(function, cache=normal(5, 9), other=other, slots=np.int32([2, 1, 0]), rows=normal(5, 3))
        assert (other == normal(5, 9, seed=1)).all()

    @pytest.mark.parametrize("fuse", [True, False])
    def test_a_value_is_its_own_source_and_an_axis_has_one_slot(self, fuse):
        def function(x, slots, row):
            y = x * 2
            return {"reversed": G.index_copy(y, 0, slots, y), "single": G.index_copy(x[:1], 0, slots[-1:], row)}

        arrays = {"x": normal(300, 8), "slots": np.arange(300, dtype=np.int32)[::-1], "row": normal(1, 8)}
        found = cg.build(graph_of(function, **arrays), self.arch, fuse=fuse)(**arrays)
        assert (found["reversed"] == 2 * arrays["x"][::-1]).all() and (found["single"] == arrays["row"]).all()

    def test_layers_write_into_one_unbounded_pool_and_attend_to_it_there(self):
        pages, tokens = cg.Dim("pages", 1), cg.Dim("tokens", 1, 8)

        def function(xp, cache, table, lengths, slots, x):
            for layer in range(4):
                for half, rows in enumerate((x, 0.5 - x)):
                    places = slots // 16 * 128 + slots % 16 + (32 * layer + 16 * half)
                    cache = G.index_copy(cache.reshape(-1, 2, 64), 0, places, rows).reshape(cache.shape)
                k, v = cache[:, layer, 0], cache[:, layer, 1]
                x = G.attention(x[:, None], k, v, page_table=table, lengths_kv=lengths)[:, 0]
            return {"cache": cache, "y": x}

        types = {"cache": ((pages, 4, 2, 16, 2, 64), "float16"), "table": ((tokens, 2), "int32")}
        types |= {"lengths": ((tokens,), "int32"), "slots": ((tokens,), "int32"), "x": ((tokens, 2, 64), "float16")}
        model = cg.build(updating(function, **types), self.arch, tune=False)
        cache, x = normal(5, 4, 2, 16, 2, 64, dtype="float16"), normal(2, 2, 64, dtype="float16")
        table, lengths, expected, q = np.int32([[3, 1], [4, -1]]), np.int32([19, 6]), cache.astype(float), x
        found = model(cache, table, lengths, np.int32([1 * 16 + 2, 4 * 16 + 5]), x)["y"]
        for layer in range(4):
            expected[[1, 4], layer, :, [2, 5]] = np.stack([q, 0.5 - q], 1)
            seen = [
                np.concatenate(expected[own, layer], 1)[:, :count] for own, count in zip(table, lengths, strict=True)
            ]
            weights = [
                graphs.softmax(np.einsum("hd,khd->hk", own, k) / 8, -1) for own, (k, _) in zip(q, seen, strict=True)
            ]
            q = np.stack([np.einsum("hk,khd->hd", own, v) for own, (_, v) in zip(weights, seen, strict=True)])
        assert_close(found, q, 2e-2)
        assert_close(cache, expected, 2e-2)
        assert len(set(generated(model))) < 8

    @pytest.mark.parametrize("seed", range(12))
    def test_random_reads_and_writes(self, seed):
        def function(xp, cache, other, slots, rows):
            chance, whole, parts = random.Random(seed), [cache, other], [rows]
            for _ in range(10):
                x, part = whole[-1] if chance.random() < 0.6 else chance.choice(whole), chance.choice(parts)
                own, kind = slots[chance.randrange(2)] + chance.randrange(3), chance.randrange(8)
                if kind < 4:
                    whole.append(xp.index_copy(x, 0, own, xp.rms_norm(part, eps=0.5) if kind else part))
                elif kind < 7:
                    parts.append(xp.take(x, own, 0) + part if kind > 4 else x.mean(0) + part)
                else:
                    whole.append(x * 0.5 + chance.choice(whole))
            return {"cache": chance.choice(whole[-2:]), "whole": chance.choice(whole), "part": parts[-1]}

        slots = np.random.default_rng(seed).integers(-2, 12, (2, 6), dtype=np.int32)
        self.update(function, cache=normal(12, 16), other=normal(12, 16, seed=1), slots=slots, rows=normal(6, 16))

    @pytest.mark.parametrize("seed", range(6))
    def test_writes_that_move_up_to_their_products_stay_after_readers_of_the_old_contents(self, seed):
        def function(xp, cache, slots, rows, matrix):
            chance, parts = random.Random(seed), [rows]
            for _ in range(6):
                taken = chance.choice([0, 0, cache[:6], xp.take(cache, slots[0] % 12, 0)])
                parts.append((parts[-1] + taken) @ matrix)
                cache = xp.index_copy(cache, 0, slots[chance.randrange(2)], chance.choice(parts) * 0.5)
            return {"cache": cache, "last": parts[-1]}

        slots = np.random.default_rng(seed).integers(-2, 12, (2, 6), dtype=np.int32)
        matrix = np.eye(16, dtype=np.float32)[np.random.default_rng(seed).permutation(16)]
        model = self.update(function, cache=normal(12, 16), slots=slots, rows=normal(6, 16, seed=1), matrix=matrix)
        assert not any("copy" in step.summary.split("; ") for step in model.steps)

    @pytest.mark.parametrize("seed", range(8))
    def test_slots_of_a_transposed_and_reshaped_tensor_are_written_in_place(self, seed):
        chance, cache = random.Random(seed), normal(6, 4, 10, 16)
        order = [*chance.sample(range(3), 3), 3] if seed % 2 else chance.sample(range(4), 4)
        turned, cut = cache.transpose(order).shape, chance.randint(1, 3)
        shape, axis = (int(np.prod(turned[:cut])), -1), int(seed % 4 == 3)
        rows = cache.reshape(shape).take(range(4), axis) + 9

        def function(xp, cache, slots, rows):
            for layer in range(2):
                written = xp.index_copy(xp.transpose(cache, order).reshape(shape), axis, slots + layer, rows * layer)
                cache = xp.transpose(written.reshape(turned), np.argsort(order).tolist())
            return {"cache": cache}

        model = self.update(function, cache=cache, slots=np.int32([2, -1, 2, 999]), rows=rows)
        assert model.workspace_size <= 256


class Decoding(Cases):
    @pytest.mark.parametrize("spelling", ["rotated", "by halves", "partly"])
    def test_norms_and_rotations_of_queries_and_keys_share_a_launch(self, spelling):
        def function(xp, x, gain, angles):
            def turned(heads):
                y = xp.rms_norm(heads.reshape(x.shape[0], -1, 64), eps=1e-5) * gain
                cos, sin = xp.cos(angles), xp.sin(angles)
                if spelling == "rotated":
                    return rotated(xp, y, cos, sin)
                first, second, *rest = xp.split(y, [32] if spelling == "by halves" else [12, 24], -1)
                cos, sin = (own[..., : first.shape[-1]] for own in (cos, sin))
                return xp.concatenate([first * cos - second * sin, second * cos + first * sin, *rest], -1)

            return {"q": turned(x[:, :256]), "k": turned(x[:, 256:384])}

        model = self.run(function, x=normal(9, 512), gain=normal(64), angles=normal(9, 1, 64))
        assert (kinds(model), len(generated(model)), model.workspace_size) == (["fused"], 2, 0)

    @pytest.mark.parametrize("rows", [1, 3])
    def test_work_after_a_product_of_few_rows_may_be_wider_than_it(self, rows):
        w = normal(128, 64, dtype="float16") / 8
        x, z = normal(rows, 64, dtype="float16"), normal(7, 128, dtype="float16")
        for spelling in (
            lambda xp, y, z: xp.concatenate([z, y], 0),
            lambda xp, y, z: xp.stack([y, z[:rows]], 1),
            lambda xp, y, z: y[:, None] * z,
        ):
            g = G.Graph("wider")
            product = g.input("x", x.shape) @ g.weight("w", w).T
            g.output("out", spelling(G, product, g.input("z", z.shape)))
            model = cg.build(g, self.arch, tune=False)
            assert len(model.steps) == 2
            assert_close(model(x, z)["out"], spelling(np, x.astype(float) @ w.T.astype(float), z))

    def test_the_best_of_a_long_row_is_the_first_and_nan_beats_all(self):
        x = normal(4, 49152)
        x[0, [40000, 5000, 5001]], x[1, [45000, 30000]], x[2] = 9, np.nan, -np.inf
        model = cg.build(graph_of(lambda x: x.argmax(-1), x=x), self.arch)
        assert model(x)["out"].tolist() == [5000, 30000, 0, x[3].argmax()] and len(model.steps) == 2
