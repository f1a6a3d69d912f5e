"""Attention for a few query rows against a cache of keys and values."""
