"""The commands that share results between machines: `export`, `import`, `pull` and `serve`."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from autotune import backends, locations
from autotune.cli import options, output, stored
from autotune.dispatch.table import local_file
from autotune.errors import AutotuneError
from autotune.locations import is_url
from autotune.store import exchange


def export(
    file: options.File,
    format: Annotated[
        str | None, Option(help="json, csv or t4. Default: by the file's ending.")
    ] = None,
    trials: Annotated[bool, Option(help="Put the trials in a JSON export too.")] = True,
) -> None:
    """Write the results to FILE: .json to import elsewhere, .csv to read, .t4.json for trials."""
    from autotune.store import exports
    from autotune.store.database import open_store

    with open_store(create=False) as store:
        stored.check_before_writing(store.path, file)
        count = exports.export(store, file, format=format, trials=trials)
    nouns = ("trial",) if exports.format_of(file, format) == "t4" else ("entry", "entries")
    print(f"Wrote {output.counted(count, *nouns)} to {file}")


def import_(file: options.File) -> None:
    """Merge a JSON export. Entries for this device are verified first, and only then dispatch."""
    print(_adopt(None, exchange.read_export(file)))


def pull(
    url: Annotated[
        str | None,
        Argument(metavar="[URL]", help="A service or a postgresql:// URL. Default: --db."),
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
    print(f"{file}: {_adopt(file, incoming)}")


def serve(
    host: Annotated[
        str, Option(help="Any but a loopback address needs MLX_AUTOTUNE_TOKEN.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free one.")] = 8642,
) -> None:
    """Tune the workloads that clients submit over HTTP, share the winners, and show the report."""
    from autotune.service import server

    server.serve(host, port, output.tell)


def _adopt(file: Path | None, incoming: exchange.Export) -> str:
    """Merge results into a database, name those that fail their check, and sum up."""
    from autotune.search.importing import adopt_into

    with output.progress_bar() as progress:
        result = adopt_into(file, incoming, progress)
    for line in result.refused:
        output.tell(line)
    return str(result)
