"""Declares the options that commands share. Those that name problems are in `selection`."""

import os
from typing import Annotated

from typer import Argument, Option


def _use_database(location: str | None) -> str | None:
    """Set the variable, which reaches all of this program and every process that it starts."""
    if location:
        os.environ["MLX_AUTOTUNE_DB"] = location
    return location


Database = Annotated[
    str | None,
    Option(
        "--db",
        callback=_use_database,
        metavar="FILE_OR_URL",
        help="The database. Default: MLX_AUTOTUNE_DB, or one in your data folder.",
    ),
]
Json = Annotated[bool, Option("--json", help="Print data alone, as JSON.")]
Verbose = Annotated[
    bool, Option("--verbose", help="Print when each phase begins, and every result.")
]
File = Annotated[str, Argument(metavar="FILE")]
Shapes = Annotated[list[str] | None, Argument(metavar="[MxNxK]...", show_default=False)]
Workloads = Annotated[
    list[str] | None,
    Option("--workload", metavar="FILE", help="A recording, or a CSV, JSON or TunableOp file."),
]
Models = Annotated[
    list[str] | None,
    Option("--model", metavar="NAME_OR_DIR", help="An mlx-lm model; its weights are not needed."),
]
Fuse = Annotated[bool, Option("--fuse", help="Replay a model's steps, whatever its verdict.")]
