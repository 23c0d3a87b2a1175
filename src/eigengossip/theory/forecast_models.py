"""The three ways to forecast, each with what it covers and where it falls short."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from eigengossip.algorithms.composed import Composed
from eigengossip.core.limits import whole
from eigengossip.gossip.core import Gossip
from eigengossip.io.fingerprints import fingerprint
from eigengossip.problems import optimum
from eigengossip.problems.linear import LinearProblem
from eigengossip.problems.metrics import Metrics, evaluation_rounds
from eigengossip.problems.quadratic import Quadratic
from eigengossip.spectral.spectrum import Spectrum
from eigengossip.theory import additive, exact
from eigengossip.theory.analysis import analyze
from eigengossip.theory.multiplicative import Dynamics, at_start, landscape, max_step_size
from eigengossip.theory.response import Response, as_analysed
from eigengossip.theory.scope import scope_of

MAX_MODES = 10**8  # nodes times dimensions, for a quadratic
MAX_WORK = 10**12  # parameters times examples, in a centralised run
_POINTS, _MEASURED_POINTS = 50, 8
_KEPT_PATHS = 16
#: The shifts of an output up to which linearising holds: by the nodes' own data, and in all.
_MOST_SKEW, _MOST_SHIFT = 0.2, 1.5
_NEAR_LIMIT = "Above half the largest step size, a forecast is outside its range."
_POWERS_CHECKED = 3


@dataclass(frozen=True)
class Job:
    """What is to be forecast, whatever the problem."""

    gossip: Gossip
    parts: Composed
    step_size: float
    batch_size: int
    rounds: int | None

    @property
    def is_eq_2(self) -> bool:
        """Whether every round is the paper's, with one symmetric matrix."""
        return self.parts.is_dsgd and self.gap == 1 and exact.is_plain(self.gossip)

    @property
    def gap(self) -> int:
        """The rounds from one exchange to the next."""
        return self.parts.traffic(self.gossip).gap

    def points(self, count: int = _POINTS) -> list[float]:
        """Return the rounds of the curve."""
        every = self.parts.timing.every
        return [] if self.rounds is None else [*evaluation_rounds(self.rounds, count, every)]

    def spectrum(self) -> Iterator[Spectrum]:
        """Return the rates of an exchange, or refuse gossip that has none."""
        if not exact.is_plain(self.gossip):
            raise ValueError(
                f"This forecast works in the eigenbasis of one symmetric matrix, and "
                f"{self.gossip.name} has none; compare noise gains with analyze, or simulate."
            )
        return _contracting(self.gossip)

    def response(self, step_size: float) -> Response:
        """Probe the algorithm, or refuse one that the probe would not stand for."""
        parts = as_analysed(self.parts)
        faithful = (parts.optimizer, parts.timing) == (self.parts.optimizer, self.parts.timing)
        if not (found := faithful and Response.of(parts, self.gossip, step_size)):
            raise ValueError(
                f"A forecast needs one linear step for all parameters, and {self.parts.name} has "
                "none; leave out Adam, fragments and coarse codecs, or simulate."
            )
        return found


class Found(NamedTuple):
    """The largest step size, the metrics by round if the step is below it, and what to say."""

    limit: float
    metrics: dict[float, Metrics]
    notes: Sequence[str] = ()
    doubts: Sequence[str] = ()


def of_quadratic(job: Job, problem: Quadratic) -> Found:
    """Give exact expectations."""
    gossip, stops, notes = job.gossip, [*job.points(), math.inf], []
    plain, modes = exact.is_plain(gossip), gossip.n * problem.dimension
    if job.is_eq_2 or (job.parts.is_dsgd and not plain):
        if plain:
            whole("For a forecast, nodes times dimension", modes, 1, MAX_MODES)
        else:
            scope_of(gossip, analyze(gossip))
            notes.append(
                f"{gossip.name} is beyond the paper. The train loss and the largest step size hold "
                "for it, since the mean model does not feel the gossip; the rest needs one "
                "symmetric matrix."
            )
        limit, spectrum = 2 / problem.smoothness, job.spectrum() if plain else None
        predict = partial(additive.moments, problem, gossip.n, spectrum, job.step_size)
    else:
        whole("For this forecast, nodes times dimension", modes, 1, MAX_MODES // 100)
        limit = max_step_size(job.response(1), job.spectrum(), problem.curvatures(), None)
        arguments = problem, gossip.n, job.spectrum(), job.response(job.step_size)
        predict = partial(additive.moments_of_response, *arguments)
    found = predict(job.batch_size, stops) if job.step_size < limit else []
    return Found(limit, dict(zip(stops, found, strict=False)), notes)


def of_shared_ridge(job: Job, problem: LinearProblem) -> Found:
    """Follow the second moments of D-SGD, with noise that grows with the error."""
    dynamics = Dynamics(landscape(problem), job.gossip.n, job.spectrum(), job.batch_size)
    limit, points, notes = dynamics.max_step_size(), job.points(), []
    if not _nodes_look_alike(job.gossip):
        notes.append(
            f"The nodes of {job.gossip.name} do not all mix equally well, so the forecast is "
            "optimistic: errors come out too low, and the largest step size too high."
        )
    if job.step_size >= limit:
        return Found(limit, {}, notes)
    way = dynamics.follow(job.step_size, list(map(int, points)))
    found = dict(zip(points, way, strict=True)) | {math.inf: dynamics.steady(job.step_size)}
    return Found(limit, found, notes, [_NEAR_LIMIT] * (job.step_size > limit / 2))


def by_linearising(job: Job, problem: LinearProblem) -> Found:
    """Linearise about a centralised run, which is kept for the next topology."""
    from eigengossip.theory import linearised

    gossip, spectrum, settles = (
        job.gossip,
        list(job.spectrum()),
        problem.l2 or problem.model == "ridge",
    )
    if not (settles or job.rounds):
        raise ValueError("Logistic regression may never settle without l2; give that, or rounds.")
    response, scene = job.response(job.step_size), at_start(problem)
    work = (job.rounds or 1) * (gossip.n * job.batch_size * math.prod(problem.shape) + 10**5)
    if work > MAX_WORK:
        raise ValueError(
            f"This forecast follows one centralised run, and {job.rounds:,} rounds of it would "
            "take too long; use fewer, or leave them out for the steady state."
        )
    if job.is_eq_2:
        limit = Dynamics(scene, gossip.n, spectrum, job.batch_size).max_step_size()
    else:
        coupling = scene.coupling / job.batch_size
        limit = max_step_size(job.response(1), spectrum, scene.curvatures, coupling)
    if job.step_size >= limit:
        return Found(limit, {})

    def outlooks(stops: list[float]) -> dict[float, linearised.Outlook]:
        key = fingerprint(response.maps, job.step_size, gossip.n, job.batch_size, stops)
        if key not in (paths := _paths(problem)):
            settings = gossip, job.step_size, job.batch_size, stops
            paths[key] = linearised.Path(problem, as_analysed(job.parts), response, *settings)
            for old in list(paths)[:-_KEPT_PATHS]:
                del paths[old]
        return dict(zip(stops, paths[key].on(gossip, spectrum), strict=True))

    found = outlooks(job.points(_MEASURED_POINTS)[1:]) if job.rounds else {}
    found |= outlooks([math.inf]) if settles else {}
    last, doubts = found[job.rounds or math.inf], [_NEAR_LIMIT] * (job.step_size > limit / 2)
    if last.shift_by_pulls > _MOST_SKEW or last.shift > _MOST_SHIFT:
        cause = "Skewed data pull" if last.shift_by_pulls > _MOST_SKEW else "Noise drives"
        doubts.append(
            f"{cause} the nodes of {gossip.name} too far apart for a linear forecast, so it is "
            "outside its range, and the node loss may be several times too low; simulate."
        )
    metrics = {t: it.metrics for t, it in found.items()}
    if job.rounds:
        start = optimum.loss_at_zero(problem)
        metrics = {0: Metrics(start, start, 0.0, math.nan)} | metrics
    return Found(limit, metrics, doubts=doubts)


@optimum.once
def _paths(problem: LinearProblem) -> dict[str, Any]:
    return {}


def _contracting(gossip: Gossip) -> Iterator[Spectrum]:
    """Yield the spectrum of ``I - W``, having checked that no eigenvalue of W exceeds 1 in size."""
    for piece in exact.round_spectrum(gossip):
        if np.abs(1 - piece.rates).max() > 1 + 1e-9:
            raise ValueError(
                f"{gossip.name} has an eigenvalue outside [-1, 1], so it pushes nodes apart; "
                "correct its weights."
            )
        yield piece


def _nodes_look_alike(gossip: Gossip) -> bool:
    """Return whether the powers of W have constant diagonals, as far as they are checked."""
    network = gossip.network
    if gossip.schedule.closed_form:  # The regular ones look the same from every node.
        return 2 * network.link_count == network.n * network.max_degree
    power = matrix = gossip.schedule.mixing(0, 0).matrix()
    for exponent in range(_POWERS_CHECKED):
        power = power @ matrix if exponent else power
        if np.ptp(power.diagonal()) > 1e-9 or np.ptp((power * power).sum(axis=1)) > 1e-9:
            return False
    return True
