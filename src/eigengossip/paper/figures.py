"""Drawing the experiments from their rows."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import product
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from eigengossip.core.arrays import Array
from eigengossip.paper.experiment import Row
from eigengossip.paper.trends import grouped
from eigengossip.report.canvas import add_legend, drawing, look, plain_ticks, shortened
from eigengossip.report.series import scale_of

_PANEL_HEIGHT = 1.85  # inches
_LABELS = {"train_loss": "train loss of the mean model", "test_accuracy": "test accuracy, %"}
_MEASURES = {
    "inverse_gap": "1 / p",
    "noise_gain": "noise gain Q",
    "algorithm_noise_gain": "the algorithm's noise gain",
}
_BARS = "± standard error", {"linestyle": "", "marker": "|", "markersize": 8, "color": "0.3"}


def gain_and_bound(title: str, rows: list[Row]) -> Figure:
    """Draw both numbers against the node count, in a panel for each family."""
    families = grouped(rows, "family")
    numbers = {"gap_bound": "(1 \N{MINUS SIGN} p) / p", "noise_gain": "noise gain Q"}
    with _grid(title, [""], families, "nodes") as figure:
        for axes, family in zip(figure.axes, families.values(), strict=True):
            for index, key in enumerate(numbers):
                axes.loglog(_column(family, "nodes"), _column(family, key), **look(index))
            plain_ticks(axes.yaxis)
        add_legend(figure, [(label, look(index)) for index, label in enumerate(numbers.values())])
    return figure


def orders(title: str, rows: list[Row]) -> Figure:
    """Draw each quantity over its printed order. A curve levels off if the order is sharp."""
    quantities = grouped(rows, "quantity")
    cells = [cell for own in quantities.values() for cell in grouped(own, "family").values()]
    y_labels = [f"{quantity.replace('-', ' ')} / order" for quantity in quantities]
    with _grid(title, y_labels, grouped(rows, "family"), "nodes") as figure:
        for axes, cell in zip(figure.axes, cells, strict=True):
            ratios, first = _column(cell, "over_printed"), cell[0]
            power, log_power = (round(first[key], 2) + 0.0 for key in ("power", "log_power"))
            fitted = rf"$n^{{{power:.2f}}}\,\log^{{{log_power:.2f}}} n$"
            printed = first["printed"].replace(" log", r"\,log").replace("log", r"\log")
            axes.semilogx(_column(cell, "nodes"), ratios, **look(0))
            axes.set_title(f"{first['family']}: printed ${printed}$\nfitted {fitted}")
            axes.set_ylim(0, 1.15 * ratios.max())
    return figure


def against_gain(title: str, rows: list[Row], metric: str) -> Figure:
    """Draw a metric, its change from the lowest Q, and the node loss, in a row for each case."""
    cases, keys = grouped(rows, "case"), (metric, f"{metric}_change", "node_loss")
    headings = _LABELS[metric], "its change, seed by seed", "mean loss of the nodes' models"
    with _grid(title, cases, headings, "noise gain Q") as figure:
        for axes, (case, key) in zip(figure.axes, product(cases.values(), keys), strict=True):
            for index, series in enumerate(grouped(case, "series").values()):
                _errorbar(axes, _column(series, "noise_gain"), series, key, look(index))
            plain_ticks(axes.xaxis)
        entries = [
            (f"{name}'s gap, p = {series[0]['spectral_gap']:.2g}", look(index))
            for index, (name, series) in enumerate(grouped(rows, "series").items())
        ]
        add_legend(figure, [*entries, _BARS])
    return figure


def against_factor(title: str, rows: list[Row]) -> Figure:
    """Draw how the losses change as ``Q / p`` grows, in a column for each partition."""
    cases, keys = grouped(rows, "case"), ("train_loss_change", "node_loss_change")
    y_labels = "change in train loss", "change in node loss"
    with _grid(title, y_labels, cases, "factor by which Q / p grows") as figure:
        for axes, (key, case) in zip(figure.axes, product(keys, cases.values()), strict=True):
            for index, series in enumerate(grouped(case, "series").values()):
                worse = _column(series, "noise_gain") / _column(series, "spectral_gap")
                _errorbar(axes, worse / worse[0], series, key, look(index))
            plain_ticks(axes.xaxis)
        entries = [(name, look(index)) for index, name in enumerate(grouped(rows, "series"))]
        add_legend(figure, [*entries, _BARS])
    return figure


def against_measures(title: str, rows: list[Row], findings: list[Row]) -> Figure:
    """Draw both losses against each number of a topology, with their rank correlations."""
    rules, cells = grouped(rows, "outer"), [it for it in findings if it["measure"] in _MEASURES]
    styles = [look(index) | {"linestyle": ""} for index in range(len(rules))]
    y_labels = [metric.replace("_", " ") for metric in grouped(cells, "metric")]
    with _grid(title, y_labels, _MEASURES, "") as figure:
        for axes, finding in zip(figure.axes, cells, strict=True):
            key, metric = finding["measure"], finding["metric"]
            for own, style in zip(rules.values(), styles, strict=True):
                _errorbar(axes, _column(own, key), own, metric, style)
            for row in rows:
                if (name := row["topology"].removesuffix(":16")) in ("star", "ring"):
                    axes.annotate(name, (row[key], row[metric]), (3, 3), textcoords="offset points")
            if key == "noise_gain":  # which is 0 on the complete graph
                axes.set_xscale("symlog", linthresh=0.1, linscale=0.3)
                axes.set_xticks([0, 0.2, 0.5, 1, 2, 5], ["0", "0.2", "0.5", "1", "2", "5"])
            else:
                plain_ticks(axes.xaxis)
            text = "correlation {correlation:.2f} ({low:.2f} to {high:.2f})".format(**finding)
            axes.set(title=text, xlabel=_MEASURES[key])
        add_legend(figure, [*zip((f"outer={rule}" for rule in rules), styles, strict=True), _BARS])
    return figure


@contextmanager
def _grid(
    title: str, rows: Collection[str], columns: Collection[str], x_label: str
) -> Iterator[Figure]:
    """Yield a figure of panels, with the rows' labels on the left and the columns' on top."""
    with drawing(0.45 + _PANEL_HEIGHT * len(rows), None) as figure:
        figure.suptitle(shortened(title, 115), fontsize=9, parse_math=False)
        grid = figure.subplots(len(rows), len(columns), squeeze=False)
        for axes, label in zip(grid[:, 0], rows, strict=True):
            axes.set_ylabel(label)
        for top, bottom, heading in zip(grid[0], grid[-1], columns, strict=True):
            top.set_title(heading)
            bottom.set_xlabel(x_label)
        for axes in grid.flat:
            axes.ticklabel_format(axis="y", style="plain", useOffset=False)
        yield figure


def _column(rows: list[Row], key: str) -> Array:
    return np.array([row[key] for row in rows], float)


def _errorbar(axes: Axes, x: Array, rows: list[Row], key: str, style: dict[str, Any]) -> None:
    scale = scale_of(key.removesuffix("_change"))
    y, error = scale * _column(rows, key), scale * _column(rows, f"{key}_stderr")
    axes.errorbar(x, y, error, elinewidth=0.8, **style)
    axes.set_xscale("log")
    if key.endswith("_change"):
        axes.axhline(0, color="0.6", linewidth=0.6, zorder=1)
