"""Times models and kernels beside stock MLX, for `bench` and for the races of `tune --model`."""
