"""The command line. A command parses, calls the library and prints."""

import sys
import warnings
from importlib import import_module
from typing import Annotated

import typer

from eigengossip.cli.output import notice
from eigengossip.version import __version__

#: The module of each command. It is imported only if that command runs, or all are listed.
_MODULES = {
    "plan": "plan",
    "analyze": "analyze",
    "simulate": "simulate",
    "train": "ranks",
    "probe": "ranks",
    "key": "ranks",
    "status": "operation",
    "merge": "operation",
    "bounds": "bounds",
    "forecast": "forecast",
    "export": "export",
    "reproduce": "reproduce",
    "launch": "ranks",
    "design": "design",
}
_DESIGNS = "weights", "graph", "front", "links", "schedule", "periodic"


def build_app(first_word: str = "") -> typer.Typer:
    """Return the program, with the commands that a line which starts with this word needs."""
    app = typer.Typer(
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode="markdown",
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_options)
    if first_word != "--version":
        for name in [first_word] if first_word in _MODULES else _MODULES:
            _add_command(app, name)
    return app


def _add_command(app: typer.Typer, name: str) -> None:
    from eigengossip.cli.groups import with_groups

    module = import_module(f"{__name__}.{_MODULES[name]}")
    if name == "design":
        app.add_typer(designs := typer.Typer(no_args_is_help=True, help=module.__doc__), name=name)
        for kind in _DESIGNS:
            designs.command(no_args_is_help=True)(with_groups(getattr(module, kind)))
        return
    # The words after the script of `launch` are the script's own.
    settings = {"allow_interspersed_args": name != "launch"}
    add = app.command(no_args_is_help=name not in ("probe", "key"), context_settings=settings)
    add(with_groups(getattr(module, name)))


def _print_version(asked: bool) -> None:
    if asked:
        print(f"eigengossip {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """Plan, simulate and run training in which nodes average with their neighbours.

    Example: `eigengossip analyze ring:64 torus:8x8`

    `eigengossip COMMAND --help` has an example of each command.
    """


def main(arguments: list[str] | None = None) -> None:
    """Run a command. Bad input ends in one line on standard error, and the exit status 1."""
    words = sys.argv[1:] if arguments is None else arguments
    app = build_app(words[0] if words else "")
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: notice(str(message))
        try:
            app(arguments, prog_name="eigengossip")
        except (ValueError, OSError, MemoryError, ImportError) as error:
            notice(str(error) or "Memory ran out; use a smaller job.", "Error")
            sys.exit(1)
