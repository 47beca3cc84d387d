"""Finds nvcc and CUTLASS, and turns source text into cached binaries. Knows no operation."""
