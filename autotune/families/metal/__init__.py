"""Declares the families of Metal kernels."""
