"""Designed gossip beside what it replaces."""

import math
from typing import Any

import networkx as nx
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from scipy import sparse

from eigengossip.core.arrays import Array, Indices
from eigengossip.design import Design, Front, Ranking
from eigengossip.gossip.core import Gossip
from eigengossip.gossip.network import Network
from eigengossip.gossip.schedules.random import RandomLinks
from eigengossip.io.files import PathLike
from eigengossip.report import canvas

_DRAWN_NODES = 300
_NAMED_NODES = 25
_WIDEST = 2.2  # points, for the heaviest link
BLUE, _ORANGE, _GREY = canvas.look(0)["color"], canvas.look(1)["color"], "0.55"


def plot_design(result: Design | Front | Ranking, path: PathLike | None = None) -> Figure:
    """Draw a design before and after, a front among its baselines, or a ranking of links.

    A line's width is its link's mean weight. Above 300 nodes, the spread of the weights is drawn
    instead. Return the Matplotlib figure, and save it to ``path`` (.png, .pdf or .svg) if given.
    """
    if not isinstance(result, Design | Front | Ranking):
        raise ValueError(
            f"plot_design draws what eg.design returns, not a {type(result).__name__}."
        )
    with canvas.drawing(4.0 if isinstance(result, Design) else 3.2, path) as figure:
        if isinstance(result, Design):
            _design(figure, result)
        elif isinstance(result, Front):
            _front(figure, result)
        else:
            _ranking(figure, result)
    return figure


def _design(figure: Figure, design: Design) -> None:
    rows, pair = design.compare(), (design.baselines()[0], design.gossip)
    heights = [2.7, 0.45 + 0.17 * len(rows)]
    top, bottom = figure.subfigures(2, squeeze=False, height_ratios=heights)[:, 0]
    panels, weighed = top.subplots(1, 2), [mean_weights(gossip) for gossip in pair]
    heaviest = max(np.abs(weights).max() for _, weights in weighed)
    old, new = (set(map(tuple, links.tolist())) for links, _ in weighed)
    alike = 2 * len(old & new) > len(new)  # If not, one layout would flatter one of them.
    for axes, gossip, row, (links, weights), colour in zip(
        panels, pair, rows[1::-1], weighed, (_GREY, BLUE), strict=True
    ):
        title = f"{canvas.shortened(gossip.name, 36)}: {canvas.gain_label(row['noise_gain'])}"
        axes.set_title(title, parse_math=False)
        if gossip.n > _DRAWN_NODES:
            axes.hist(weights, 40, (min(0, weights.min()), 1.05 * heaviest), color=colour)
            axes.set(xlabel="Mean weight of a link", ylabel="Links")
        else:
            places = layout(gossip.n, weighed[1][0] if alike else links)
            colours = [colour if weight > 0 else _ORANGE for weight in weights]
            draw_network(axes, gossip, places, links, _WIDEST * np.abs(weights) / heaviest, colours)

    keys = {"noise_gain": "Noise gain Q (lower is better)"}
    keys |= {"label_bias": "Label bias (lower is better)"} if "label_bias" in rows[0] else {}
    keys |= {"spectral_gap": "Spectral gap p (higher is better)"}
    for axes, (key, label) in zip(
        bottom.subplots(1, len(keys), sharey=True), keys.items(), strict=True
    ):
        _bars(axes, [row["name"] for row in rows], [row[key] for row in rows], 1)
        axes.set_xlabel(label)


def _front(figure: Figure, front: Front) -> None:
    axes, rows, count = figure.subplots(), front.compare(), len(front.points)
    times, gains = (np.array([row[key] for row in rows]) for key in ("round_time", "noise_gain"))
    entries = [("designed", canvas.look(0))]
    ends = np.append(times[:count], times.max()), np.append(gains[:count], gains[count - 1])
    axes.step(*ends, where="post", markevery=slice(count), clip_on=False, **entries[0][1])
    hollow: dict[str, Any] = {"linestyle": "", "markersize": 5, "fillstyle": "none"}
    for index, row in enumerate(rows[count:], start=1):
        style = canvas.look(index) | hollow
        axes.plot(row["round_time"], row["noise_gain"], clip_on=False, **style)
        entries.append((row["name"], style))
    if gains.min() < 1e-9:  # A complete graph has no place on a logarithmic axis.
        gain_axis(axes, gains.max())
    else:
        axes.set_yscale("log")
        canvas.plain_ticks(axes.yaxis)
    sending = f" + {front.transfer:g} for each message" if front.transfer else ""
    axes.set_xlabel(f"Time of a round: {canvas.shortened(front.cost)}{sending}", parse_math=False)
    axes.set_ylabel("Noise gain Q")
    canvas.add_legend(figure, entries)


def _ranking(figure: Figure, ranking: Ranking) -> None:
    gossip, edits = ranking.before.gossip, (*ranking.additions, *ranking.removals)
    verbs = ["add"] * len(ranking.additions) + ["remove"] * len(ranking.removals)
    drawn = gossip.n <= _DRAWN_NODES
    *left, bars = figure.subplots(1, 1 + drawn, squeeze=False, width_ratios=[3, 2][-1 - drawn :])[0]
    names = [
        f"{verb} " + "\N{EN DASH}".join(edit.ends) for verb, edit in zip(verbs, edits, strict=True)
    ]
    gains = [edit.noise_gain for edit in (*edits, ranking.before)]
    _bars(bars, [*names, "as it is"], gains, len(ranking.additions))
    bars.set_xlabel("Noise gain Q, Metropolis weights")
    if drawn:
        links = gossip.network.links
        places, known = layout(gossip.n, links), set(map(tuple, links.tolist()))
        draw_network(left[0], gossip, places, links, 0.7, _GREY)
        styles = {"best to add": {"color": BLUE}, "best to remove": {"color": _ORANGE}}
        for best, style in zip((ranking.additions, ranking.removals), styles.values(), strict=True):
            for edit in best[:1]:
                (link,) = known ^ set(map(tuple, edit.gossip.network.links.tolist()))
                left[0].plot(*places[list(link)].T, linewidth=2, **style)
        canvas.add_legend(figure, list(styles.items()))


def gain_axis(axes: Axes, highest: float) -> None:
    """Make the vertical axis logarithmic, but linear below 0.1 so that it has a place for 0."""
    axes.set_yscale("symlog", linthresh=0.1, linscale=0.5)
    if highest < 10:
        axes.set_yticks([0, 0.1, 0.2, 0.5, 1, 2, 5, 10])
    axes.set_ylim(0, 1.5 * max(highest, 0.1))
    axes.yaxis.set_major_formatter("{x:g}")


def mean_weights(gossip: Gossip) -> tuple[Indices, Array]:
    """Return the links, and their weights averaged over rounds and directions."""
    if isinstance(random := gossip.schedule, RandomLinks):
        return random.links, random.weights * random.probabilities[random.groups]
    rounds = range(gossip.local_steps - 1, gossip.period or gossip.local_steps, gossip.local_steps)
    total: Any = sum(gossip.matrix(t) for t in rounds)
    entries = sparse.triu(total + total.T, 1, format="coo")
    return np.column_stack(entries.coords), entries.data / (2 * len(rounds))


def layout(n: int, links: Indices) -> Array:
    """Return a place for each node, near those that it is linked to."""
    graph = nx.empty_graph(n)
    graph.add_edges_from(links.tolist())
    places = nx.kamada_kawai_layout(graph)
    return np.array([places[node] for node in range(n)])


def draw_network(
    axes: Axes, gossip: Gossip, places: Array, links: Indices, widths: Any, colours: Any
) -> None:
    """Draw links between nodes, which are named if they are few."""
    widths = widths * min(1, (50 / len(links)) ** 0.35)
    axes.add_collection(LineCollection(list(places[links]), linewidths=widths, colors=colours))
    axes.plot(
        *places.T, "o", markersize=min(3.7, 20 / gossip.n**0.5), mew=0, color="0.15", zorder=4
    )
    box = {"facecolor": "white", "alpha": 0.7, "linewidth": 0, "pad": 0.5}
    style: dict[str, Any] = {"ha": "center", "fontsize": 6, "parse_math": False, "bbox": box}
    for node in range(gossip.n if _nameable(gossip.network) else 0):
        name = canvas.shortened(gossip.network.name_of(node), 16)
        axes.annotate(name, places[node], (0, 4.5), textcoords="offset points", **style)
    axes.margins(0.08)
    axes.set_axis_off()


def _nameable(network: Network) -> bool:
    short = network.names is not None and sum(map(len, network.names)) <= 5 * _NAMED_NODES
    return network.n <= _NAMED_NODES or short


def _bars(axes: Axes, names: list[str], values: list[float], ours: int) -> None:
    finite = [value if math.isfinite(value) else 0 for value in values]
    colours = [BLUE if index < ours else _GREY for index in range(len(names))]
    bars = axes.barh(range(len(names)), finite, color=colours, height=0.65)
    axes.bar_label(bars, [f"{round(value, 12):.4g}" for value in values], padding=2, fontsize=7)
    axes.set_yticks(range(len(names)), [canvas.shortened(it, 36) for it in names], parse_math=False)
    axes.set(xlim=(0, 1.3 * max(finite) or 1), ylim=(len(names) - 0.4, -0.6), xticks=[])
    axes.grid(False)
    axes.spines["bottom"].set_visible(False)
