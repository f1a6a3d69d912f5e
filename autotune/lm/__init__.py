"""Traces a model's decode step once, and replays it."""
