"""Keeps each device's export ready, so that many clients cost one reading of the store."""

import hashlib
import threading
import time
from dataclasses import dataclass

from autotune.backends.device import Device
from autotune.store import exchange
from autotune.store.database import Store

# Other programs write to the store too, so a copy is kept for only so long.
_FRESH_SECONDS = 1.0
# A large store may take a tenth of the service's time, and no more.
_KEPT_FOR_BUILDS = 10
_MOST_DEVICES = 64


@dataclass(frozen=True, slots=True)
class CachedExport:
    body: bytes
    tag: str
    version: int
    expires: float


class ExportCache:
    """`version` counts the service's own writes, which therefore show at once."""

    def __init__(self, store: Store) -> None:
        self._store, self._lock = store, threading.Lock()
        self._copies: dict[Device, CachedExport] = {}

    def ready(self, device: Device, version: int) -> CachedExport | None:
        copy = self._copies.get(device)
        fresh = copy and copy.version == version and time.monotonic() < copy.expires
        return copy if fresh else None

    def build(self, device: Device, version: int) -> CachedExport:
        with self._lock:
            if copy := self.ready(device, version):
                return copy
            began = time.monotonic()
            body = exchange.dumps(self._store.all_entries(device)).encode()
            ended = time.monotonic()
            expires = ended + max(_FRESH_SECONDS, _KEPT_FOR_BUILDS * (ended - began))
            if len(self._copies) >= _MOST_DEVICES:
                self._copies.clear()
            tag = f'"{hashlib.sha256(body).hexdigest()[:32]}"'
            copy = self._copies[device] = CachedExport(body, tag, version, expires)
            return copy
