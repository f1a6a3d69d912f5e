"""The list of commands.

A command imports what is slow to load (Optuna, SQLAlchemy, mlx-lm) only when it runs.
"""

import typer

from autotune.cli import (
    benchmarking,
    checking,
    exchanging,
    inspecting,
    options,
    reporting,
    running,
    searching,
    serving,
)

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.callback()
def _root(db: options.Database = None) -> None:
    """Find the fastest way to run each matrix product on this machine, and use it from MLX."""


app.command("tune")(searching.tune)
app.command("explain")(inspecting.explain)
app.command("show")(inspecting.show)
app.command("bench")(benchmarking.bench)
app.command("export")(exchanging.export)
app.command("import")(exchanging.import_file)
app.command("revalidate")(checking.revalidate)
app.command("selfcheck")(checking.selfcheck)
app.command("run")(running.run)
app.command("report")(reporting.report)
app.command("serve")(serving.serve)
app.command("pull")(serving.pull)
