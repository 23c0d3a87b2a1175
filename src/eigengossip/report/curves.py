"""Training curves."""

import math
from collections.abc import Callable, Iterable, Mapping
from itertools import product
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from eigengossip.core.arrays import Array
from eigengossip.core.limits import choice
from eigengossip.io.files import PathLike
from eigengossip.problems.metrics import NAMES
from eigengossip.report import canvas
from eigengossip.report.panels import panel_grid, remark, styles_of
from eigengossip.report.series import Labelled, Series, scale_of
from eigengossip.simulation.results import Run, option_text
from eigengossip.simulation.sweep import Sweep
from eigengossip.simulation.targets import name_among
from eigengossip.theory.forecasting.forecasts import Forecast

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

#: Returns where on the horizontal axis a run's points are.
Positions: TypeAlias = Callable[[Run], Array]
#: What each axis is called, its unit for ticks, and its positions.
AXES: dict[str, tuple[str, str | None, Positions]] = {
    "rounds": ("Round", None, lambda run: run.curve.rounds),
    "bytes": ("Bytes sent by each node", "B", lambda run: run.bytes_sent),
    "seconds": ("Modelled seconds", None, lambda run: run.seconds),
    "epochs": ("Epoch", None, lambda run: run.curve.rounds / run.rounds_per_epoch),
}
_NEGLIGIBLE = 1e-9  # of a metric's largest value: below this is rounding, drawn as 0
_MARKERS = 10


class _Curve(NamedTuple):
    series: Series
    x: Array
    values: Array  # with a row for each seed


def plot_curves(
    sweep: Sweep,
    path: PathLike | None = None,
    *,
    against: str = "rounds",
    forecasts: Forecast | Iterable[Forecast] = (),
    metrics: str | Iterable[str] | None = None,
    panels: str | None = None,
    labels: Mapping[str, str] | None = None,
    title: str | None = None,
) -> "Figure":
    """Draw each row of the summary: the mean over seeds, within one standard error.

    Return the Matplotlib figure, and save it to ``path`` (.png, .pdf or .svg) if one is given.

    Parameters
    ----------
    against
        ``rounds``, ``bytes``, ``epochs``, or ``seconds`` on the sweep's links.
    forecasts
        They are drawn over D-SGD's curves, dashed.
    metrics
        Those to draw. The default is the usual ones, or with ``panels`` the first of them.
    panels
        An option of the grid, ``topology`` or ``algorithm``, whose values get a panel each.
    labels
        Your own words for topologies, algorithms, rows, options and metrics, by our names. They may
        hold mathematics in dollar signs.
    title
        In place of a line on the setting. An empty one leaves that out.
    """
    heading, unit, positions = AXES[against := choice("axis", against, AXES)]
    labelled = Labelled(sweep, labels)
    series, groups = labelled.arranged(panels)
    if any(math.isnan(positions(each.runs[0])[-1]) for each in series):
        needed = "links and compute" if against == "seconds" else against
        raise ValueError(f"The sweep has no {against}; simulate it with {needed}.")
    forecasts = [forecasts] if isinstance(forecasts, Forecast) else list(forecasts)
    shown, styles = _metrics(sweep, metrics, bool(panels)), styles_of(series)
    x_label = labelled.labels.get(against, heading)
    sharex = not (panels and "stop_at_target" in sweep.settings)

    with panel_grid(labelled, shown, groups, x_label, title, path, sharex=sharex) as (figure, grid):
        forecast_drawn = False
        for axes, metric, members in grid:
            axes.set_xscale("log")
            values = [curve.values for curve in _curves(series, metric, positions)]
            zero = _NEGLIGIBLE * max(map(np.max, values), default=0)
            # A user's own loss may be negative.
            if "accuracy" not in metric and zero > 0 and min(map(np.min, values)) >= -zero:
                axes.set_yscale("log")
            curves = _curves(members, metric, positions)
            _draw(axes, curves, styles, zero if metric == "consensus_error" else 0)
            if metric in NAMES:
                forecast_drawn |= _draw_forecasts(axes, curves, metric, forecasts, positions)
        for axes, *_ in grid:
            canvas.counting_ticks(axes.xaxis, unit)
        entries = []
        for label, each in {each.label: each for each in series}.items():
            text = label if labelled.is_own(label) else canvas.shortened(label)
            details = "" if panels or labels else _details(each, sweep, positions)
            entries.append((text + details, styles[label]))
        entries += [("forecast", canvas.DASHED)] if forecast_drawn else []
        canvas.add_legend(figure, entries, labelled.is_own)
    return figure


def _metrics(sweep: Sweep, given: str | Iterable[str] | None, one: bool) -> list[str]:
    if given is not None:
        listed = given.split(",") if isinstance(given, str) else given
        return [name_among(name, sweep.metrics) for name in listed]
    first = "test_loss" if "context" in sweep.settings else "train_loss"
    tested = not np.isnan(sweep.runs[0].curve.test_accuracy[0])
    usual = [first, "node_loss", "consensus_error", *["test_accuracy"] * tested]
    return usual[:1] if one else usual + sweep.metrics[len(NAMES) :]


def _curves(series: list[Series], metric: str, positions: Positions) -> list[_Curve]:
    """Return those that can be drawn, without round 0, which a logarithmic axis cannot show."""
    curves = []
    for each in series:
        x = min(map(positions, each.runs), key=len)[1:]
        if each.row.status == "ok" and x.any():
            values = [run.curve.named()[metric][1 : len(x) + 1] for run in each.runs]
            curves.append(_Curve(each, x, scale_of(metric) * np.array(values)))
    return curves


def _draw(axes: "Axes", curves: list[_Curve], styles: dict[str, Any], zero: float) -> None:
    """Draw means with their bands. One that stays within ``zero`` gets a remark instead."""
    zeros = []
    for series, x, values in curves:
        mean, style = values.mean(axis=0), styles[series.label]
        if zero and mean.max() <= zero:
            zeros.append(series.label)
            continue
        if axes.get_yscale() == "log":
            mean[mean <= 0] = np.nan
        axes.plot(x, mean, **style, markevery=slice(None, None, -math.ceil(len(x) / _MARKERS)))
        if len(values) > 1:
            error = values.std(axis=0, ddof=1) / np.sqrt(len(values))
            axes.fill_between(x, mean - error, mean + error, color=style["color"], alpha=0.2, lw=0)
    if zeros:
        remark(axes, f"0 for {zeros[0] if len(zeros) == 1 else f'{len(zeros)} of the curves'}")


def _draw_forecasts(
    axes: "Axes", curves: list[_Curve], metric: str, forecasts: list[Forecast], positions: Positions
) -> bool:
    """Draw those of the rows that have no options, and return whether there were any."""
    floor = max(0, axes.dataLim.y0 / 10)  # An exact one can fall far below where rounding stops.
    before = len(axes.lines)
    for (series, x, _), forecast in product(curves, forecasts):
        row, run, curve = series.row, series.runs[0], forecast.curve
        same = (row.topology, row.algorithm) == (forecast.topology, forecast.algorithm)
        if curve and same and row.options.items() <= {("faults", "none")}:
            places = np.interp(curve.rounds, run.curve.rounds, positions(run), right=math.inf)
            values = scale_of(metric) * getattr(curve, metric)
            inside = (places >= x[0]) & (values > floor)
            axes.plot(places[inside], values[inside], **canvas.DASHED, zorder=3)
    return len(axes.lines) > before


def _details(series: Series, sweep: Sweep, positions: Positions) -> str:
    """Return a row's gains and what was tuned, or why it is not drawn."""
    row, tuned = series.row, sweep.settings.get("tune", ())
    parts = [canvas.gain_label(row.noise_gain)]
    if row.algorithm_noise_gain not in (None, row.noise_gain):
        parts.append(canvas.gain_label(row.algorithm_noise_gain, "gain"))
    if row.status != "ok":
        parts.append("diverged")
    elif not positions(series.runs[0])[-1]:
        parts.append("sends nothing")
    else:
        parts.append(f"\N{GREEK SMALL LETTER ETA} = {row.step_size:g}")
        parts += [option_text(key, row.options[key]) for key in tuned if key in row.options]
    return f" ({', '.join(parts)})"
