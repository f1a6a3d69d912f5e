"""Former names of what is now in exchange.py."""

from autotune.store.exchange import FORMAT, MOST_BYTES, VERSION, Export, loads, read_export

__all__ = ["FORMAT", "MOST_BYTES", "VERSION", "Export", "loads", "read_export"]
