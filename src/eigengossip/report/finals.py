"""A final value against an option, or against the noise gain."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from eigengossip.io.files import PathLike
from eigengossip.report import canvas
from eigengossip.report.curves import title_of
from eigengossip.report.series import PERCENTAGES, Names, Series, panels_of, value_of
from eigengossip.simulation.sweep import Sweep
from eigengossip.simulation.sweeps.options import OF_GOSSIP
from eigengossip.simulation.targets import COSTS, name_among

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_OF_THE_GOSSIP = ("noise_gain", "algorithm_noise_gain", "gap_bound")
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
) -> "Figure":
    """Draw a final metric, or a cost of the target: the mean over seeds, and its standard error.

    ``against`` is an option of the grid, or ``noise_gain`` (also ``Q``), ``algorithm_noise_gain``
    or ``gap_bound``, for which the topologies are the points. A row without the option is a level
    line. Rows that diverged or missed the target are counted in a corner. The rest is as for
    `plot_curves`.
    """
    names = Names(sweep, labels)
    against = names.key("noise_gain" if against.upper() == "Q" else against, *_OF_THE_GOSSIP)
    metric = name_among(
        metric, [*sweep.metrics, *(k for k in COSTS if k in sweep.summary()[0].extra)]
    )
    panels = panels and names.key(panels, "topology", "algorithm")
    along = ["topology", "n", "degree", *OF_GOSSIP] if against in _OF_THE_GOSSIP else [against]
    series = names.series(panels, *along)
    styles = {it: canvas.look(k) for k, it in enumerate(dict.fromkeys(s.label for s in series))}
    groups = panels_of(series, panels)
    with canvas.panels(len(groups), len(groups), path, sharey=True) as (figure, axes):
        drawn = []
        for panel, (value, group) in zip(axes, groups.items(), strict=True):
            drawn += _draw(panel, group, styles, against, metric)
            texts = (
                names.title(against),
                names.title(metric),
                panels and names.setting(panels, value),
            )
            canvas.label_panel(panel, *texts, names.is_own, repeat=False)
        if _spans_decades(drawn) and "accuracy" not in metric:
            axes[0].set_yscale("log")
        canvas.add_legend(figure, list(styles.items()), names.is_own)
        if title := title_of(sweep) if title is None else title:
            figure.suptitle(title, fontsize="medium", parse_math=False, wrap=True)
    return figure


def _draw(
    panel: "Axes", group: list[Series], styles: dict[str, Any], against: str, metric: str
) -> list[float]:
    """Draw one panel, and return the values that it shows."""
    scale, places, drawn = 100 if metric in PERCENTAGES else 1, set(), []
    for label, style in styles.items():
        rows = [each.row for each in group if each.label == label]
        points = [
            (value_of(it, against), getattr(it, metric), getattr(it, f"{metric}_stderr"))
            for it in rows
        ]
        points = [it for it in points if math.isfinite(it[1]) and it[0] != math.inf]
        if against in _OF_THE_GOSSIP:
            points = [it for it in points if it[0] is not None]
        drawn += [mean for _, mean, _ in points]
        if points and points[0][0] is None:
            panel.axhline(scale * points[0][1], color=style["color"], linestyle=(0, (3, 2)))
        elif points:
            named = any(isinstance(it[0], str) for it in points)
            x, mean, error = zip(*(points if named else sorted(points)), strict=True)
            look = style | {"capsize": 2, "elinewidth": 0.8, "linestyle": "none" if named else "-"}
            values = scale * np.nan_to_num([mean, error])
            panel.errorbar(list(map(str, x)) if named else x, *values, **look)
            places |= set() if named else set(x)
    if _spans_decades(list(places)):
        panel.set_xscale("log")
    elif _spans_decades(others := [it for it in places if it]):
        panel.set_xscale("symlog", linthresh=min(others))
    if places and len(places) <= _MOST_TICKS and against not in _OF_THE_GOSSIP:
        panel.set_xticks(sorted(places), [f"{it:g}" for it in sorted(places)])
        panel.set_xticks([], minor=True)
    elif panel.get_xscale() == "log":
        canvas.plain_ticks(panel.xaxis)
    if missing := len(group) - len(drawn):
        panel.set_title(f"{missing} not shown", loc="right", fontsize="small", color="0.35")
    return drawn


def _spans_decades(values: list[float]) -> bool:
    return bool(values) and min(values) > 0 and max(values) > 8 * min(values)
