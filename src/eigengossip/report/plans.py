"""The figures of a plan, each narrow enough for a phone."""

import math
from collections.abc import Callable
from functools import partial
from textwrap import fill
from typing import Any, TypeAlias

import networkx as nx
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator

from eigengossip.core.arrays import Array
from eigengossip.gossip.core import Gossip
from eigengossip.planning.candidate import Candidate
from eigengossip.planning.options import ALIKE, ALONE, DDP, DILOCO
from eigengossip.planning.result import Plan
from eigengossip.report import canvas
from eigengossip.report.designs import BLUE, draw_network, gain_axis, layout, mean_weights

#: The labels of a legend, each with the style of its line.
Entries: TypeAlias = list[tuple[str, dict[str, Any]]]

_WIDTH, _HEIGHT = 3.5, 2.5
_SHOWN, _LABEL = 5, 44  # candidates in a figure, and letters in a line of its legend
# The seconds in a unit, how it is written, and the seconds at which the next takes over.
_TIME_UNITS = (
    (1e-5, 10, "\N{MICRO SIGN}s", 1e-3),
    (1e-3, 1, "ms", 0.1),
    (0.1, 100, "ms", 1),
    (1, 1, "s", 60),
    (60, 1, "min", 3600),
    (3600, 1, "h", 86400),
    (86400, 1, "d", math.inf),
)


def figures(plan: Plan) -> dict[str, Figure]:
    """Return the figures by name."""
    panels: dict[str, Callable[[Axes, Plan], Entries]]
    panels = {"network": _network, "options": _options, "spectrum": _spectrum}
    if plan.basis == "costs":
        panels = {"outlook": _outlook, "network": _network, "steps": _steps}
    if plan.best.gossip.n == 1:
        del panels["network"]
    if plan.basis == "simulation":
        panels |= {"time": partial(_curves, timed=True), "rounds": _curves}
    drawn = {}
    for name, draw in panels.items():
        with canvas.drawing(_HEIGHT, None, _WIDTH) as drawn[name]:
            if entries := draw(drawn[name].subplots(), plan):
                canvas.add_legend(drawn[name], [(fill(it, _LABEL), style) for it, style in entries])
    return drawn


def _shown(plan: Plan) -> list[tuple[Candidate, dict[str, Any]]]:
    """Return the best and the baselines, with the look that each has in all figures."""
    baselines = list(plan.baselines)
    if plan.basis == "costs":  # DDP stands for the others, which also average at every step.
        baselines = [name for name in baselines if name in (DILOCO, DDP, ALIKE, ALONE)]
    chosen = dict.fromkeys([plan.best, *(plan.baselines[name] for name in baselines)])
    return [
        (each, canvas.look(k) | ({} if k else {"linewidth": 2, "zorder": 3}))
        for k, each in enumerate(list(chosen)[:_SHOWN])
    ]


def _network(axes: Axes, plan: Plan) -> Entries:
    gossip, physical = plan.best.gossip, plan.links.network
    (links, weights), places = mean_weights(gossip), _places(plan)
    if not physical.complete:
        axes.add_collection(LineCollection(list(places[physical.links]), colors="0.85", lw=2.5))
    widths = (0.3 + 1.7 * weights / weights.max()) * min(1, (15 / len(links)) ** 0.35)
    draw_network(axes, gossip, places, links, widths, BLUE)
    axes.figure.set_figheight(1.2 * _HEIGHT)  # type: ignore[union-attr]
    return []


def _places(plan: Plan) -> Array:
    """Put nodes of low latency near each other, but not so near that their names collide."""
    links, n = plan.links, plan.links.n
    if np.ptp(links.delays) <= 1e-3 * links.delays.max():
        network = plan.best.gossip.network if links.network.complete else links.network
        return layout(n, network.links)
    apart = links.latencies / links.latencies.max() + 0.25 * (1 - np.eye(n))
    distances = {node: dict(enumerate(row)) for node, row in enumerate(apart)}
    places = nx.kamada_kawai_layout(nx.empty_graph(n), distances)
    return np.array([places[node] for node in range(n)])


def _moduli(gossip: Gossip) -> Array:
    """Return the share of each mode that outlasts one exchange, on average over a period."""
    schedule, period = gossip.schedule, gossip.schedule.period or 1
    product = np.eye(gossip.n)
    for turn in range(period):
        product = schedule.mixing(turn, gossip.seed) @ product
    return np.sort(abs(np.linalg.eigvals(product)).round(10))[-2::-1] ** (1 / period)


def _spectrum(axes: Axes, plan: Plan) -> Entries:
    for each, style in _shown(plan):
        moduli = _moduli(each.gossip)
        marks = math.ceil(len(moduli) / 20)
        axes.plot(np.arange(2, len(moduli) + 2), moduli, markevery=marks, clip_on=False, **style)
    axes.set(xlabel="Rank $i$", ylabel=r"$|\lambda_i|$ of one exchange", ylim=(0, 1))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return [(each.name, style) for each, style in _shown(plan)]


def _outlook(axes: Axes, plan: Plan) -> Entries:
    for each, style in _shown(plan):
        assert each.outlook
        seconds, excess, error = each.outlook
        band = 100 * (excess - error), 100 * (excess + error)
        axes.fill_between(seconds, *band, color=style["color"], alpha=0.13, linewidth=0)
        axes.plot(seconds, 100 * excess, markevery=[len(seconds) // 2], **style)
    axes.axhline(0, **canvas.DASHED)
    axes.set(xscale="log", xlabel="Length of the job", ylabel="Loss above the target (%)")
    _time_ticks(axes.xaxis)
    return [*((each.name, style) for each, style in _shown(plan)), ("target", canvas.DASHED)]


def _scattered(axes: Axes, plan: Plan, height: Callable[[Candidate], float]) -> Entries:
    """Draw every option against the time of its step."""
    others: dict[str, Any] = {"color": "0.75", "marker": ".", "linestyle": "", "markersize": 4}
    _, step_times, heights = zip(*plan.considered, strict=True)
    axes.plot(step_times, heights, clip_on=False, **others)
    entries = []
    for each, style in _shown(plan):
        style = style | {"linestyle": "", "markersize": 7 if each is plan.best else 5}
        axes.plot(each.option.cost.seconds, height(each), clip_on=False, **style)
        entries.append((each.name, style))
    axes.set(xscale="log", xlabel="Time of a step")
    _time_ticks(axes.xaxis)
    return [*entries, ("other options", others)]


def _options(axes: Axes, plan: Plan) -> Entries:
    entries = _scattered(axes, plan, lambda it: it.noise_gain)
    gain_axis(axes, max(gain for *_, gain in plan.considered))
    axes.set_ylabel("Noise gain Q")
    return entries


def _steps(axes: Axes, plan: Plan) -> Entries:
    entries = _scattered(axes, plan, lambda it: it.seconds_to_target / it.option.cost.seconds)
    axes.set(yscale="log", ylabel="Steps to the target")
    axes.autoscale_view()
    axes.set(xlim=(step_times := np.array(axes.get_xlim())), ylim=axes.get_ylim())
    axes.plot(step_times, plan.best.seconds_to_target / step_times, **canvas.DASHED)
    canvas.counting_ticks(axes.yaxis, None)
    return entries


def _curves(axes: Axes, plan: Plan, timed: bool = False) -> Entries:
    accuracy = plan.target.metric == "test_accuracy"
    scale = 100 if accuracy else 1
    for each, style in _shown(plan):
        rounds, values, _ = each.trials[0]
        places = rounds[1:] * (each.seconds_per_round if timed else 1)
        axes.plot(places, scale * values[1:], markevery=[-1], **style)
    axes.axhline(scale * plan.target.value, **canvas.DASHED)
    axes.set(xscale="log", xlabel="Time" if timed else "Step")
    whose = "Stand-in's" if plan.stand_in else "Nodes'"
    axes.set_ylabel(f"{whose} test accuracy (%)" if accuracy else f"{whose} loss")
    if timed:
        _time_ticks(axes.xaxis)
    else:
        canvas.counting_ticks(axes.xaxis, None)
    if not accuracy and plan.target.value > 0:
        axes.set_yscale("log")
        canvas.plain_ticks(axes.yaxis)
    return [*((each.name, style) for each, style in _shown(plan)), ("target", canvas.DASHED)]


def _time_ticks(axis: Axis) -> None:
    """Label a logarithmic axis of seconds at round times, no more than five of them."""
    low, high = axis.get_view_interval()
    for counts in (1, 10, 100), (1, 3, 10, 30), (1, 2, 3, 5, 10, 15, 20, 30, 45):
        labels = {
            count * size: f"{count * many} {unit}"
            for size, many, unit, top in _TIME_UNITS
            for count in counts
            if low <= count * size <= high and count * size < top
        }
        if len(labels) >= 3:
            break
    places = sorted(labels)[:: max(1, math.ceil(len(labels) / 5))]
    axis.set_ticks(places, [labels[place] for place in places])
    axis.set_minor_locator(NullLocator())
