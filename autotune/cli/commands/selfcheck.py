"""The `selfcheck` command."""

from dataclasses import asdict

import typer

from autotune import backends
from autotune.cli import options, output


def selfcheck(as_json: options.Json = False) -> None:
    """Compile and verify every family on this device. The table is meant for a bug report."""
    from autotune.measure import harness
    from autotune.measure.session import Session
    from autotune.search import selfcheck as checker

    backend = backends.current()
    with output.progress_bar() as progress, Session(harness.for_backend(), progress) as session:
        checks = [*checker.run(session), checker.replayed_step(session)]
    failed = sum(check.failed for check in checks)
    if as_json:
        machine = {"device": asdict(backend.device), "environment": asdict(backend.environment)}
        output.print_json({**machine, "checks": [asdict(check) for check in checks]})
    else:
        software = (
            f"{name} {value}" for name, value in asdict(backend.environment).items() if value
        )
        print(f"{backend.device}; {', '.join(software)}")
        rows = (
            [
                c.family,
                c.problem,
                c.result,
                c.detail,
                " ".join(f"{k}={v}" for k, v in c.params.items()),
            ]
            for c in checks
        )
        output.print_table(["family", "problem", "result", "detail", "parameters"], rows)
        print(f"{sum(c.result == 'ok' for c in checks)} checks passed, {failed} failed")
    raise typer.Exit(1 if failed else 0)
