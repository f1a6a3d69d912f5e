"""Benchmarks beside stock MLX."""
