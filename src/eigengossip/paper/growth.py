"""Figure 1 and Tables 1 and 2: how the gap, the gain and the transient grow with the node count."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import eigengossip as eg
from eigengossip.core.arrays import Array
from eigengossip.paper import figures
from eigengossip.paper.experiment import Reproduction, Row

_FITTED = 10**4, 2**20  # node counts
_CHECKED = 10**3, 10**5


class Order(NamedTuple):
    """``n^power log^log_power(n)``."""

    power: int
    log_power: int = 0

    def __str__(self) -> str:
        parts = zip(("n", "log"), self, ("", " n"), strict=True)
        words = (f"{name}{'' if k == 1 else f'^{k}'}{tail}" for name, k, tail in parts if k)
        return " ".join(words) or "1"


TABLE1 = {
    "proposition-1": {"ring": Order(7), "torus": Order(5), "hypercube": Order(3, 2)},
    "theorem-1": {"ring": Order(5), "torus": Order(3, 2), "hypercube": Order(3)},
}
TABLE2 = {
    "1/p": {"ring": Order(2), "torus": Order(1), "hypercube": Order(0, 1)},
    "Q": {"ring": Order(1), "torus": Order(0, 1), "hypercube": Order(0)},
}


def sizes(family: str, most: int) -> list[int]:
    """Return node counts from 16 up that the family has, about evenly spaced in their logarithm."""
    if family == "hypercube":
        return [2**k for k in range(4, most.bit_length())]
    counts = np.geomspace(16, most, 17)
    if family == "torus":
        counts = np.sqrt(counts).round() ** 2
    return counts.round().astype(int).tolist()


def figure1() -> Reproduction:
    """Compare ``(1 - p) / p`` with Q, with Metropolis weights."""
    rows: list[Row] = []
    findings: list[Row] = []
    for family, most in {"line": 1000, "ring": 1000, "torus": 10**4, "hypercube": 2**14}.items():
        for n in sizes(family, most):
            found = eg.analyze(f"{family}:{n}")
            keys = ("nodes", "spectral_gap", "gap_bound", "noise_gain", "method")
            rows.append({"family": family} | {key: getattr(found, key) for key in keys})
        bound, gain = rows[-1]["gap_bound"], rows[-1]["noise_gain"]
        findings.append(
            {"topology": found.topology, "(1-p)/p": bound, "Q": gain, "ratio": bound / gain}
        )
    title = "What the spectral gap suggests, and the noise gain"
    notes = ("Every value is exact, from a closed form.",)
    return Reproduction(title, rows, findings, notes, figures.gain_and_bound(title, rows))


def table1() -> Reproduction:
    """Fit the non-convex transient iterations, with ``zeta = 0`` and ``L F0 = sigma^2``."""

    def measure(spec: str) -> dict[str, float]:
        return eg.bounds(spec, eg.Constants(initial_excess=1)).transient_iterations

    return _table("Transient iterations", TABLE1, measure)


def table2() -> Reproduction:
    """Fit ``1/p`` and Q."""

    def measure(spec: str) -> dict[str, float]:
        found = eg.analyze(spec)
        assert found.spectral_gap
        assert found.noise_gain
        return {"1/p": 1 / found.spectral_gap, "Q": found.noise_gain}

    return _table("The gap and the noise gain", TABLE2, measure)


def fit(nodes: Array, values: Array, within: tuple[int, int]) -> Array:
    """Return a and b of ``c n^a log^b(n) exp(d / log n)``, fitted to a range of node counts.

    The last factor absorbs a constant beside a logarithm, as in the torus's Q. Over a few decades
    a and b can trade against each other, so b is fitted again with a rounded to a whole number.

    >>> n = np.geomspace(1e4, 1e6, 9)
    >>> fit(n, n**3 * (np.log(n) - 1) ** 2, (10**4, 10**6)).round(1)
    array([3., 2.])
    """
    inside = (within[0] <= nodes) & (nodes <= within[1])
    logs, heights = np.log(nodes[inside]), np.log(values[inside])
    terms = np.column_stack([logs, np.log(logs), 1 / logs, np.ones_like(logs)])
    power = np.linalg.lstsq(terms, heights)[0][0]
    return np.array([power, np.linalg.lstsq(terms[:, 1:], heights - round(power) * logs)[0][0]])


def _table(
    subject: str, orders: dict[str, dict[str, Order]], measure: Callable[[str], dict[str, float]]
) -> Reproduction:
    rows: list[Row] = []
    findings: list[Row] = []
    counts = {family: sizes(family, _FITTED[1]) for family in ("ring", "torus", "hypercube")}
    found = {family: [measure(f"{family}:{n}") for n in ns] for family, ns in counts.items()}
    for quantity, by_family in orders.items():
        for family, printed in by_family.items():
            nodes, values = np.array(counts[family]), np.array([f[quantity] for f in found[family]])
            fitted = fit(nodes, values, _FITTED)
            drift = np.abs(fitted - fit(nodes, values, _CHECKED))
            power, log_power = map(eg.Estimate, fitted.tolist(), drift.tolist())
            labels = {"quantity": quantity, "family": family, "printed": str(printed)}
            verdict = _compared(Order(round(power.value), round(log_power.value)), printed)
            findings.append(labels | {"power": power, "log_power": log_power, "verdict": verdict})
            fits = {"power": power.value, "power_drift": power.error}
            fits |= {"log_power": log_power.value, "log_power_drift": log_power.error}
            for n, value in zip(counts[family], values.tolist(), strict=True):
                ratio = value / (n**printed.power * math.log(n) ** printed.log_power)
                rows.append(labels | {"nodes": n, "value": value, "over_printed": ratio} | fits)
    title = f"{subject}, divided by the order that the paper prints"
    notes = (
        "Exact values from 10^4 to 2^20 nodes are fitted to n^power log^log_power n. The figure "
        "after ± is how far a fit from 10^3 to 10^5 nodes differs.",
    )
    return Reproduction(title, rows, findings, notes, figures.orders(title, rows))


def _compared(fitted: Order, printed: Order) -> str:
    if fitted == printed:
        return "agrees"
    return "grows more slowly" if fitted < printed else "grows faster"
