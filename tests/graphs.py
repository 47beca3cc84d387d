"""Random graphs, each a list of steps that runs on the package or, as the reference, on NumPy in float64."""

import math
import random
import types

import numpy as np

import cutlass_gen as cg
from cutlass_gen import graph as G
from cutlass_gen.core.sizes import bounds, evaluate

M, N = cg.Dim("m", 2, 40), cg.Dim("n", 1, 9)
EXTENTS = (1, 2, 3, 4, 5, 8, 8, 16, 24, 64, M, M, N, M - 1, 8 * N)
MOST_ELEMENTS = 400_000
erf = np.vectorize(math.erf, otypes=[float])


def softmax(x, axis):
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def rms_norm(x, eps):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps)


def layer_norm(x, eps):
    return rms_norm(x - x.mean(-1, keepdims=True), eps)


def take(x, indices, axis):
    """Zeros for the indices that NumPy would refuse."""
    padded = np.pad(x, [(0, int(own == axis)) for own in range(x.ndim)])
    extent = x.shape[axis]
    return padded.take(np.where((indices >= -extent) & (indices < extent), indices % extent, extent), axis)


def conv2d(x, w, stride=1, padding=0, groups=1):
    if groups > 1:
        parts = zip(np.split(x, groups, -1), np.split(w, groups), strict=True)
        return np.concatenate([conv2d(*part, stride, padding) for part in parts], -1)
    padded = np.pad(x, [(0, 0), (padding, padding), (padding, padding), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, w.shape[1:3], (1, 2))[:, ::stride, ::stride]
    return np.einsum("npqcrs,orsc->npqo", windows, w)


def index_copy(x, dim, index, source):
    result = x.copy()
    for place, slot in enumerate(index):
        if 0 <= slot < x.shape[dim]:
            result.swapaxes(0, dim)[slot] = source.swapaxes(0, dim)[place]
    return result


def rotated(xp, x, cos, sin):
    first, second = xp.split(x, 2, -1)
    return x * cos + xp.concatenate([-second, first], -1) * sin


def rotated_in_pairs(xp, x, cos, sin):
    return x * cos + xp.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape) * sin


OWN_FORMS = {"softmax": softmax, "rms_norm": rms_norm, "layer_norm": layer_norm, "take": take, "erf": erf}
OWN_FORMS |= {"conv2d": conv2d, "relu": lambda x: np.maximum(x, 0), "gelu": lambda x: x * (1 + erf(x / 2**0.5)) / 2}
OWN_FORMS |= {"silu": lambda x: x / (1 + np.exp(-x)), "index_copy": index_copy}
NUMPY = types.SimpleNamespace(**{**vars(np), **OWN_FORMS})


class RandomGraph:
    """Values stay near 1, so that one tolerance suits them all. Only float32 graphs have steps with jumps."""

    def __init__(self, seed, dtype="float32", steps=24, products=True):
        self.chance, self.dtype, self.graph = random.Random(seed), dtype, G.Graph(f"random{seed}")
        self.values, self.recipes, self.inputs, self.results = [], [], {}, {}
        self.new_input(self.chance.choices(EXTENTS, k=3))
        makers = [self.unary, self.binary, self.binary, self.move, self.move, self.reduction, self.normalise]
        makers += [self.concatenate, self.take, *[self.jump] * (dtype == "float32")]
        makers += [self.matmul, self.attention] * products
        while len(self.recipes) < steps:
            self.chance.choice(makers)(self.recent())
        self.name_results()

    def name_results(self):
        for index in dict.fromkeys([len(self.values) - 1, *self.chance.sample(range(len(self.values)), 5)]):
            self.results[f"y{index}"] = index
            self.graph.output(f"y{index}", self.values[index])
        for name, target in self.inputs.items():
            alike = [i for i, v in enumerate(self.values) if (v.shape, v.dtype) == (target.shape, target.dtype)]
            if alike and self.chance.random() < 0.4:
                self.results[name] = self.chance.choice(alike)
                self.graph.update(target, self.values[self.results[name]])

    def recent(self):
        return max(0, len(self.values) - 1 - int(self.chance.expovariate(0.7)))

    def declare(self, shape, dtype):
        name = f"x{len(self.inputs)}"
        self.inputs[name] = self.graph.input(name, tuple(shape), dtype, writable=True)
        return name

    def new_input(self, shape):
        name = self.declare(shape, self.dtype)
        self.add(lambda xp, v, inputs, size: inputs[name], most=math.inf)
        return len(self.values) - 1

    def add(self, recipe, most=MOST_ELEMENTS):
        value = recipe(G, self.values, self.inputs, lambda size: size)
        if bounds(math.prod(value.shape))[1] <= most and (value.ndim <= 5 or most == math.inf):
            self.values.append(value)
            self.recipes.append(recipe)

    def alike(self, i):
        """A value that broadcasts to the i-th."""
        shape = self.values[i].shape
        fitting = [
            j
            for j, other in enumerate(self.values)
            if other.ndim <= len(shape)
            and all(a in (1, b) for a, b in zip(other.shape[::-1], shape[::-1], strict=False))
        ]
        if self.chance.random() < 0.6:
            return self.chance.choice(fitting)
        return self.new_input([self.chance.choice((1, n, n)) for n in shape[self.chance.randint(0, len(shape)) :]])

    def axis(self, i):
        return self.chance.choice([*range(self.values[i].ndim), self.values[i].ndim - 1])

    def unary(self, i):
        forms = (
            lambda xp, x: xp.tanh(x),
            lambda xp, x: xp.relu(x) - 0.25,
            lambda xp, x: xp.gelu(x),
            lambda xp, x: x * 0.5 * (1 + xp.erf(x / 2**0.5)),
            lambda xp, x: xp.exp(-abs(x)),
            lambda xp, x: xp.sqrt(x**2 + 1) - xp.sin(x),
            lambda xp, x: 1 - xp.clip(x, -0.5, 0.75),
        )
        form = self.chance.choice(forms)
        self.add(lambda xp, v, inputs, size: form(xp, v[i]))

    def binary(self, i):
        forms = (
            lambda xp, x, y: x + y,
            lambda xp, x, y: y - x * 0.5,
            lambda xp, x, y: x * xp.tanh(y),
            lambda xp, x, y: x / (1 + y * y),
            lambda xp, x, y: xp.maximum(x, y),
        )
        j, form = self.alike(i), self.chance.choice(forms)
        self.add(lambda xp, v, inputs, size: form(xp, v[i], v[j]))

    def jump(self, i):
        # On inputs, which both sides see with the same bits.
        name = self.declare(self.values[i].shape, self.dtype)
        if self.values[i].ndim and self.chance.random() < 0.5:
            axis = self.axis(i)
            self.add(lambda xp, v, x, size: v[i] + xp.sin(x[name].argmax(axis, keepdims=True) * 1.0))
        else:
            self.add(lambda xp, v, x, size: xp.where((x[name] > 0.5) | (x[name] <= -1), v[i], 0.25))

    def move(self, i):
        shape, chance = self.values[i].shape, self.chance
        kind = chance.choice(("transpose", "reshape", "reshape", "slice", "broadcast"))
        if kind == "transpose":
            axes = chance.sample(range(len(shape)), len(shape))
            self.add(lambda xp, v, inputs, size: xp.transpose(v[i], axes))
        elif kind == "reshape":
            factors = [part for n in shape for part in ((2, n // 2) if n in (4, 8, 16, 24, 64, 8 * N) else (n,))]
            factors = chance.sample(factors, len(factors)) if chance.random() < 0.3 else factors
            cuts = sorted(chance.choices(range(len(factors) + 1), k=chance.randint(0, 3)))
            new = [math.prod(factors[a:b]) for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
            self.add(lambda xp, v, inputs, size: xp.reshape(v[i], [size(n) for n in new]))
        elif kind == "slice":
            key = tuple(map(self.subscript, shape))
            self.add(lambda xp, v, inputs, size: v[i][key])
        else:
            new = (chance.choice((1, 3)), *(chance.choice(EXTENTS) if n == 1 else n for n in shape))
            self.add(lambda xp, v, inputs, size: xp.broadcast_to(v[i], [size(n) for n in new]))

    def subscript(self, extent):
        options = [slice(None)] * 3 + [slice(None, None, -1), 0, -1]
        options += [slice(1, None), slice(None, -1)] * (bounds(extent)[0] > 1)
        if isinstance(extent, int):
            options += [slice(None, None, 2), slice(extent // 2, None), slice(-1, None, -3)]
        return self.chance.choice(options)

    def reduction(self, i):
        if rank := self.values[i].ndim:
            axes = self.chance.choice(
                (self.axis(i), tuple(self.chance.sample(range(rank), self.chance.randint(1, rank))))
            )
            name, keepdims = self.chance.choice(("sum", "mean", "max", "min")), self.chance.random() < 0.6

            def recipe(xp, v, inputs, size):
                result = getattr(xp, name)(v[i], axes, keepdims=keepdims)
                return (
                    result / math.prod(np.take(np.array(v[i].shape, object), np.ravel(axes)))
                    if name == "sum"
                    else result
                )

            self.add(recipe)

    def normalise(self, i):
        if self.values[i].ndim:
            axis, name = self.axis(i), self.chance.choice(("softmax", "layer_norm", "rms_norm"))
            options = {"axis": axis} if name == "softmax" else {"eps": 0.5}
            self.add(lambda xp, v, inputs, size: getattr(xp, name)(v[i], **options))

    def concatenate(self, i):
        if shape := self.values[i].shape:
            axis = self.axis(i)
            j = self.new_input([self.chance.choice(EXTENTS[:7]) if own == axis else n for own, n in enumerate(shape)])
            parts = self.chance.choice(([i, j], [j, i], [i, j, i], [i, i]))
            self.add(lambda xp, v, inputs, size: xp.concatenate([v[part] for part in parts], axis))

    def take(self, i):
        if self.values[i].ndim:
            shape = self.chance.choices(EXTENTS, k=self.chance.randint(0, 2))
            axis, name = self.axis(i), self.declare(shape, self.chance.choice(("int32", "int64")))
            self.add(lambda xp, v, inputs, size: xp.take(v[i], inputs[name], axis))

    def matmul(self, i):
        shape, chance = self.values[i].shape, self.chance
        if shape and (depth := bounds(shape[-1])[1]) <= 512:
            batch = [chance.choice((1, n)) for n in shape[:-2]] if chance.random() < 0.4 else []
            is_transposed, width = chance.random() < 0.5, chance.choice(EXTENTS)
            j = self.new_input([*batch, *((width, shape[-1]) if is_transposed else (shape[-1], width))])
            self.add(lambda xp, v, inputs, size: v[i] @ (v[j].mT if is_transposed else v[j]) / depth**0.5)

    def attention(self, i):
        shape = self.values[i].shape
        if len(shape) >= 2 and isinstance(shape[-1], int) and shape[-1] <= 64:
            keys = self.chance.choice(EXTENTS)
            j = self.new_input([*shape[:-2], keys, 2 * shape[-1]])
            bias = self.new_input([self.chance.choice((1, n)) for n in (*shape[:-1], keys)])

            def recipe(xp, v, inputs, size):
                k, value = xp.split(v[j], 2, -1)
                return xp.softmax(v[i] @ k.mT / shape[-1] ** 0.5 + v[bias], -1) @ value

            self.add(recipe)

    def draw(self, sizes):
        random, arrays = np.random.default_rng(0), {}
        for name, value in self.inputs.items():
            shape = [evaluate(extent, sizes) for extent in value.shape]
            drawn = random.integers(-6, 9, shape) if "int" in value.dtype else random.normal(size=shape)
            arrays[name] = np.array(drawn, value.dtype)
        return arrays

    def expected(self, arrays, sizes):
        exact = {name: a.astype(np.int64 if a.dtype.kind == "i" else np.float64) for name, a in arrays.items()}
        values = []
        for recipe in self.recipes:
            values.append(np.asarray(recipe(NUMPY, values, exact, lambda extent: evaluate(extent, sizes))))
        return values

    def check(self, model, sizes):
        arrays, before = self.draw(sizes), self.draw(sizes)
        expected = self.expected(arrays, sizes)
        own_sizes = {name: sizes[name] for name in self.graph._dims}
        found = model(**arrays, **own_sizes) | arrays
        tolerance = {"float32": 2e-4, "float16": 2e-2, "bfloat16": 0.15}[self.dtype]
        for name, index in self.results.items():
            assert found[name].shape == expected[index].shape
            np.testing.assert_allclose(
                found[name].astype(np.float64), expected[index], tolerance, tolerance, err_msg=name
            )
        assert all(np.array_equal(arrays[name], before[name]) for name in arrays if name not in self.results)

    def check_at_several_sizes(self, model):
        for m, n in ((2, 1), (17, 4), (40, 9)):
            self.check(model, {"m": m, "n": n})
