"""The former home of the `report` command."""

from autotune.cli.commands import report as command


def report(file: str, workload: str | None = None) -> None:
    command.report(file, [workload] if workload else None)
