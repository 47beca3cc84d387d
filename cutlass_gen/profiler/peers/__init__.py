"""How PyTorch and its libraries compute each family, and a fair way to time a kernel beside them. It needs PyTorch."""
