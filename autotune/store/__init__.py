"""Entries, trials and verdicts on disk, and their export and import."""
