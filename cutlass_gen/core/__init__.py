"""Plain values that every layer shares: types, tensors, sizes, targets, names, errors and files."""
