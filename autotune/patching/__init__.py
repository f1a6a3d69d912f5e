"""Hooks in MLX and its layers, recording, and the start-up hook of `run`."""
