"""Declares the products of a mixture of experts: `mx.gather_qmm` and `mx.gather_mm`."""
