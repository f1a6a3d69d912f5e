"""The `pull` command."""

import os
from typing import Annotated

import typer

from autotune import backends, locations
from autotune.cli import output
from autotune.dispatch.table import local_file
from autotune.errors import AutotuneError
from autotune.locations import is_url


def pull(
    url: Annotated[
        str | None,
        typer.Argument(metavar="[URL]", help="A service or a postgresql:// URL. Default: --db."),
    ] = None,
) -> None:
    """Merge this device's winners from a service or a shared database into the local file."""
    from autotune.service import client

    source = url or locations.database()
    if not (url or is_url(source)):
        raise AutotuneError("name the URL of a service, or of a PostgreSQL database")
    if not is_url(source) and os.path.isfile(source):  # noqa: PTH113 (it never raises)
        raise AutotuneError(f"{source} is a file, and pull takes a URL; `import` merges an export")
    device, file = backends.current().device, local_file()
    incoming = client.fetch(source, device)
    if not incoming.winners:
        print(f"It has no winners for {device}")
        return
    if not file.exists():
        output.note(f"making a new database at {file}")
    with output.progress_bar() as progress:
        result = client.adopt(file, incoming, progress)
    for line in result.refused:
        output.tell(line)
    print(f"{file}: {result}")
