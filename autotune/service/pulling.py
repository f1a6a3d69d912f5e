"""Brings this device's winners from a service or a shared database into the local file."""

from pathlib import Path
from typing import TYPE_CHECKING

from autotune.backends.device import Device
from autotune.service.client import Client
from autotune.store.exchange import Export
from autotune.store.location import is_url
from autotune.store.merging import seen_from

if TYPE_CHECKING:
    from autotune.measure.session import Progress
    from autotune.search.importing import Adoption


def fetch(source: str, device: Device) -> Export:
    """Read one entry for each of the device's problems: this environment's, if it has one."""
    if is_url(source) and source.strip().lower().startswith("postgres"):
        from autotune.store.database import open_store

        with open_store(source, create=False) as shared:
            return Export(tuple(shared.entries(device)))
    served = Client(source).winners(device)[0] or Export(())
    return Export(tuple(seen_from(None, served.winners)))


def adopt(file: Path, export: Export, progress: "Progress | None" = None) -> "Adoption":
    """Merge by import's rules. A follower with nothing to merge never loads SQLAlchemy."""
    from autotune.measure import harness
    from autotune.measure.session import Session, silent
    from autotune.search import importing
    from autotune.store.database import open_store

    with open_store(file) as store, Session(harness.for_backend(), progress or silent) as session:
        return importing.adopt(session, store, export)
