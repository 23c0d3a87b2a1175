"""``eigengossip reproduce``."""

from pathlib import Path
from typing import Annotated, Any

import typer

import eigengossip as eg
from eigengossip.cli import groups
from eigengossip.cli.output import (
    INTERRUPTED,
    notice,
    print_json,
    print_table,
    printable,
    progress_bar,
)
from eigengossip.io.display import figure

_running = groups.panel("Running")


def reproduce(
    names: Annotated[
        list[str],
        typer.Argument(
            metavar="NAME",
            help="figure1, figure2, figure3, figure4, table1, table2, converse, language or all; "
            "or the variants figure4-stable, figure2-scaled and figure4-scaled.",
            show_default=False,
        ),
    ],
    *,
    out: Annotated[
        Path, groups.output("A folder for results, from which runs resume.", "--out", "-o")
    ],
    data: Annotated[
        list[str] | None,
        _running(
            "A folder with the data, or with several data sets; may be repeated. What is "
            "missing is downloaded, or replaced by the embedded digits with --quick."
        ),
    ] = None,
    quick: Annotated[bool, _running("A small trial, in under a minute each.", "--quick")] = False,
    threads: Annotated[int | None, _running("Default: every core, or OMP_NUM_THREADS.")] = None,
    as_json: groups.Json = False,
) -> None:
    """Make the paper's figures and tables again, and say what they show.

    Example: `eigengossip reproduce figure1 -o paper`

    In full, all of them take about three hours.
    """
    from eigengossip import paper

    try:
        with progress_bar("Reproducing") as progress:
            settings: dict[str, Any] = {"data": data, "quick": quick, "threads": threads}
            results = paper.reproduce(names, out, **settings, progress=progress)
    except eg.Interrupted:
        notice(f"The finished runs are in {out}. Run the same command to go on.", "Stopped")
        raise typer.Exit(INTERRUPTED) from None

    if as_json:
        print_json(
            [
                {"name": name, "title": it.title, "findings": list(map(_flat, it.findings))}
                for name, it in results.items()
            ]
        )
    else:
        for name, result in results.items():
            print(f"{name}: {printable(result.title)}\n")
            cells = [{k.replace("_", " "): _cell(v) for k, v in f.items()} for f in result.findings]
            words = [isinstance(value, str) for value in result.findings[0].values()]
            print_table(cells, labels=words.index(False))
            print("", *result.notes, "", sep="\n")
    notice(f"{', '.join(results)} as .png, .pdf and .csv in {out}", "Saved")


def _cell(value: Any) -> str:
    if isinstance(value, str):
        return value.replace("_", " ")
    return figure(*value) if isinstance(value, eg.Estimate) else figure(value, digits=5)


def _flat(finding: dict[str, Any]) -> dict[str, Any]:
    estimates = {key: it for key, it in finding.items() if isinstance(it, eg.Estimate)}
    errors = {f"{key}_error": it.error for key, it in estimates.items()}
    return finding | {key: it.value for key, it in estimates.items()} | errors
