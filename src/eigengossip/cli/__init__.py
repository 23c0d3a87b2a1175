"""The command line. A command parses, calls the library and prints."""

import sys
import warnings
from typing import Annotated

import typer

from eigengossip.cli import (
    analyze,
    bounds,
    design,
    export,
    forecast,
    operation,
    plan,
    ranks,
    reproduce,
    simulate,
)
from eigengossip.cli.groups import with_groups
from eigengossip.cli.output import notice
from eigengossip.version import __version__

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    plan.plan,
    analyze.analyze,
    simulate.simulate,
    ranks.train,
    ranks.probe,
    ranks.key,
    operation.status,
    operation.merge,
    bounds.bounds,
    forecast.forecast,
    export.export,
    reproduce.reproduce,
):
    app.command(no_args_is_help=command not in (ranks.probe, ranks.key))(with_groups(command))
# All that follows the script is the script's own.
app.command(no_args_is_help=True, context_settings={"allow_interspersed_args": False})(ranks.launch)

designs = typer.Typer(no_args_is_help=True, help=design.__doc__)
for kind in (
    design.weights,
    design.graph,
    design.front,
    design.links,
    design.schedule,
    design.periodic,
):
    designs.command(no_args_is_help=True)(with_groups(kind))
app.add_typer(designs, name="design")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"eigengossip {__version__}")
        raise typer.Exit


@app.callback()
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
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: notice(str(message))
        try:
            app(arguments, prog_name="eigengossip")
        except (ValueError, OSError, MemoryError, ImportError) as error:
            notice(str(error) or "Memory ran out; use a smaller job.", "Error")
            sys.exit(1)
