"""The report: one self-contained page of a store's results."""
