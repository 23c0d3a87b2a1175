"""Where the noise gain comes from."""

import math

import numpy as np
from matplotlib.figure import Figure

from eigengossip.core.arrays import Indices
from eigengossip.gossip.building.build import Topology, several
from eigengossip.io.files import PathLike
from eigengossip.report import canvas
from eigengossip.theory.analysis import eigenvalues

_MOST_POINTS = 1000
_MOST_MARKERS = 25
_LOWEST_SHARE = 0.01  # of an equal share


def plot_spectrum(topologies: Topology | list[Topology], path: PathLike | None = None) -> Figure:
    """Draw the eigenvalues of static symmetric gossip, and each one's share of the noise gain.

    Return the Matplotlib figure, and save it to ``path`` (.png, .pdf or .svg) if one is given.
    """
    spectra = {gossip.name: eigenvalues(gossip) for gossip in several(topologies)}
    with canvas.drawing(2.6, path) as figure:
        left, shares = figure.subplots(1, 2)
        entries, floor = [], 1.0
        for index, (name, values) in enumerate(spectra.items()):
            n, style, shown = len(values), canvas.look(index), _thinned(len(values))
            marked = style | ({} if n <= _MOST_MARKERS else {"markevery": 0.08})
            left.plot(shown / max(1, n - 1), values[shown], **marked)
            rates = 1 - values[1:] ** 2
            settles = bool(np.all(rates > 1e-14))
            terms = (1 - rates) / rates if settles else np.full(n - 1, math.inf)
            gain = float(terms.sum() / n)
            if 1e-12 < gain < math.inf:
                share = np.maximum(100 * terms[shown[1:] - 1] / terms.sum(), 1e-30)
                shares.plot(shown[1:] + 1, share, **marked)
                floor = min(floor, max(share.min() / 2, 100 * _LOWEST_SHARE / n))
            entries.append((f"{canvas.shortened(name)} ({canvas.gain_label(gain)})", style))

        left.set(xlabel="Rank, from largest (0) to smallest (1)", ylabel=r"Eigenvalue $\lambda_i$")
        if shares.lines:
            shares.set(xscale="log", yscale="log", ylim=(floor, 120), xlabel="Rank $i$")
            shares.set_ylabel(r"Share of $Q$ from $\lambda_i$ (%)")
            shares.yaxis.set_major_formatter("{x:g}")
            canvas.plain_ticks(shares.xaxis)
        else:
            shares.set_axis_off()
            shares.text(0.5, 0.5, "Q is 0 or infinite, so it has no shares", ha="center")
        canvas.add_legend(figure, entries)
    return figure


def _thinned(n: int) -> Indices:
    """Return positions from 0 that cover both a linear and a logarithmic axis."""
    spreads = np.linspace(1, n, _MOST_POINTS), np.geomspace(1, n, _MOST_POINTS)
    return np.unique(np.concatenate(spreads).round().astype(int)) - 1
