"""The `export` command."""

from typing import Annotated

import typer

from autotune.cli import options, output, stored


def export(
    file: options.File,
    format: Annotated[
        str | None, typer.Option(help="json, csv or t4. Default: by the file's ending.")
    ] = None,
    trials: Annotated[bool, typer.Option(help="Put the trials in a JSON export too.")] = True,
) -> None:
    """Write the results to FILE: .json to import elsewhere, .csv to read, .t4.json for trials."""
    from autotune.store import exports
    from autotune.store.database import open_store

    with open_store(create=False) as store:
        stored.check_before_writing(store.path, file)
        count = exports.export(store, file, format=format, trials=trials)
    nouns = ("trial",) if exports.format_of(file, format) == "t4" else ("entry", "entries")
    print(f"Wrote {output.counted(count, *nouns)} to {file}")
