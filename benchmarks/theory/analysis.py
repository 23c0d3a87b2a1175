"""Time `analyze` at every scale, beside dense eigenvalues and NetworkX's Kemeny constant.

Run ``python -m benchmarks.theory.analysis``. It prints a Markdown table, and fails if a case is too
slow. Everything runs on one thread. The road network is read from ``$EIGENGOSSIP_DATA/networks``.
"""

import multiprocessing
import os
import resource
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import networkx as nx
import numpy as np
from threadpoolctl import threadpool_limits

import eigengossip as eg

MESH = "grid:60x50"
CLOSED_FORMS = ["ring:1e8", "line:1e8", "torus:1e4x1e4", "hypercube:134217728", "exponential:1e8"]
SCHEDULES = ["base:10000", "equidyn:10000", "torus:100x100,drop=0.1", "regular:10000,drop=0.1"]


class Row(NamedTuple):
    """One line of the table. ``met`` says whether its target holds."""

    case: str
    method: str
    seconds: float
    memory: str
    result: str
    target: str = ""
    met: bool = True


def timed(call: Callable[[], Any], repeats: int = 1) -> tuple[Any, float]:
    """Return the call's result and its shortest time."""
    times = []
    for _ in range(repeats):
        with threadpool_limits(1):
            start = time.perf_counter()
            result = call()
            times.append(time.perf_counter() - start)
    return result, min(times)


def mesh() -> Iterator[Row]:
    """Compare with peers, which are handed their input ready made."""
    gossip = eg.topology(MESH)
    n, matrix = gossip.n, gossip.matrix()
    ours, seconds = timed(lambda: eg.analyze(gossip), repeats=5)
    yield Row(f"`{MESH}`", ours.method, seconds, "", describe(ours))

    full = matrix.toarray()
    values, peer = timed(lambda: np.linalg.eigvalsh(full), repeats=2)
    squares = values[:-1] ** 2
    gain, gap = np.sum(squares / (1 - squares)) / n, 1 - squares.max()
    apart = max(abs(gain / ours.noise_gain - 1), abs(gap / ours.spectral_gap - 1))
    result = f"{peer / seconds:.0f}x slower; Q and p differ by {apart:.0e}"
    met = peer >= 30 * seconds and apart <= 1e-8
    yield Row(f"`{MESH}`", "`numpy.linalg.eigvalsh`", peer, "", result, "30x, 1e-8", met)

    two_steps = nx.from_scipy_sparse_array(matrix @ matrix)
    kemeny, peer = timed(lambda: nx.kemeny_constant(two_steps, weight="weight"))
    apart = abs((kemeny - (n - 1)) / n / ours.noise_gain - 1)
    result = f"{peer / seconds:.0f}x slower; Q differs by {apart:.0e}"
    yield Row(f"`{MESH}`", "`networkx.kemeny_constant`", peer, "", result)


def measure(source: str) -> tuple[eg.Analysis, float, float]:
    """Build or read a topology and analyze it. Return the seconds and this process's peak GB."""
    found, seconds = timed(lambda: eg.analyze(source))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return found, seconds, peak / (1e9 if sys.platform == "darwin" else 1e9 / 1024)


def alone(source: str, limits: tuple[float, float, float] | None = None) -> Row:
    """Measure in a new process. ``limits`` are seconds, GB and a relative standard error."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        found, seconds, peak = pool.submit(measure, source).result()
    row = Row(f"`{found.topology}`", found.method, seconds, f"{peak:.2f}", describe(found))
    if limits is None:
        return row
    spent = seconds, peak, found.noise_gain_error / found.noise_gain
    accuracy = f"{limits[2]:.0%}" if limits[2] else "exact"
    met = all(used <= limit for used, limit in zip(spent, limits, strict=True))
    return row._replace(target=f"{limits[0]} s, {limits[1]} GB, {accuracy}", met=met)


def describe(found: eg.Analysis) -> str:
    error = found.noise_gain_error / found.noise_gain
    return f"Q = {found.noise_gain:.6g}, " + (f"standard error {error:.2%}" if error else "exact")


def rows() -> Iterator[Row]:
    # A child process inherits its parent's peak memory, so the dense peers come last.
    folder = os.environ.get("EIGENGOSSIP_DATA")
    if folder and (roads := Path(folder, "networks", "road-luxembourg-osm.mtx")).is_file():
        yield alone(str(roads), (10, 1, 0))
    else:
        print("Skipping the road network, which is not in $EIGENGOSSIP_DATA.", file=sys.stderr)
    yield alone("regular:1000000,degree=4", (120, 4, 0.01))
    yield from map(alone, CLOSED_FORMS + SCHEDULES)
    yield from mesh()


def main() -> int:
    print("| Topology | Method | Seconds | Peak GB | Result | Target |\n|---|---|--:|--:|---|---|")
    missed = False
    for row in rows():
        target = row.target and f"{row.target}: {'met' if row.met else 'missed'}"
        cells = row.case, row.method, f"{row.seconds:.3g}", row.memory, row.result, target
        print(f"| {' | '.join(cells)} |", flush=True)
        missed |= not row.met
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
