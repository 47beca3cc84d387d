"""Benchmarks. The search engine itself is cutlass_gen.profiler."""
