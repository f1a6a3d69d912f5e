"""Chooses what to try, and confirms the best."""
