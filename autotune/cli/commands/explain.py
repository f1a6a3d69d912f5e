"""The `explain` command."""

from dataclasses import asdict, replace
from typing import Annotated

from typer import Argument, Option

from autotune import backends
from autotune.backends import chips
from autotune.cli import options, output, stored
from autotune.cli.selection import Kind
from autotune.dispatch import explanation


def explain(
    shape: Annotated[str, Argument(metavar="MxNxK")],
    kind: Kind,
    chip: Annotated[
        str | None, Option(help='Give stock MLX\'s kernel on an Apple chip, such as "M2 Pro".')
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Say what would run a problem on this machine, and why."""
    problem, backend = kind.problem(shape), backends.current()
    named = None if chip is None else chips.named(chip)
    choice = stored.dispatch_table(backend).choose(problem)
    if named:
        choice = replace(choice, reason=f"on this machine's {backend.device.name}, {choice.reason}")
    found = explanation.describe(problem, choice, backend, named)
    if as_json:
        output.print_json(asdict(found))
    else:
        print(found)
