"""Rotary position embedding of queries and keys together, for replayed steps."""
