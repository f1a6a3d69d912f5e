"""The `report` command."""

from typing import Annotated

import typer

from autotune import backends
from autotune.cli import options, output
from autotune.errors import AutotuneError
from autotune.store import atomic
from autotune.workloads.files import read_workload


def report(
    file: Annotated[str, typer.Argument(metavar="FILE.html")],
    workload: Annotated[
        str | None, typer.Option(metavar="FILE", help="Estimate the time saved on this workload.")
    ] = None,
    db: options.Database = None,
) -> None:
    """Write the stored results as one self-contained web page."""
    from autotune.report import page
    from autotune.store.database import open_store

    # A slip of the arguments must not put the page in place of a workload or an export.
    if not file.lower().endswith((".html", ".htm")):
        raise AutotuneError(f"the report is a web page: end its name in .html, not {file!r}")
    calls = None if workload is None else read_workload(workload, note=output.note)
    with open_store(create=False) as store:
        output.note_if_missing(store.path)
        atomic.write_text(file, page.render(store, backends.current(), calls))
    print(f"Wrote {file}")
