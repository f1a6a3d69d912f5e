"""Declares the families of CUDA kernels."""
