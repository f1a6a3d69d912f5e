"""Puts dispatch in the place of MLX's functions, records calls, and serves `run` in a program."""
