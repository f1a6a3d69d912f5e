"""Replays a language model's steps: front ends, cache adapters, guards and verdicts."""
