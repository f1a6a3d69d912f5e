"""Rewrites in plain MLX operations, for every device."""
