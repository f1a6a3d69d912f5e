"""A matmul autotuner for MLX."""
