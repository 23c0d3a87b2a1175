"""What an experiment is given, and what it returns."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from matplotlib.figure import Figure

import eigengossip as eg

Row: TypeAlias = dict[str, Any]


@dataclass(frozen=True)
class Reproduction:
    """One figure or table of the paper, made again.

    Attributes
    ----------
    title
        What was run, and on which data.
    rows
        Every number in the figure, as its CSV file has them.
    findings
        One row for each claim that the numbers test. A number with an error is an `Estimate`.
    notes
        How to read the findings, in sentences for the user.
    """

    title: str
    rows: list[Row]
    findings: list[Row]
    notes: tuple[str, ...]
    figure: Figure


@dataclass(frozen=True)
class Runner:
    """The arguments of `reproduce` that every sweep shares."""

    folder: Path
    quick: bool
    threads: int | None
    progress: Callable[[int, int, str], None]

    def train(
        self, name: str, topologies: list[eg.Gossip], problem: eg.Problem, **settings: Any
    ) -> eg.Sweep:
        """Run a sweep, or what is left of it, and measure where each run ends."""
        out = self.folder / (name.replace(":", "-") + ("-quick" if self.quick else ""))
        return eg.simulate(
            topologies,
            problem,
            evaluations=1,
            threads=self.threads,
            out=out,
            progress=lambda done, total: self.progress(done, total, name),
            **settings,
        )

    def title(self, text: str) -> str:
        """Mark a title if it is of a quick run."""
        return f"Quick trial, not a result. {text}" if self.quick else text
