"""Families of Metal kernels."""
