"""Brings a database to the newest format with Alembic."""

import threading

from alembic import command
from alembic.config import Config
from sqlalchemy import Connection

from autotune import locations

# Alembic keeps the running migration in module-level state.
_RUNNING = threading.Lock()


def configuration() -> Config:
    config = Config()
    config.set_main_option("script_location", str(locations.DB / "migrations").replace("%", "%%"))
    return config


def upgrade(connection: Connection) -> None:
    """Migrate within the caller's transaction, so that a killed process leaves no half."""
    config = configuration()
    config.attributes["connection"] = connection
    with _RUNNING:
        command.upgrade(config, "head")
