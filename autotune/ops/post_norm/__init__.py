"""An RMSNorm whose result is added to the residual stream."""
