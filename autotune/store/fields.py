"""Former names of what is now in codec.py."""

from autotune.ops import registry
from autotune.store.codec import LARGEST_COUNT

__all__ = ["LARGEST_COUNT", "PROBLEM"]

PROBLEM = tuple(registry.from_record(dict.fromkeys("mnk", 1)).to_record())
