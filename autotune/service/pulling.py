"""Brings this device's winners from a service or a shared database into the local file."""

from pathlib import Path
from typing import TYPE_CHECKING

from autotune.results import Device
from autotune.service.client import Client
from autotune.store.imports import Export
from autotune.store.location import is_url

if TYPE_CHECKING:
    from autotune.search.adoption import Adoption
    from autotune.search.lab import Progress


def fetch(source: str, device: Device) -> Export:
    if is_url(source) and source.strip().lower().startswith("postgres"):
        from autotune.store.database import open_store

        with open_store(source, create=False) as shared:
            return Export(tuple(shared.winners(device)))
    return Client(source).winners(device)[0] or Export(())


def adopt(file: Path, export: Export, progress: "Progress | None" = None) -> "Adoption":
    """Merge by import's rules. A follower with nothing to merge never loads SQLAlchemy."""
    from autotune.search import adoption, rig
    from autotune.search.lab import Lab, silent
    from autotune.store.database import open_store

    with open_store(file) as store, Lab(rig.for_backend(), progress or silent) as lab:
        return adoption.adopt(lab, store, export)
