"""The `import` command."""

from autotune.cli import options, output


def import_(file: options.File) -> None:
    """Merge a JSON export. Entries for this device are verified first, and only then dispatch."""
    from autotune.measure import harness
    from autotune.measure.session import Session
    from autotune.search import importing
    from autotune.store.database import open_store
    from autotune.store.exchange import read_export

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
