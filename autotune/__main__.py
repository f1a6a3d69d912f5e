"""`python -m autotune` is the mlx-autotune command."""

from autotune.cli import main

main()
