"""Results on standard output; notices and progress on standard error. Users' text stays text."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from time import monotonic
from typing import Any

INTERRUPTED = 130  # the exit status after Ctrl-C
_SECONDS_BETWEEN_LINES = 2.0


def printable(text: str) -> str:
    """Spell out control characters, so that a node's name cannot drive the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def notice(text: str, kind: str = "Note") -> None:
    """Tell the user something that is not a result."""
    print(f"{kind}: {printable(text)}", file=sys.stderr)


def print_json(value: Any) -> None:
    """Print strict JSON."""
    from eigengossip.io.files import strict_json

    print(strict_json(value))


def print_table(rows: Sequence[dict[str, str]], labels: int = 1) -> None:
    """Print rows whose first ``labels`` columns are words, in blocks that fit the terminal."""
    from rich.box import SIMPLE_HEAD
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    columns = list(zip(rows[0], *(map(printable, row.values()) for row in rows), strict=True))
    room = console.width if (console := Console()).is_terminal else math.inf
    blocks = [columns[:labels]]  # Each repeats the labels.
    for column in columns[labels:]:
        if len(blocks[-1]) > labels and _width([*blocks[-1], column]) > room:
            blocks.append(columns[:labels])
        blocks[-1].append(column)
    for block in blocks:
        table = Table(box=SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
        for k, column in enumerate(block):
            table.add_column(Text(column[0]), justify="left" if k < labels else "right")
        for line in zip(*(column[1:] for column in block), strict=True):
            table.add_row(*map(Text, line))
        # A number is never cut short: what is still too wide runs over instead.
        Console(width=2 * _width(block) + 2, height=1).print(table)
        if block is not blocks[-1]:
            print()


def _width(columns: list[tuple[str, ...]]) -> int:
    return sum(max(map(len, column)) + 2 for column in columns) - 2


@contextmanager
def progress_bar(task: str) -> Iterator[Callable[..., None]]:
    """Yield ``show(done, total, task=task)``: a bar on a terminal, and lines in a log."""
    if not sys.stderr.isatty():
        last, said = -math.inf, ("", "")

        def log(done: int, total: int, task: str = task) -> None:
            nonlocal last, said
            line = f"{100 * done // total}% of {total:,} rounds", task
            if line != said and (monotonic() - last >= _SECONDS_BETWEEN_LINES or done == total):
                notice(*line)
                last, said = monotonic(), line

        yield log
        return

    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bars:
        bar = bars.add_task("Preparing (the first run compiles the kernel)", total=None)
        yield lambda done, total, task=task: bars.update(
            bar, description=task, completed=done, total=total
        )


@contextmanager
def status_line(first: str) -> Iterator[Callable[[str, str], None]]:
    """Yield ``show(text, activity)``, for one line of a terminal, or now and then for a log."""
    if not sys.stderr.isatty():
        last = monotonic()

        def log(text: str, activity: str) -> None:
            nonlocal last
            if monotonic() - last >= _SECONDS_BETWEEN_LINES:
                notice(text, activity)
                last = monotonic()

        yield log
        return

    from rich.console import Console
    from rich.text import Text

    with Console(stderr=True).status(first) as status:
        yield lambda text, activity: status.update(Text(f"{activity}: {printable(text)}"))
