"""The `export` and `import` commands."""

from typing import Annotated

import typer

from autotune.cli import options, output

File = Annotated[str, typer.Argument(metavar="FILE")]


def export(
    file: File,
    format: Annotated[
        str | None, typer.Option(help="json, csv or t4. Default: by the file's ending.")
    ] = None,
    trials: Annotated[bool, typer.Option(help="Put the trials in a JSON export too.")] = True,
    db: options.Database = None,
) -> None:
    """Write the results to FILE: .json to import elsewhere, .csv to read, .t4.json for trials."""
    from autotune.store import exports
    from autotune.store.database import open_store

    with open_store(create=False) as store:
        output.note_if_missing(store.path)
        count = exports.export(store, file, format=format, trials=trials)
    print(f"Wrote {count} entries to {file}")


def import_file(file: File, db: options.Database = None) -> None:
    """Merge a JSON export. Entries for this device are verified first, and only then dispatch."""
    from autotune.measure import harness
    from autotune.measure.session import Session
    from autotune.search import importing
    from autotune.store.database import open_store
    from autotune.store.imports import read_export

    incoming = read_export(file)
    with (
        open_store() as store,
        output.progress_bar() as progress,
        Session(harness.for_backend(), progress) as session,
    ):
        result = importing.adopt(session, store, incoming)
    for line in result.refused:
        output.tell(line)
    print(result)
