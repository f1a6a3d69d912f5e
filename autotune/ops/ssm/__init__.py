"""The mixer of a Mamba-2 layer, from its convolution to its gated norm."""
