"""Builds the command line from the commands, and adds the options that all of them have."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import is_dataclass
from importlib import import_module
from keyword import iskeyword
from typing import Annotated, Any

import typer

from autotune import __version__
from autotune.cli import options

COMMANDS = (
    *("tune", "explain", "show", "bench", "export", "import", "revalidate"),
    *("selfcheck", "run", "report", "serve", "pull", "forget"),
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


def _add(name: str) -> None:
    own_name = name + "_" * iskeyword(name)
    function = getattr(import_module(f"autotune.cli.commands.{own_name}"), own_name)
    parameters = [*_parameters(function), _DATABASE]

    def command(**values: Any) -> None:
        _call(function, values)

    command.__dict__["__signature__"] = inspect.Signature(parameters)
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    app.command(name, help=function.__doc__)(command)


for _name in COMMANDS:
    _add(_name)
