"""The frame of a sweep's figures: a labelled panel for each metric and each group of series."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from typing import TYPE_CHECKING, Any

from eigengossip.io.files import PathLike
from eigengossip.report import canvas
from eigengossip.report.series import Group, Labelled, Series
from eigengossip.simulation.sweep import Sweep

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_COLUMNS = 4
_MODELS = {
    "logistic": "Logistic regression",
    "ridge": "Ridge regression",
    "lenet": "LeNet",
    "mlp": "MLP",
}


@contextmanager
def panel_grid(
    labelled: Labelled,
    metrics: list[str],
    groups: list[Group],
    x_label: str,
    title: str | None,
    path: PathLike | None,
    *,
    sharex: bool,
) -> Iterator[tuple["Figure", list[tuple["Axes", str, list[Series]]]]]:
    """Yield a figure, and each panel with its metric and its series. Then save the figure."""
    count, is_own = len(metrics) * len(groups), labelled.is_own
    columns = count if count <= _MOST_COLUMNS else 3
    sharey: Any = len(metrics) == 1
    if len(metrics) > 1 and len(groups) > 1:
        columns, sharey = len(groups), "row"
    elif len(metrics) == 4:
        columns = 2
    rows = math.ceil(count / columns)
    width = canvas.WIDTH * (max(1, columns / _MOST_COLUMNS) if columns > 1 else 0.6)

    with canvas.drawing(0.3 + 2.1 * rows, path, width) as figure:
        grid = figure.subplots(rows, columns, squeeze=False, sharex=sharex, sharey=sharey).ravel()
        for spare in grid[count:]:
            spare.remove()
        panels = []
        for k, (metric, (heading, series)) in enumerate(product(metrics, groups)):
            panels.append((axes := grid[k], metric, series))
            axes.set_title(heading, parse_math=is_own(heading))
            if k + columns >= count:
                axes.set_xlabel(x_label, parse_math=is_own(x_label))
                axes.tick_params(labelbottom=True)
            if k % columns == 0 or not sharey:
                axes.set_ylabel(y_label := labelled.title(metric), parse_math=is_own(y_label))
        yield figure, panels

        for axes in grid[:count]:
            if axes.get_yscale() == "log":
                canvas.plain_ticks(axes.yaxis)
        if title is None:
            title = _setting(labelled.sweep, ": " if columns > 1 else ":\n")
        if title:
            figure.suptitle(title, fontsize="medium", parse_math=False, wrap=True)


def styles_of(series: list[Series]) -> dict[str, dict[str, Any]]:
    """Return the colour and the marker for each label, which it has in all panels."""
    labels = dict.fromkeys(each.label for each in series)
    return {label: canvas.look(k) for k, label in enumerate(labels)}


def remark(axes: "Axes", text: str) -> None:
    """Say above a panel's corner what it leaves out."""
    axes.set_title(text, loc="right", fontsize="small", color="0.35", parse_math=False)


def _setting(sweep: Sweep, separator: str) -> str:
    """Describe the problem and the seeds, without what the grid varies."""
    settings, varied = sweep.settings, {key for run in sweep.runs for key in run.options}
    if "data" in settings:
        model = canvas.shortened(_MODELS.get(settings["model"], settings["model"]), 30)
        problem = f"{model} on {canvas.shortened(settings['data'], 32)}"
        if not varied & {"partition", "alpha", "shards"}:
            problem += f", {re.sub(r' [(].*[)]', '', settings['partition'])}"
    else:
        problem = str(settings.get("model", "a problem")).capitalize()
        if "dimension" in settings.keys() - varied:
            problem += f" in {settings['dimension']} dimensions"
    if "batch_size" not in varied and ("data" in settings or "noise" in settings):
        problem += f", batch {settings['batch_size']}"
    seeds = len({run.seed for run in sweep.runs})
    spread = f"mean ± standard error of {seeds} seeds" if seeds > 1 else "one seed"
    stopped = "" if sweep.complete else " (stopped early)"
    return problem + separator + spread + stopped
