"""Training curves."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from eigengossip.arrays import Array
from eigengossip.files import PathLike
from eigengossip.report import canvas
from eigengossip.simulation.results import Run, Sweep
from eigengossip.theory.forecasts import Forecast

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_PANELS = {
    "train_loss": "Train loss (mean model)",
    "node_loss": "Node loss",
    "consensus_error": "Consensus error",
    "test_accuracy": "Test accuracy (%)",
}
_FORECAST = {"color": "black", "linestyle": (0, (3, 2)), "linewidth": 0.8, "zorder": 3}
_NEGLIGIBLE = 1e-9  # of a panel's largest value: below this is rounding, drawn as 0
_MARKERS = 10


def plot_curves(
    sweep: Sweep, path: PathLike | None = None, *, forecasts: Iterable[Forecast] = ()
) -> "Figure":
    """Draw each topology at its best step size: the mean over seeds, within one standard error.

    Return the Matplotlib figure, and save it to ``path`` (.png, .pdf or .svg) if one is given.
    ``forecasts`` are drawn over the curves as dashed lines.
    """
    rows = sweep.summary()
    series = {
        index: runs for index, runs in enumerate(sweep.best_runs()) if rows[index].status == "ok"
    }
    predicted = [forecast.curve for forecast in forecasts if forecast.curve]
    metrics = list(_PANELS)[: 4 if sweep.settings.get("classes") else 3]
    with canvas.drawing(4.5 if len(metrics) == 4 else 2.4, path) as figure:
        grid = figure.subplots(*((2, 2) if len(metrics) == 4 else (1, 3)), sharex=True)
        for panel, metric in zip(np.ravel(grid), metrics, strict=True):
            panel.set(xscale="log", ylabel=_PANELS[metric])
            if panel.get_subplotspec().is_last_row():
                panel.set_xlabel("Round")
                panel.xaxis.set_major_formatter("{x:,.0f}")
            first = _draw(panel, metric, series)
            for curve in predicted:
                values = getattr(curve, metric)
                shown = (curve.rounds >= first) & (values > 0)
                panel.plot(curve.rounds[shown], values[shown], **_FORECAST)
            if panel.get_yscale() == "log":
                canvas.plain_ticks(panel.yaxis)
        if sweep.settings["rounds"] <= 50:
            canvas.plain_ticks(panel.xaxis)
        entries: list[tuple[str, dict[str, Any]]] = []
        for index, row in enumerate(rows):
            step = f"\N{GREEK SMALL LETTER ETA} = {row.step_size:g}"
            details = (
                f"{canvas.gain_label(row.noise_gain)}, {step if index in series else 'diverged'}"
            )
            entries.append((f"{row.topology} ({details})", canvas.look(index)))
        canvas.add_legend(figure, entries + [("forecast", _FORECAST)] * bool(predicted))
        figure.suptitle(_title(sweep), fontsize="medium", parse_math=False, wrap=True)
    return figure


def _draw(panel: "Axes", metric: str, series: dict[int, list[Run]]) -> int:
    """Draw one metric without round 0, and return the first round that is drawn."""
    accuracy = metric == "test_accuracy"
    samples: dict[int, Array] = {
        index: np.array([getattr(run.curve, metric)[1:] for run in runs]) * (100 if accuracy else 1)
        for index, runs in series.items()
    }
    top = max((values.max() for values in samples.values()), default=0)
    zeros, first = [], 1
    for index, values in samples.items():
        rounds, mean, style = series[index][0].curve.rounds[1:], values.mean(0), canvas.look(index)
        first = int(rounds[0])
        if metric == "consensus_error" and top and mean.max() <= _NEGLIGIBLE * top:
            zeros.append(series[index][0].topology)
            continue
        shown = mean if accuracy or not top else np.where(mean > 0, mean, np.nan)
        panel.plot(rounds, shown, **style, markevery=slice(None, None, -(-len(mean) // _MARKERS)))
        if len(values) > 1:
            error = values.std(axis=0, ddof=1) / np.sqrt(len(values))
            band = shown - error, shown + error
            panel.fill_between(rounds, *band, color=style["color"], alpha=0.2, linewidth=0)
    if top and not accuracy:
        panel.set_yscale("log")
    if zeros:
        remark = f"0 for {', '.join(zeros) if len(zeros) < 3 else f'{len(zeros)} topologies'}"
        panel.set_title(
            remark, loc="right", fontsize="small", color="0.35", pad=2, parse_math=False
        )
    return first


def _title(sweep: Sweep) -> str:
    settings = sweep.settings
    if "data" in settings:
        problem = f"{settings['model'].capitalize()} regression on {settings['data']}"
        problem += f", {settings['partition']}"
    else:
        problem = f"Quadratic in {settings['dimension']} dimensions"
    seeds = len({run.seed for run in sweep.runs})
    spread = (
        f"mean \N{PLUS-MINUS SIGN} standard error of {seeds} seeds" if seeds > 1 else "one seed"
    )
    stopped = "" if sweep.complete else " (stopped early)"
    return f"{problem}, batch {settings['batch_size']}: {spread}{stopped}"
