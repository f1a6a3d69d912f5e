"""Declares dense and quantized products, with what can be fused to them."""
