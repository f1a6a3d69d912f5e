"""The mixer of a gated delta layer, from its convolution to its gated norm."""
