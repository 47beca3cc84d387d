"""Explains the results of a search."""
