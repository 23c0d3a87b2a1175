"""The forecast for each kind of problem, with what it covers and where it falls short."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from eigengossip.core.limits import whole
from eigengossip.gossip.core import Gossip
from eigengossip.io.fingerprints import fingerprint
from eigengossip.problems.linear import optimum
from eigengossip.problems.linear.problem import LinearProblem
from eigengossip.problems.metrics import Metrics
from eigengossip.problems.quadratic import Quadratic
from eigengossip.theory.assumption import require_covered
from eigengossip.theory.forecasting import additive, central
from eigengossip.theory.forecasting.job import Job
from eigengossip.theory.forecasting.linearised import Linearisation, Prediction, Survey, Surveyable
from eigengossip.theory.forecasting.multiplicative import (
    Dynamics,
    at_start,
    max_step_size,
    principal_axes,
)
from eigengossip.theory.gains import exact
from eigengossip.theory.response import Response

MAX_MODES = 10**8  # nodes times dimensions, for a quadratic
MAX_WORK = 10**12  # parameters times examples, in a centralised run
_LINEAR_POINTS, _NETWORK_POINTS, _MOST_KEPT = 8, 4, 16
_LINEARISATIONS: WeakKeyDictionary[Any, dict[str, Linearisation]] = WeakKeyDictionary()
#: The shifts of an output up to which linearising holds: by the nodes' own data, and in all.
_MOST_DRIFT, _MOST_SHIFT = 0.2, {"logistic": 1.5, "ridge": 1.5}
_MOST_EXCESS = 0.1  # of a network's loss
_OF_NETWORKS = "Forecasts of networks have been checked on small ones without normalisation only."
_NEAR_LIMIT = "Above half the largest step size, a forecast is outside its range."
_POWERS_CHECKED = 3


class Found(NamedTuple):
    """The largest step size, the metrics by round if the step is below it, and notes on them."""

    limit: float
    metrics: dict[float, Metrics]
    notes: Sequence[str] = ()
    out_of_range: Sequence[str] = ()


def of_quadratic(job: Job, problem: Quadratic) -> Found:
    """Give exact expectations."""
    gossip, stops, notes = job.gossip, [*job.points(), math.inf], []
    modes, limit, spectrum = gossip.n * problem.dimension, 2 / problem.smoothness, None
    algorithm: Response | float = job.step_size
    if job.is_static_dsgd:
        whole("For a forecast, nodes times dimension", modes, 1, MAX_MODES)
        spectrum = job.spectrum()
    elif job.parts.is_dsgd and not exact.is_plain(gossip):
        require_covered(gossip)
        notes.append(
            f"{gossip.name} is beyond the paper. The train loss and the largest step size hold "
            "for it, since gossip does not change the mean model; the rest needs one symmetric "
            "matrix."
        )
    else:
        whole("For this forecast, nodes times dimension", modes, 1, MAX_MODES // 100)
        limit = max_step_size(job.response(1), job.spectrum(), problem.curvatures(), None)
        spectrum, algorithm = job.spectrum(), job.response(job.step_size)
    if job.step_size >= limit:
        return Found(limit, {}, notes)
    found = additive.moments(problem, gossip.n, spectrum, algorithm, job.batch_size, stops)
    return Found(limit, dict(zip(stops, found, strict=True)), notes)


def of_shared_ridge(job: Job, problem: LinearProblem) -> Found:
    """Follow the second moments of D-SGD, with noise that grows with the error."""
    dynamics = Dynamics(principal_axes(problem), job.gossip.n, job.spectrum(), job.batch_size)
    limit, points, notes = dynamics.max_step_size(), job.points(), []
    if not _nodes_look_alike(job.gossip):
        notes.append(
            f"The nodes of {job.gossip.name} do not all mix equally well, so the forecast is "
            "optimistic: errors come out too low, and the largest step size too high."
        )
    if job.step_size >= limit:
        return Found(limit, {}, notes)
    curve = dynamics.follow(job.step_size, list(map(int, points)))
    found = dict(zip(points, curve, strict=True)) | {math.inf: dynamics.steady(job.step_size)}
    return Found(limit, found, notes, [_NEAR_LIMIT] * (job.step_size > limit / 2))


def of_linear_model(job: Job, problem: LinearProblem) -> Found:
    """Linearise about a centralised run."""
    gossip, settles = job.gossip, problem.l2 or problem.model == "ridge"
    if not (settles or job.rounds):
        raise ValueError("Logistic regression may never settle without l2; give that, or rounds.")
    _require_work(job, math.prod(problem.shape))
    axes = at_start(problem)
    if job.is_static_dsgd:
        limit = Dynamics(axes, gossip.n, job.spectrum(), job.batch_size).max_step_size()
    else:
        coupling = axes.coupling / job.batch_size
        limit = max_step_size(job.response(1), job.spectrum(), axes.curvatures, coupling)
    if job.step_size >= limit:
        return Found(limit, {})
    predict = partial(_predictions, job, problem, partial(central.survey, problem))
    found = predict(job.points(_LINEAR_POINTS)[1:]) if job.rounds else {}
    found |= predict([math.inf]) if settles else {}
    last, out_of_range = found[job.rounds or math.inf], [_NEAR_LIMIT] * (job.step_size > limit / 2)
    if (non_iid := last.shift_by_pulls > _MOST_DRIFT) or last.shift > _MOST_SHIFT[problem.model]:
        out_of_range.append(_too_far("Non-IID data pull" if non_iid else "Noise drives", gossip))
    start = optimum.loss_at_zero(problem)
    metrics: dict[float, Metrics] = {0: Metrics(start, start, 0.0, math.nan)} if job.rounds else {}
    return Found(
        limit, metrics | {t: it.metrics for t, it in found.items()}, out_of_range=out_of_range
    )


def of_network(job: Job, problem: Surveyable) -> Found:
    """Linearise about a few centralised runs, if all nodes have like data."""
    settings = problem.settings()
    if not job.rounds or settings["partition"].partition(",")[0] not in ("shared", "iid"):
        raise ValueError(
            "The forecast of a network needs rounds, and the shared or the iid partition, as it is "
            "a quarter too low on non-IID data; give those, or simulate."
        )
    _require_work(job, settings["parameters"])
    found = _predictions(job, problem, problem.survey, job.points(_NETWORK_POINTS)[1:])
    metrics = {t: it.metrics for t, it in found.items()}
    if not math.isfinite((last := metrics[job.rounds]).node_loss):
        return Found(math.nan, {})
    far = last.node_loss > (1 + _MOST_EXCESS) * last.train_loss
    return Found(math.nan, metrics, [_OF_NETWORKS], [_too_far("Noise drives", job.gossip)] * far)


def _predictions(
    job: Job, problem: Any, survey: Callable[[Job, list[float]], Survey], stops: list[float]
) -> dict[float, Prediction]:
    """Keep the last few centralised runs of a problem, for other topologies of their size."""
    n, spectrum, response = job.gossip.n, list(job.spectrum()), job.response(job.step_size)
    kept = _LINEARISATIONS.setdefault(problem, {})
    if (key := fingerprint(response.maps, job.step_size, n, job.batch_size, stops)) not in kept:
        kept[key] = Linearisation(survey(job, stops), response, stops)
        for old in list(kept)[:-_MOST_KEPT]:
            del kept[old]
    return dict(zip(stops, kept[key].on(job.gossip, spectrum), strict=True))


def _require_work(job: Job, parameters: int) -> None:
    if (job.rounds or 1000) * (job.gossip.n * job.batch_size * parameters + 10**5) > MAX_WORK:
        raise ValueError(
            f"This forecast follows a centralised run on the examples of {job.gossip.n:,} nodes, "
            "which would take too long; use fewer rounds or fewer nodes."
        )


def _too_far(cause: str, gossip: Gossip) -> str:
    return (
        f"{cause} the nodes of {gossip.name} too far apart for a linear forecast, so it is outside "
        "its range, and may be wrong by a factor of several; simulate."
    )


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
