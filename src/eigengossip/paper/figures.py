"""Drawing the experiments from their rows."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from eigengossip.paper.result import Row
from eigengossip.paper.trends import grouped
from eigengossip.report.canvas import add_legend, drawing, look, plain_ticks, shortened

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_PANEL_HEIGHT = 1.85  # inches
_LABELS = {
    "train_loss": "train loss of the mean model",
    "train_loss_change": "its change, seed by seed",
    "test_accuracy": "test accuracy, %",
    "test_accuracy_change": "its change, seed by seed",
    "node_loss": "mean loss of the nodes' models",
}
_BARS = "± standard error", {"linestyle": "", "marker": "|", "markersize": 8, "color": "0.3"}


def gain_and_bound(title: str, rows: list[Row]) -> "Figure":
    """Draw both numbers against the node count, in a panel for each family."""
    families = grouped(rows, "family")
    numbers = {"gap_bound": "(1 \N{MINUS SIGN} p) / p", "noise_gain": "noise gain Q"}
    with _panels(title, 1, len(families)) as (figure, (panels,)):
        for axes, (family, own) in zip(panels, families.items(), strict=True):
            for index, key in enumerate(numbers):
                axes.loglog(_column(own, "nodes"), _column(own, key), **look(index))
            axes.set(title=family, xlabel="nodes")
            plain_ticks(axes.yaxis)
        add_legend(figure, [(label, look(index)) for index, label in enumerate(numbers.values())])
    return figure


def orders(title: str, rows: list[Row]) -> "Figure":
    """Draw each quantity over its printed order. A curve levels off if the order is sharp."""
    with _panels(title, 2, 3) as (figure, grid):
        for panels, (quantity, own) in zip(grid, grouped(rows, "quantity").items(), strict=True):
            for axes, (family, cell) in zip(panels, grouped(own, "family").items(), strict=True):
                ratios, first = _column(cell, "over_printed"), cell[0]
                power, log_power = (round(first[key], 2) + 0.0 for key in ("power", "log_power"))
                fitted = rf"$n^{{{power:.2f}}}\,\log^{{{log_power:.2f}}} n$"
                printed = first["printed"].replace(" log", r"\,log").replace("log", r"\log")
                axes.semilogx(_column(cell, "nodes"), ratios, **look(0))
                axes.set_title(f"{family}: printed ${printed}$\nfitted {fitted}", fontsize=8)
                axes.set_ylim(0, 1.15 * ratios.max())
                axes.ticklabel_format(axis="y", style="plain")
            panels[0].set_ylabel(f"{quantity.replace('-', ' ')} / order")
        for axes in grid[-1]:
            axes.set_xlabel("nodes")
    return figure


def against_gain(title: str, rows: list[Row], metric: str) -> "Figure":
    """Draw a metric, its change from the lowest Q, and the node loss, in a row for each case."""
    cases, keys = grouped(rows, "case"), (metric, f"{metric}_change", "node_loss")
    with _panels(title, len(cases), len(keys)) as (figure, grid):
        for panels, (case, own) in zip(grid, cases.items(), strict=True):
            for axes, key in zip(panels, keys, strict=True):
                for index, series in enumerate(grouped(own, "series").values()):
                    _errorbar(axes, _column(series, "noise_gain"), series, key, look(index))
                plain_ticks(axes.xaxis)
            panels[0].set_ylabel(case)
        for top, bottom, key in zip(grid[0], grid[-1], keys, strict=True):
            top.set_title(_LABELS[key], fontsize=8)
            bottom.set_xlabel("noise gain Q")
        entries = [
            (f"{name}'s gap, p = {series[0]['spectral_gap']:.2g}", look(index))
            for index, (name, series) in enumerate(grouped(rows, "series").items())
        ]
        add_legend(figure, [*entries, _BARS])
    return figure


def against_factor(title: str, rows: list[Row]) -> "Figure":
    """Draw how the losses change as ``Q / p`` grows, in a column for each partition."""
    cases, losses = grouped(rows, "case"), ("train_loss", "node_loss")
    with _panels(title, len(losses), len(cases)) as (figure, grid):
        for panels, loss in zip(grid, losses, strict=True):
            for axes, own in zip(panels, cases.values(), strict=True):
                for index, series in enumerate(grouped(own, "series").values()):
                    worse = _column(series, "noise_gain") / _column(series, "spectral_gap")
                    _errorbar(axes, worse / worse[0], series, f"{loss}_change", look(index))
                plain_ticks(axes.xaxis)
            panels[0].set_ylabel(f"change in {loss.replace('_', ' ')}")
        for top, bottom, case in zip(grid[0], grid[-1], cases, strict=True):
            top.set_title(case, fontsize=8)
            bottom.set_xlabel("factor of growth")
        entries = [(name, look(index)) for index, name in enumerate(grouped(rows, "series"))]
        add_legend(figure, [*entries, _BARS])
    return figure


def against_measures(title: str, rows: list[Row], findings: list[Row]) -> "Figure":
    """Draw both losses against each number of a topology, with their rank correlations."""
    numbers = {"inverse_gap": "1 / p", "noise_gain": "noise gain Q"}
    numbers["algorithm_noise_gain"] = "the algorithm's noise gain"
    rules, metrics = grouped(rows, "outer"), grouped(findings, "metric")
    styles = [look(index) | {"linestyle": ""} for index in range(len(rules))]
    with _panels(title, len(metrics), len(numbers)) as (figure, grid):
        for panels, (metric, found) in zip(grid, metrics.items(), strict=True):
            for axes, key, it in zip(panels, numbers, found, strict=False):
                for own, style in zip(rules.values(), styles, strict=True):
                    _errorbar(axes, _column(own, key), own, metric, style)
                for row in rows:
                    if (name := row["topology"].removesuffix(":16")) in ("star", "ring"):
                        axes.annotate(
                            name, (row[key], row[metric]), (3, 3), textcoords="offset points"
                        )
                if key == "noise_gain":  # which is 0 on the complete graph
                    axes.set_xscale("symlog", linthresh=0.1, linscale=0.3)
                    axes.set_xticks([0, 0.2, 0.5, 1, 2, 5], ["0", "0.2", "0.5", "1", "2", "5"])
                else:
                    plain_ticks(axes.xaxis)
                text = "{correlation:.2f} ({low:.2f} to {high:.2f})".format(**it)
                axes.set_title(f"correlation {text}", fontsize=8)
            panels[0].set_ylabel(metric.replace("_", " "))
        for axes, label in zip(grid[-1], numbers.values(), strict=True):
            axes.set_xlabel(label)
        add_legend(figure, [*zip((f"outer={rule}" for rule in rules), styles, strict=True), _BARS])
    return figure


@contextmanager
def _panels(title: str, rows: int, columns: int) -> Iterator[tuple["Figure", Any]]:
    with drawing(0.45 + _PANEL_HEIGHT * rows, None) as figure:
        figure.suptitle(shortened(title, 115), fontsize=9, parse_math=False)
        yield figure, figure.subplots(rows, columns, squeeze=False)


def _column(rows: list[Row], key: str) -> Any:
    return np.array([row[key] for row in rows], float)


def _errorbar(axes: "Axes", x: Any, rows: list[Row], key: str, style: dict[str, Any]) -> None:
    unit = 100 if key.startswith("test_accuracy") else 1
    y, error = unit * _column(rows, key), unit * _column(rows, f"{key}_stderr")
    axes.errorbar(x, y, error, capsize=2, elinewidth=0.8, **style)
    axes.set_xscale("log")
    axes.ticklabel_format(axis="y", style="plain", useOffset=False)
    if key.endswith("change"):
        axes.axhline(0, color="0.6", linewidth=0.6, zorder=1)
