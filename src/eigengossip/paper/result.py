"""What an experiment returns."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from matplotlib.figure import Figure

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
    figure: "Figure"
