"""The table from ATen's operators to graph functions. PyTorch's decompositions reduce the others to these."""

from cutlass_gen.torch.aten import attention, elementwise, images, moves, products, reductions  # noqa: F401
