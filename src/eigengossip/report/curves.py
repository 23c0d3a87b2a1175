"""Training curves."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from itertools import product
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from eigengossip.core.arrays import Array
from eigengossip.core.limits import choice
from eigengossip.io.files import PathLike
from eigengossip.problems.metrics import NAMES
from eigengossip.report import canvas
from eigengossip.report.series import PERCENTAGES, Names, Series, panels_of
from eigengossip.simulation.results import Run, option_text
from eigengossip.simulation.sweep import Sweep
from eigengossip.simulation.targets import name_among
from eigengossip.theory.forecasting.forecasts import Forecast

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

#: What each axis is called, its unit for ticks, and where on it a run's points are.
AXES: dict[str, tuple[str, str | None, Callable[[Run], Array]]] = {
    "rounds": ("Round", None, lambda run: run.curve.rounds),
    "bytes": ("Bytes sent by each node", "B", lambda run: run.bytes_sent),
    "seconds": ("Modelled seconds", None, lambda run: run.seconds),
    "epochs": ("Epoch", None, lambda run: run.curve.rounds / run.rounds_per_epoch),
}
_MODELS = {
    "logistic": "Logistic regression",
    "ridge": "Ridge regression",
    "lenet": "LeNet",
    "mlp": "MLP",
}
_FORECAST: dict[str, Any] = {
    "color": "black",
    "linestyle": (0, (3, 2)),
    "linewidth": 0.8,
    "zorder": 3,
}
_NEGLIGIBLE = 1e-9  # of a panel's largest value: below this is rounding, drawn as 0
_MARKERS = 10


class _Line(NamedTuple):
    series: Series
    style: dict[str, Any]
    axis: Callable[[Run], Array]

    @property
    def extent(self) -> float:
        """Where its first run ends on the horizontal axis."""
        return float(self.axis(self.series.runs[0])[-1])

    @property
    def places(self) -> Array:
        """Where all seeds have points, without round 0, which a logarithmic axis cannot show."""
        return min(map(self.axis, self.series.runs), key=len)[1:]

    @property
    def drawn(self) -> bool:
        return self.series.row.status == "ok" and self.extent > 0 and len(self.places) > 0

    def samples(self, metric: str) -> Array:
        values = [run.curve.named()[metric][1 : len(self.places) + 1] for run in self.series.runs]
        return np.array(values) * (100 if metric in PERCENTAGES else 1)

    def details(self, tuned: Iterable[str]) -> str:
        row = self.series.row
        best = [option_text(key, row.options[key]) for key in tuned if key in row.options]
        fate = ", ".join([f"\N{GREEK SMALL LETTER ETA} = {row.step_size:g}", *best])
        fate = "diverged" if row.status != "ok" else fate if self.extent else "sends nothing"
        gains = canvas.gain_label(row.noise_gain)
        if (own := row.algorithm_noise_gain) is not None and own != row.noise_gain:
            gains += f", {canvas.gain_label(own, 'gain')}"
        return f" ({gains}, {fate})"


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
    heading, unit, axis = AXES[against := choice("axis", against, AXES)]
    names = Names(sweep, labels)
    panels = panels and names.key(panels, "topology", "algorithm")
    series, shown = names.series(panels), _metrics(sweep, metrics, bool(panels))
    styles = {it: canvas.look(k) for k, it in enumerate(dict.fromkeys(s.label for s in series))}

    def lines(group: list[Series]) -> list[_Line]:
        return [_Line(it, styles[it.label], axis) for it in group]

    if any(math.isnan(line.extent) for line in lines(series)):
        needed = "links and compute" if against == "seconds" else against
        raise ValueError(f"The sweep has no {against}; simulate it with {needed}.")
    drawn = {
        (line.series.row.topology, line.series.row.algorithm): line
        for line in lines(series)
        if line.drawn and not line.series.row.options.items() - {("faults", "none")}
    }
    forecasts = [forecasts] if isinstance(forecasts, Forecast) else forecasts
    predicted = [
        (drawn[key], f.curve)
        for f in forecasts
        if f.curve and (key := (f.topology, f.algorithm)) in drawn
    ]
    cells = list(product(shown, (groups := panels_of(series, panels)).items()))
    columns = len(groups) if panels else 2 if len(shown) == 4 else len(shown)
    share = {
        "sharex": not (panels and "stop_at_target" in sweep.settings),
        "sharey": bool(panels) and len(shown) == 1,
    }
    with canvas.panels(len(cells), columns, path, **share) as (figure, axes):
        for panel, (metric, (value, group)) in zip(axes, cells, strict=True):
            panel.set_xscale("log")
            _draw(
                panel,
                metric,
                [line for line in lines(group) if line.drawn],
                lines(series) if panels else None,
            )
            # An exact forecast can fall far below where rounding stops a run.
            floor = max(0, panel.dataLim.y0 / 10) if predicted else 0
            for line, curve in predicted if metric in NAMES else ():
                run, values = line.series.runs[0], getattr(curve, metric)
                places = np.interp(curve.rounds, run.curve.rounds, axis(run), right=math.inf)
                inside = (
                    (places >= line.places[0])
                    & (values > floor)
                    & (line.series.label in {it.label for it in group})
                )
                panel.plot(places[inside], values[inside], **_FORECAST)
            texts = (
                (labels or {}).get(against, heading),
                names.title(metric),
                panels and names.setting(panels, value),
            )
            canvas.label_panel(panel, *texts, names.is_own, repeat=not panels)
        for panel in axes:
            canvas.counting_ticks(panel.xaxis, unit)
        entries = {line.series.label: line for line in lines(series)}
        legend = [
            (
                label
                if names.is_own(label)
                else canvas.shortened(label)
                + ("" if panels or labels else line.details(sweep.settings.get("tune", ()))),
                line.style,
            )
            for label, line in entries.items()
        ]
        canvas.add_legend(
            figure, legend + [("forecast", _FORECAST)] * bool(predicted), names.is_own
        )
        if title := title_of(sweep) if title is None else title:
            figure.suptitle(title, fontsize="medium", parse_math=False, wrap=True)
    return figure


def _metrics(sweep: Sweep, given: str | Iterable[str] | None, one: bool) -> list[str]:
    if given is not None:
        listed = given.split(",") if isinstance(given, str) else given
        return [name_among(name, sweep.metrics) for name in listed]
    first = "test_loss" if "context" in sweep.settings else "train_loss"
    tested = not np.isnan(sweep.runs[0].curve.test_accuracy[0])
    usual = [first, "node_loss", "consensus_error", *["test_accuracy"] * tested]
    return usual[:1] if one else usual + sweep.metrics[len(NAMES) :]


def _draw(panel: "Axes", metric: str, series: list[_Line], all_panels: list[_Line] | None) -> None:
    samples = [each.samples(metric) for each in series]
    everything = [each.samples(metric) for each in all_panels or series if each.drawn]
    top = max((values.max() for values in everything), default=0)
    # A user's own loss may be negative.
    signed = any(values.min() < -_NEGLIGIBLE * top for values in everything)
    logarithmic = "accuracy" not in metric and top > 0 and not signed
    zeros = []
    for each, values in zip(series, samples, strict=True):
        mean = values.mean(axis=0)
        if metric == "consensus_error" and top and mean.max() <= _NEGLIGIBLE * top:
            zeros.append(each.series.label)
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


def title_of(sweep: Sweep) -> str:
    """Return a line on the problem and the seeds, without what the grid varies."""
    settings, varied = sweep.settings, {key for run in sweep.runs for key in run.options}
    if "data" in settings:
        model = _MODELS.get(settings["model"], settings["model"])
        data = canvas.shortened(settings["data"], 32)
        problem = f"{canvas.shortened(model, 30)} on {data}"
        if not varied & {"partition", "alpha", "shards"}:
            problem += f", {re.sub(r' [(].*[)]', '', settings['partition'])}"
    else:
        problem = str(settings.get("model", "a problem")).capitalize()
        if "dimension" in settings.keys() - varied:
            problem += f" in {settings['dimension']} dimensions"
    if "batch_size" not in varied and ("data" in settings or "noise" in settings):
        problem += f", batch {settings['batch_size']}"
    seeds = len({run.seed for run in sweep.runs})
    spread = (
        f"mean \N{PLUS-MINUS SIGN} standard error of {seeds} seeds" if seeds > 1 else "one seed"
    )
    stopped = "" if sweep.complete else " (stopped early)"
    return f"{problem}: {spread}{stopped}"
