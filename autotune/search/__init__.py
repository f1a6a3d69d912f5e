"""Choosing what to try, and confirming the best."""
