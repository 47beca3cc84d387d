"""Random chains of products of few rows with weights. Each layer's reference starts from what the last one gave."""

import random

import ml_dtypes
import numpy as np

import cutlass_gen as cg
from cutlass_gen import graph as G
from tests import graphs
from tests.graph_cases import assert_close, normal, wide

LAYERS, SLOTS = 5, 11


class RandomLayers:
    def __init__(self, seed):
        chance, self.seed = random.Random(seed), seed
        self.dtype = (np.float16, ml_dtypes.bfloat16)[seed % 2]
        most = (1, 8, 3, 1, 2)[seed % 5]
        self.rows = cg.Dim("rows", 0, most) if seed % 3 == 0 else most
        self.row_counts = sorted({0, 1, most - 1, most}) if seed % 3 == 0 else [most]
        self.width = self.first_width = 32 * chance.randint(1, 100)
        self.weights, self.exact, self.layers, self.caches = {}, {}, [], {}
        for index in range(LAYERS):
            self.layers.append(self._layer(index, chance))

    def _weight(self, name, *shape, scale=1):
        self.weights[name] = (normal(*shape, seed=self.seed + 100 * len(self.weights)) * scale).astype(self.dtype)
        return name

    def _product(self, name, n, k, chance):
        """As a function of a, for both the graph and NumPy."""
        if k % 32 or n % 16 or chance.random() < 0.5:
            self._weight(name, n, k, scale=k**-0.5)
            return lambda xp, w, a: a @ w[name].T
        size = chance.choice([own for own in (32, 64, 128, k) if k % own == 0])
        draw, has_zeros = np.random.default_rng([self.seed, n, k]), chance.random() < 0.5
        values, zeros = draw.integers(16, size=(n, k)), draw.integers(16, size=(k // size, n)) if has_zeros else 8
        scales = self.weights[self._weight(f"{name}.b_scale", k // size, n, scale=k**-0.5 / 6)]
        self.weights |= {f"{name}.b": cg.pack_int4(values)} | (
            {f"{name}.b_zero": zeros.astype(self.dtype)} if has_zeros else {}
        )
        zeros, scales = (np.broadcast_to(own, scales.shape).astype(float).repeat(size, 0).T for own in (zeros, scales))
        self.exact[name] = (values - zeros) * scales
        parts = ("b", "b_scale", *["b_zero"] * has_zeros)
        return lambda xp, w, a: G.gemm(a, **{own: w[f"{name}.{own}"] for own in parts}) if xp is G else a @ w[name].T

    def _layer(self, index, chance):
        k, before = self.width, chance.choice(("none", "rms_norm", "rms_norm", "layer_norm", "tanh", "kept"))
        after = chance.choice(("bias", "residual", "gated", "rotated", "rotated", "normalised"))
        head, heads = chance.choice((16, 64, 80, 128)), chance.choice((1, 2, 5, 30))
        self.width = {"residual": k, "bias": chance.randint(1, 600) * 8, "gated": chance.randint(1, 400) * 8}.get(
            after, head * heads
        )
        n = {"gated": 2 * self.width, "rotated": self.width + 2 * head, "normalised": self.width + 2 * head}.get(
            after, self.width
        )
        product, gain = self._product(f"w{index}", n, k, chance), self._weight(f"gain{index}", k)
        bias, angles = self._weight(f"bias{index}", n), self._weight(f"angles{index}", head)
        self.caches |= {f"cache{index}": (SLOTS, 2, head)} if after in ("rotated", "normalised") else {}
        rotation = graphs.rotated_in_pairs if (self.seed + index) % 2 else graphs.rotated

        def layer(xp, w, x, slots, cache):
            norm = getattr(xp, "layer_norm" if before == "layer_norm" else "rms_norm")
            a = x if before == "none" else xp.tanh(x * w[gain]) if before == "tanh" else norm(x, eps=0.5) * w[gain]
            y, results = product(xp, w, a), {f"a{index}": a} if before == "kept" else {}
            if after in ("bias", "residual"):
                return results | {f"y{index}": xp.tanh(y + w[bias]) if after == "bias" else y - x}
            if after == "gated":
                gate, up = xp.split(y, 2, -1)
                return results | {f"y{index}": xp.silu(gate) * up}
            q, rest = (
                own.reshape(x.shape[0], count, head)
                for own, count in zip(xp.split(y, [head * heads], -1), (heads, 2), strict=True)
            )
            q, rest = (xp.rms_norm(own, eps=0.5) if after == "normalised" else own for own in (q, rest))
            q, rest = (rotation(xp, own, xp.cos(w[angles]), xp.sin(w[angles])) for own in (q, rest))
            results[f"cache{index}"] = xp.index_copy(cache, 0, slots, rest)
            return results | {f"y{index}": q.reshape(x.shape[0], head * heads)}

        return layer

    def graph(self):
        g = G.Graph("layers")
        x, slots = g.input("x", (self.rows, self.first_width), self.dtype), g.input("slots", (self.rows,), "int32")
        caches = {name: g.input(name, shape, self.dtype, writable=True) for name, shape in self.caches.items()}
        w = {name: g.weight(name, array) for name, array in self.weights.items()}
        for index, layer in enumerate(self.layers):
            results = layer(G, w, x, slots, caches.get(f"cache{index}"))
            for name, value in results.items():
                g.update(caches[name], value) if name in caches else g.output(name, value)
            x = results[f"y{index}"]
        return g

    def draw(self, rows):
        arrays = {name: normal(*shape, dtype=self.dtype) for name, shape in self.caches.items()}
        slots = np.random.default_rng([self.seed, rows]).integers(-1, SLOTS + 1, rows, dtype=np.int32)
        return arrays | {"x": normal(rows, self.first_width, dtype=self.dtype), "slots": slots}

    def check(self, found, rows):
        given, w = wide(self.draw(rows)), wide(self.weights) | self.exact
        for index, layer in enumerate(self.layers):
            x = found[f"y{index - 1}"].astype(float) if index else given["x"]
            for name, expected in layer(graphs.NUMPY, w, x, given["slots"], given.get(f"cache{index}")).items():
                assert_close(found[name], expected, 1e-2 if self.dtype == np.float16 else 7e-2)
