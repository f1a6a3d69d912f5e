"""The `serve` command."""

from typing import Annotated

import typer

from autotune.cli import output


def serve(
    host: Annotated[
        str, typer.Option(help="Any but a loopback address needs MLX_AUTOTUNE_TOKEN.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8642,
) -> None:
    """Tune the workloads that clients submit over HTTP, share the winners, and show the report."""
    from autotune.service import server

    server.serve(host, port, output.tell)
