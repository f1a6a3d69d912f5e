"""The mlx-autotune command."""
