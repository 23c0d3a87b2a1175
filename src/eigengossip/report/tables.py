"""A sweep's results as a table for a paper."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from eigengossip.io.display import figure
from eigengossip.io.files import PathLike, write_text
from eigengossip.problems.metrics import NAMES
from eigengossip.report.series import PERCENTAGES, Names, panels_of, value_of
from eigengossip.simulation.results import Summary
from eigengossip.simulation.sweep import Sweep
from eigengossip.simulation.targets import COSTS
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
    names, rows = Names(sweep, labels), sweep.summary()
    tuned = ["step_size", *sweep.settings.get("tune", ())]
    measured = [*sweep.metrics, *(cost for cost in COSTS if cost in rows[0].extra)]
    if columns is None:
        keys = [*tuned, *(k for k in measured if any(not math.isnan(getattr(r, k)) for r in rows))]
    else:
        listed = columns.split(",") if isinstance(columns, str) else columns
        keys = [names.key(it, *measured, *tuned, *_GAINS, "bytes_per_round") for it in listed]
    gaps = {
        key: {it.label: it for it in sweep.differences(versus, key)}
        for key in keys
        if versus and key in measured
    }

    across = across and names.key(across, "topology", "algorithm")
    series = names.series(across)
    lines: dict[str, list[str]] = {each.label: [] for each in series}
    header = [""]
    for value, group in panels_of(series, across).items():
        found = {each.label: each.row for each in group}
        for key in keys:
            parts = [names.setting(across, value)] if across else []
            header.append(", ".join(parts + [names.title(key)] * (len(keys) > 1 or not across)))
            header += [f"vs. {(labels or {}).get(str(versus), versus)}"] * (key in gaps)
            for label, line in lines.items():
                row, scale = found.get(label), 100 if key in PERCENTAGES else 1
                line.append(_cell(row, key, scale) if row else "")
                if key in gaps:
                    gap = gaps[key].get(row.label) if row else None
                    line.append(
                        figure(scale * gap.mean, scale * (gap.high - gap.mean)) if gap else ""
                    )
    seeds = " or ".join(map(str, sorted({row.seeds for row in rows})))
    note = (
        "One seed."
        if seeds == "1"
        else f"Means of {seeds} seeds, with 95% intervals (Student's t)."
    )
    note += f" The target is {sweep.target}." if set(keys) & set(COSTS) else ""
    note += " Seconds are modelled." if COSTS[-1] in keys else ""
    cells = (tuple(header), *((label, *line) for label, line in lines.items()))
    return Table(cells, note, tuple((labels or {}).values()))


def _cell(row: Summary, key: str, scale: float) -> str:
    value = value_of(row, key)
    if row.status != "ok" and key not in (*row.options, *_GAINS):
        return "diverged"
    if not isinstance(value, float):
        return "-" if value is None else str(value)
    if key in COSTS and math.isinf(value):
        return "not reached"
    error = getattr(row, f"{key}_stderr") if key in (*NAMES, *row.extra) else math.nan
    return figure(scale * value, scale * half_width(error, row.seeds))
