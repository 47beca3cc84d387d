"""Finds the fastest correct configuration of an operation, and remembers it."""
