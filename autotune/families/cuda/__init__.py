"""Families of CUDA kernels."""
