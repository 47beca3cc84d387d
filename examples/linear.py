"""Tunes a linear layer with a fused ReLU, and calls it on NumPy arrays. PyTorch, CuPy and JAX arrays work alike."""

import numpy as np

import cutlass_gen as cg

kernel = cg.build(cg.Gemm(m=1820, n=768, k=768, epilogue="relu(acc + bias)", name="linear"))
print(kernel)

random = np.random.default_rng(0)
x, weight, bias = (random.normal(size=shape).astype(np.float16) for shape in ((1820, 768), (768, 768), 768))
y = kernel(x, weight, bias=bias)

expected = np.maximum(x.astype(np.float64) @ weight.astype(np.float64).T + bias, 0)
np.testing.assert_allclose(y, expected, rtol=1e-3, atol=1e-3)
print("The result matches NumPy.")
