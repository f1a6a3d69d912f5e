"""Builds the command line from the commands, and adds the options that all of them have."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import is_dataclass
from importlib import import_module
from typing import Annotated, Any

import typer

from autotune import __version__
from autotune.cli import options

# A command is in the module of its own name, unless another is given.
_COMMANDS = (
    *("tune", "explain", "show", "bench", "sharing.export", "sharing.import_", "revalidate"),
    *("selfcheck", "run", "report", "sharing.serve", "sharing.pull", "forget"),
)
_KEYWORD = inspect.Parameter.KEYWORD_ONLY
_DATABASE = inspect.Parameter("db", _KEYWORD, default=None, annotation=options.Database)

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"mlx-autotune {__version__}")
        raise typer.Exit


_VERSION = typer.Option("--version", callback=_print_version, help="Print the version.")


@app.callback()
def _root(db: options.Database = None, version: Annotated[bool, _VERSION] = False) -> None:
    """Find the fastest kernels for a model on this machine, and use them from MLX."""


def _parameters(function: Callable[..., Any]) -> Iterator[inspect.Parameter]:
    """Yield a command's parameters, with the fields of each dataclass in its place."""
    for parameter in inspect.signature(function).parameters.values():
        if is_dataclass(parameter.annotation) and isinstance(parameter.annotation, type):
            yield from _parameters(parameter.annotation)
        else:
            yield parameter.replace(kind=_KEYWORD)


def _call(function: Callable[..., Any], values: dict[str, Any]) -> Any:
    arguments = {
        name: values[name] if name in values else _call(parameter.annotation, values)
        for name, parameter in inspect.signature(function).parameters.items()
    }
    return function(**arguments)


def _add(place: str) -> None:
    module, _, name = place.rpartition(".")
    function = getattr(import_module(f"autotune.cli.commands.{module or name}"), name)
    parameters = [*_parameters(function), _DATABASE]

    def command(**values: Any) -> None:
        _call(function, values)

    command.__dict__["__signature__"] = inspect.Signature(parameters)
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    app.command(name.rstrip("_"), help=function.__doc__)(command)


for _place in _COMMANDS:
    _add(_place)
