"""The old home of `layouts.notes`."""

from autotune.patching.layouts import notes

__all__ = ["notes"]
