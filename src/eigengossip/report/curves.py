"""Training curves."""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from eigengossip.core.arrays import Array
from eigengossip.core.limits import choice
from eigengossip.io.files import PathLike
from eigengossip.report import canvas
from eigengossip.simulation.results import Run, Summary, Sweep
from eigengossip.theory.forecasts import Forecast

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

AXES = ("rounds", "bytes")
_PANELS = {
    "train_loss": "Train loss (mean model)",
    "node_loss": "Node loss",
    "consensus_error": "Consensus error",
    "test_accuracy": "Test accuracy (%)",
    "test_loss": "Test loss (nats a byte)",
}
_MODELS = {
    "logistic": "Logistic regression",
    "ridge": "Ridge regression",
    "lenet": "LeNet",
    "mlp": "MLP",
}
_FORECAST = {"color": "black", "linestyle": (0, (3, 2)), "linewidth": 0.8, "zorder": 3}
_NEGLIGIBLE = 1e-9  # of a panel's largest value: below this is rounding, drawn as 0
_MARKERS = 10


class _Series(NamedTuple):
    row: Summary
    runs: list[Run]
    style: dict[str, Any]
    per_round: float  # units of the horizontal axis

    @property
    def places(self) -> Array:
        """Where its points are, without round 0, which a logarithmic axis cannot show."""
        return self.per_round * self.runs[0].curve.rounds[1:]

    @property
    def drawn(self) -> bool:
        return self.row.status == "ok" and self.per_round > 0

    def entry(self, alone: bool) -> tuple[str, dict[str, Any]]:
        row = self.row
        fate = "diverged" if row.status != "ok" else "sends nothing"
        fate = f"\N{GREEK SMALL LETTER ETA} = {row.step_size:g}" if self.drawn else fate
        label = row.label if alone or row.algorithm != "dsgd" else f"dsgd on {row.label}"
        return (
            f"{canvas.shortened(label)} ({canvas.gain_label(row.noise_gain)}, {fate})",
            self.style,
        )


def plot_curves(
    sweep: Sweep,
    path: PathLike | None = None,
    *,
    against: str = "rounds",
    forecasts: Forecast | Iterable[Forecast] = (),
) -> "Figure":
    """Draw each row of the summary: the mean over seeds, within one standard error.

    Return the Matplotlib figure, and save it to ``path`` (.png, .pdf or .svg) if one is given.
    ``against`` is ``rounds`` or ``bytes``. ``forecasts`` are drawn over D-SGD's curves, dashed.
    """
    by_bytes = choice("axis", against, AXES) == "bytes"
    if not sweep.runs:
        raise ValueError("The sweep has no finished runs to draw; run it again.")
    pairs = zip(sweep.summary(), sweep.best_runs(), strict=True)
    distinct = {row.label: (row, runs) for row, runs in pairs}  # A baseline is drawn once.
    series = [
        _Series(row, runs, canvas.look(index), row.bytes_per_round if by_bytes else 1)
        for index, (row, runs) in enumerate(distinct.values())
    ]
    drawn = {each.row.label: each for each in series if each.drawn}
    forecasts = [forecasts] if isinstance(forecasts, Forecast) else forecasts
    predicted = [(drawn[f.topology], f.curve) for f in forecasts if f.curve and f.topology in drawn]
    metrics = list(_PANELS)[: 4 if sweep.settings.get("classes") else 3]
    if "context" in sweep.settings:
        metrics = ["test_loss", *metrics[1:]]
    with canvas.drawing(4.5 if len(metrics) == 4 else 2.4, path) as figure:
        grid = figure.subplots(*((2, 2) if len(metrics) == 4 else (1, 3)), sharex=True)
        for panel, metric in zip(np.ravel(grid), metrics, strict=True):
            panel.set(xscale="log", ylabel=_PANELS[metric])
            _draw(panel, metric, list(drawn.values()))
            # An exact forecast can fall far below where rounding stops a run.
            floor = max(0, panel.dataLim.y0 / 10) if predicted else 0
            for each, curve in predicted:
                places, values = each.per_round * curve.rounds, getattr(curve, metric)
                shown = (places >= each.places[0]) & (values > floor)
                panel.plot(places[shown], values[shown], **_FORECAST)
            if panel.get_yscale() == "log":
                canvas.plain_ticks(panel.yaxis)
            if panel.get_subplotspec().is_last_row():
                panel.set_xlabel("Bytes sent by each node" if by_bytes else "Round")
        canvas.counting_ticks(panel.xaxis, "B" if by_bytes else None)
        alone = all(each.row.algorithm == "dsgd" for each in series)
        entries = [each.entry(alone) for each in series] + [("forecast", _FORECAST)] * bool(
            predicted
        )
        canvas.add_legend(figure, entries)
        figure.suptitle(_title(sweep), fontsize="medium", parse_math=False)
    return figure


def _draw(panel: "Axes", metric: str, series: list[_Series]) -> None:
    accuracy = metric == "test_accuracy"
    samples = [
        np.array([getattr(run.curve, metric)[1:] for run in each.runs]) * (100 if accuracy else 1)
        for each in series
    ]
    top = max((values.max() for values in samples), default=0)
    # A user's own loss may be negative.
    logarithmic = not accuracy and top > 0 and all(values.min() >= 0 for values in samples)
    zeros = []
    for each, values in zip(series, samples, strict=True):
        mean = values.mean(axis=0)
        if metric == "consensus_error" and top and mean.max() <= _NEGLIGIBLE * top:
            zeros.append(each.row.label)
            continue
        shown = np.where(mean > 0, mean, np.nan) if logarithmic else mean
        marked = slice(None, None, -math.ceil(len(mean) / _MARKERS))
        panel.plot(each.places, shown, **each.style, markevery=marked)
        if len(values) > 1:
            error = values.std(axis=0, ddof=1) / np.sqrt(len(values))
            band = shown - error, shown + error
            panel.fill_between(each.places, *band, color=each.style["color"], alpha=0.2, lw=0)
    if logarithmic:
        panel.set_yscale("log")
    if zeros:
        remark = f"0 for {zeros[0] if len(zeros) == 1 else f'{len(zeros)} of the curves'}"
        panel.set_title(
            remark, loc="right", fontsize="small", color="0.35", pad=2, parse_math=False
        )


def _title(sweep: Sweep) -> str:
    settings = sweep.settings
    if "data" in settings:
        model = _MODELS.get(settings["model"], settings["model"])
        data = canvas.shortened(settings["data"], 32)
        problem = f"{canvas.shortened(model, 30)} on {data}, {settings['partition']}"
    else:
        problem = f"Quadratic in {settings['dimension']} dimensions"
    seeds = len({run.seed for run in sweep.runs})
    spread = (
        f"mean \N{PLUS-MINUS SIGN} standard error of {seeds} seeds" if seeds > 1 else "one seed"
    )
    stopped = "" if sweep.complete else " (stopped early)"
    return f"{problem}, batch {settings['batch_size']}: {spread}{stopped}"
