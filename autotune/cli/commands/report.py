"""The `report` command."""

from typing import Annotated

from typer import Argument, Option

from autotune import backends
from autotune.cli import stored
from autotune.cli.selection import Kind
from autotune.errors import AutotuneError
from autotune.store import documents


def report(
    file: Annotated[str, Argument(metavar="FILE.html")],
    workload: Annotated[
        list[str] | None, Option(metavar="FILE", help="Estimate the time saved on this workload.")
    ] = None,
    kind: Kind = Kind(),  # noqa: B008 (it is frozen)
) -> None:
    """Write the stored results as one self-contained web page."""
    from autotune.report import web_page
    from autotune.store.database import open_store

    # A slip of the arguments must not put the page in place of a workload or an export.
    if not file.lower().endswith((".html", ".htm")):
        raise AutotuneError(f"the report is a web page: end its name in .html, not {file!r}")
    if kind != Kind() and not workload:
        raise AutotuneError("--bits, --dtype and the like describe a --workload, and none is named")
    calls = kind.read(workload) or None
    with open_store(create=False) as store:
        stored.check_before_writing(store.path, file)
        documents.write_text(file, web_page.render(store, backends.current(), calls))
    print(f"Wrote {file}")
