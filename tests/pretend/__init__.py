"""Runs the real command line, compilers and processes on a machine without a GPU."""
