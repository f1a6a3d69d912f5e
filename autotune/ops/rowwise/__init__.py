"""A short program of elementwise steps and RMSNorms, over a few rows."""
