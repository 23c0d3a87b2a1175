"""The exact second moments of each kind of gossip, by closed form or dense algebra."""

from collections.abc import Iterator
from weakref import WeakKeyDictionary

import numpy as np
from scipy import sparse

from eigengossip.core.arrays import Array, Sparse
from eigengossip.core.limits import require_memory
from eigengossip.gossip.core import Gossip
from eigengossip.gossip.mixing import Mixing
from eigengossip.gossip.schedules.periodic import Circulants, Schedule
from eigengossip.gossip.schedules.random import EquiDyn, RandomLinks, RandomMatching, walk_pairs
from eigengossip.spectral import spectrum
from eigengossip.spectral.link_groups import DenseLinkGroups, LinkGroups
from eigengossip.spectral.moments import CoupledModes, DenseCycle, Modes, Moments
from eigengossip.spectral.spectrum import Spectrum

MAX_DENSE_NODES = 20_000
MAX_LISTED_EIGENVALUES = 10**7
_SPECTRA: WeakKeyDictionary[Schedule, Spectrum] = WeakKeyDictionary()


def is_plain(gossip: Gossip) -> bool:
    """Return whether gossip is plain: every gossip step uses the same symmetric matrix."""
    return gossip.schedule.period == 1 and gossip.symmetric


def has_closed_form(gossip: Gossip) -> bool:
    """Return whether the moments follow from a formula, at any size."""
    schedule = gossip.schedule
    if isinstance(schedule, EquiDyn):
        return schedule.directed
    return isinstance(schedule, Circulants | RandomMatching) or schedule.closed_form is not None


def step_laplacian(gossip: Gossip) -> Sparse:
    """Return ``I - W`` for one step of plain gossip."""
    return sparse.eye_array(gossip.n, format="csr") - gossip.schedule.mixing(0, 0).matrix()


def round_laplacian(gossip: Gossip) -> Sparse:
    """Return ``I - W`` for a round of plain gossip, with all its steps."""
    return sparse.eye_array(gossip.n, format="csr") - gossip.matrix(gossip.local_steps - 1)


def link_groups(schedule: RandomLinks) -> LinkGroups:
    """Return random links in the form that their second moments are computed from."""
    parts = schedule.links, schedule.weights, schedule.groups, schedule.probabilities
    return LinkGroups(schedule.network.n, *parts)


def round_spectrum(gossip: Gossip, dense: bool = False) -> Iterator[Spectrum]:
    """Yield the spectrum of ``I - W`` for a round of plain gossip, with all its steps."""
    closed_form = None if dense else gossip.schedule.closed_form
    if closed_form is None:
        _require_dense(gossip, 3)
    pieces = closed_form() if closed_form else [_dense_spectrum(gossip)]
    for rates, counts in pieces:
        if len(rates):
            yield Spectrum(gossip.steps.rates(rates), counts)


def _dense_spectrum(gossip: Gossip) -> Spectrum:
    if gossip.schedule not in _SPECTRA:
        _SPECTRA[gossip.schedule] = spectrum.dense(step_laplacian(gossip).toarray())
    return _SPECTRA[gossip.schedule]


def modes(gossip: Gossip) -> tuple[Array, Array]:
    """Return the rates of a round of plain gossip, with their eigenvectors as columns.

    The constant vector is left among them.
    """
    _require_dense(gossip, 5, most=4000)
    rates, vectors = np.linalg.eigh(step_laplacian(gossip).toarray())
    return gossip.steps.rates(rates), vectors


def moments(gossip: Gossip, dense: bool = False) -> Iterator[Moments]:
    """Yield the moments of the rounds that gossip, in pieces that add up."""
    schedule, n = gossip.schedule, gossip.n
    if n == 1:
        return
    if is_plain(gossip):
        for rates, counts in round_spectrum(gossip, dense):
            yield Modes(rates[None], counts)
    elif isinstance(schedule, Circulants) and not dense:
        phases = (spectrum.circulant(n, *shifts) for shifts in schedule.shifts)
        for pieces in zip(*phases, strict=True):
            yield Modes(np.array([piece.rates for piece in pieces]), pieces[0].counts)
    elif isinstance(schedule, RandomMatching):
        # No direction is special, and W is a projection, so E[lambda^2] = E[lambda].
        rate = n // 2 / (n - 1)
        yield Modes(np.array([[rate]]), np.array([n - 1.0]), rate * (1 - rate))
    elif isinstance(schedule, EquiDyn) and schedule.directed:
        # An eigenvalue is 1 - w + w z, where z has modulus 1 and averages -1/(n - 1).
        weight, turn = schedule.weight, -1 / (n - 1)
        yield Modes(
            np.array([[weight * (1 - turn)]]), np.array([n - 1.0]), weight**2 * (1 - turn**2)
        )
    elif isinstance(schedule, EquiDyn):
        _require_dense(gossip, 8, most=2000)
        yield _undirected_equidyn(n, schedule.weight)
    elif isinstance(schedule, RandomLinks):
        _require_dense(gossip, 20)
        yield DenseLinkGroups(link_groups(schedule))
    else:
        assert schedule.period is not None
        _require_dense(gossip, 8 * schedule.period + 4)
        yield DenseCycle(n, [schedule.mixing(t, 0) for t in range(schedule.period)])


def _undirected_equidyn(n: int, weight: float) -> CoupledModes:
    """Average over the offsets. The start of the walk only shifts phases, which drop out."""
    from scipy.fft import fft, ifft

    transfer, means = np.zeros((n, n)), np.zeros(n)
    for offset in range(1, n):
        matrix = Mixing.from_links(n, walk_pairs(n, offset), weight).direct.toarray()
        in_modes = fft(ifft(matrix, axis=1), axis=0, overwrite_x=True)
        transfer += in_modes.real**2 + in_modes.imag**2
        means += in_modes.diagonal().real
    return CoupledModes(transfer[1:, 1:] / (n - 1), means[1:] / (n - 1))


def _require_dense(gossip: Gossip, matrices: int, most: int = MAX_DENSE_NODES) -> None:
    if gossip.n > most:
        raise ValueError(
            f"This needs dense algebra, which is limited to {most:,} nodes, and {gossip.name} "
            f"has {gossip.n:,}; use a smaller topology."
        )
    job = f"Dense algebra on {gossip.n:,} nodes"
    require_memory(8 * matrices * gossip.n**2, job, "use a smaller topology")


def require_spectrum(gossip: Gossip) -> None:
    """Refuse gossip whose eigenvalues mean nothing, or are too many to list."""
    if not is_plain(gossip) or gossip.local_steps > 1:
        raise ValueError(
            f"Only static symmetric gossip has a spectrum that sets its cost, and {gossip.name} is "
            "not; compare its noise gain instead."
        )
    if gossip.n > MAX_LISTED_EIGENVALUES:
        raise ValueError(
            f"At most {MAX_LISTED_EIGENVALUES:,} eigenvalues are listed; use a smaller topology."
        )
    if not gossip.schedule.closed_form:
        _require_dense(gossip, 3)
