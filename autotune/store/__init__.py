"""Keeps entries, trials and verdicts on disk, and exports and imports them."""
