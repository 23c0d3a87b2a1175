"""A final value against an option, or against the noise gain."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from eigengossip.io.files import PathLike
from eigengossip.report import canvas
from eigengossip.report.panels import panel_grid, remark, styles_of
from eigengossip.report.series import Labelled, Series, scale_of, value_of
from eigengossip.simulation.sweep import Sweep
from eigengossip.simulation.sweeps.options import OF_GOSSIP
from eigengossip.simulation.targets import COSTS, name_among

_GAINS = ("noise_gain", "algorithm_noise_gain", "gap_bound")
_MOST_TICKS = 7


def plot_final(
    sweep: Sweep,
    path: PathLike | None = None,
    *,
    against: str = "noise_gain",
    metric: str = "train_loss",
    panels: str | None = None,
    labels: Mapping[str, str] | None = None,
    title: str | None = None,
) -> Figure:
    """Draw a final metric, or a cost of the target: the mean over seeds, and its standard error.

    ``against`` is an option of the grid, or ``noise_gain`` (also ``Q``), ``algorithm_noise_gain``
    or ``gap_bound``, for which the topologies are the points. A row without the option is a level
    line. Rows that diverged or missed the target are counted in a corner. The rest is as for
    `plot_curves`.
    """
    labelled = Labelled(sweep, labels)
    against = labelled.key("noise_gain" if against.upper() == "Q" else against, *_GAINS)
    costs = [cost for cost in COSTS if cost in labelled.rows[0].extra]
    metric = name_among(metric, [*sweep.metrics, *costs])
    on_axis = ["topology", "n", "degree", *OF_GOSSIP] if against in _GAINS else [against]
    series, groups = labelled.arranged(panels, *on_axis)
    styles, x_label = styles_of(series), labelled.title(against)
    frame = panel_grid(labelled, [metric], groups, x_label, title, path, sharex=False)
    with frame as (figure, grid):
        drawn = []
        for axes, _, members in grid:
            drawn += _draw(axes, members, styles, against, metric)
        if _spans_decades(drawn) and "accuracy" not in metric:
            figure.axes[0].set_yscale("log")
        canvas.add_legend(figure, list(styles.items()), labelled.is_own)
    return figure


def _draw(
    axes: Axes, series: list[Series], styles: dict[str, Any], against: str, metric: str
) -> list[float]:
    """Draw one panel, and return the values that it shows."""
    scale, places, drawn = scale_of(metric), set(), []
    no_place = (math.inf, None) if against in _GAINS else (math.inf,)
    for label, style in styles.items():
        rows = [each.row for each in series if each.label == label]
        points = [
            (value_of(row, against), getattr(row, metric), getattr(row, f"{metric}_stderr"))
            for row in rows
            if math.isfinite(getattr(row, metric)) and value_of(row, against) not in no_place
        ]
        drawn += [mean for _, mean, _ in points]
        if points and points[0][0] is None:
            axes.axhline(scale * points[0][1], color=style["color"], linestyle=(0, (3, 2)))
        elif points:
            named = any(isinstance(x, str) for x, *_ in points)
            x, mean, error = zip(*(points if named else sorted(points)), strict=True)
            look = style | {"linestyle": "none" if named else "-", "elinewidth": 0.8}
            values = scale * np.nan_to_num([mean, error])
            axes.errorbar(list(map(str, x)) if named else x, *values, **look)
            places |= set() if named else set(x)
    if _spans_decades(list(places)):
        axes.set_xscale("log")
    elif _spans_decades(others := [it for it in places if it]):
        axes.set_xscale("symlog", linthresh=min(others))
    if places and len(places) <= _MOST_TICKS and against not in _GAINS:
        axes.set_xticks(sorted(places), [f"{it:g}" for it in sorted(places)])
        axes.set_xticks([], minor=True)
    elif axes.get_xscale() == "log":
        canvas.plain_ticks(axes.xaxis)
    if missing := len(series) - len(drawn):
        remark(axes, f"{missing} not shown")
    return drawn


def _spans_decades(values: list[float]) -> bool:
    return bool(values) and min(values) > 0 and max(values) > 8 * min(values)
