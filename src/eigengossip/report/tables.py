"""A sweep's results as a table for a paper."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from eigengossip.io.display import figure
from eigengossip.io.files import PathLike, write_text
from eigengossip.problems.metrics import NAMES
from eigengossip.report.series import Labelled, scale_of, value_of
from eigengossip.simulation.results import Summary
from eigengossip.simulation.sweep import Sweep
from eigengossip.simulation.targets import COSTS
from eigengossip.simulation.tuning import Difference
from eigengossip.spectral.estimate import half_width

_IN_LATEX = {char: f"\\{char}" for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "\N{PLUS-MINUS SIGN}": r"$\pm$",
    "\N{GREEK SMALL LETTER ALPHA}": r"$\alpha$",
}
_GAINS = "noise_gain", "algorithm_noise_gain"


@dataclass(frozen=True)
class Table:
    """Rows of text, of which the first is the header.

    Attributes
    ----------
    note
        What the numbers are.
    own
        The user's labels, in which ``$...$`` stays mathematics. All other text stays text.
    """

    cells: tuple[tuple[str, ...], ...]
    note: str
    own: tuple[str, ...] = ()

    def markdown(self) -> str:
        """Return it as GitHub's Markdown."""
        escapes = {char: f"\\{char}" for char in "\\|*`[]<>$&~"}
        header, *rows = ("| " + " | ".join(row) + " |" for row in self._escaped(escapes))
        rule = "|---" + "|--:" * (len(self.cells[0]) - 1) + "|"
        return "\n".join([header, rule, *rows, "", self.note.translate(str.maketrans(escapes)), ""])

    def latex(self) -> str:
        """Return a ``tabular`` for the package ``booktabs``, with the note as a comment."""
        header, *rows = (" & ".join(row) + r" \\" for row in self._escaped(_IN_LATEX))
        begin = rf"\begin{{tabular}}{{l{'r' * (len(self.cells[0]) - 1)}}}"
        lines = [begin, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"]
        return "\n".join([f"% {' '.join(self.note.split())}", *lines, ""])

    def save(self, path: PathLike) -> None:
        """Write a ``.md`` or a ``.tex`` file."""
        forms = {".md": self.markdown, ".tex": self.latex}
        if (suffix := Path(path).suffix.lower()) not in forms:
            raise ValueError(f"Cannot tell a table's format from {path}; end it in .md or .tex.")
        write_text(path, forms[suffix]())

    def _escaped(self, escapes: dict[str, str]) -> list[list[str]]:
        maths = [found for label in self.own for found in re.findall(r"\$[^$]+\$", label)]
        pattern = re.compile("|".join([*map(re.escape, maths), "."]))
        return [
            [pattern.sub(lambda it: escapes.get(it[0], it[0]), " ".join(c.split())) for c in row]
            for row in self.cells
        ]

    __str__ = _repr_markdown_ = markdown


def tabulate(
    sweep: Sweep,
    columns: str | Iterable[str] | None = None,
    *,
    across: str | None = None,
    versus: str | None = None,
    labels: Mapping[str, str] | None = None,
) -> Table:
    """Return a table of the summary: means over seeds, with their 95% intervals.

    Parameters
    ----------
    columns
        Metrics, costs of the target, options, ``step_size``, ``bytes_per_round``, ``noise_gain`` or
        ``algorithm_noise_gain``. The default is what was tuned, and all that was measured.
    across
        An option of the grid, ``topology`` or ``algorithm``, whose values get the columns each.
    versus
        As for `Sweep.differences`. Each metric is then followed by its paired difference.
    labels
        Your own words for topologies, algorithms, rows, options and metrics, by our names.
    """
    labelled = Labelled(sweep, labels)
    rows = labelled.rows
    tuned = ["step_size", *sweep.settings.get("tune", ())]
    measured = [*sweep.metrics, *(cost for cost in COSTS if cost in rows[0].extra)]
    if columns is None:
        keys = [*tuned, *(k for k in measured if any(not math.isnan(getattr(r, k)) for r in rows))]
    else:
        listed = columns.split(",") if isinstance(columns, str) else columns
        keys = [labelled.key(it, *measured, *tuned, *_GAINS, "bytes_per_round") for it in listed]
    differences = {
        key: {it.label: it for it in sweep.differences(versus, key)}
        for key in keys
        if versus and key in measured
    }

    series, groups = labelled.arranged(across)
    row_labels = list(dict.fromkeys(each.label for each in series))
    table = [["", *row_labels]]  # column by column
    for (heading, members), key in product(groups, keys):
        by_label = {each.label: each.row for each in members}
        own = [by_label.get(label) for label in row_labels]
        title = labelled.title(key) if len(keys) > 1 or not heading else ""
        header = ", ".join(filter(None, (heading, title)))
        table.append([header, *(_cell(row, key) if row else "" for row in own)])
        if versus and key in differences:
            paired = (_paired(row and differences[key].get(row.label), key) for row in own)
            table.append([f"vs. {labelled.labels.get(versus, versus)}", *paired])

    seeds = " or ".join(map(str, sorted({row.seeds for row in rows})))
    means = f"Means of {seeds} seeds, with 95% intervals (Student's t)."
    note = "One seed." if seeds == "1" else means
    note += f" The target is {sweep.target}." if set(keys) & set(COSTS) else ""
    note += " Seconds are modelled." if COSTS[-1] in keys else ""
    return Table(tuple(zip(*table, strict=True)), note, tuple(labelled.labels.values()))


def _paired(difference: Difference | None, key: str) -> str:
    if difference is None:
        return ""
    scale = scale_of(key)
    return figure(scale * difference.mean, scale * (difference.high - difference.mean))


def _cell(row: Summary, key: str) -> str:
    value = value_of(row, key)
    if row.status != "ok" and key not in (*row.options, *_GAINS):
        return "diverged"
    if not isinstance(value, float):
        return "-" if value is None else str(value)
    if key in COSTS and math.isinf(value):
        return "not reached"
    error = getattr(row, f"{key}_stderr") if key in (*NAMES, *row.extra) else math.nan
    return figure(scale_of(key) * value, scale_of(key) * half_width(error, row.seeds))
