"""What training would give, without training."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from eigengossip.core.limits import number, whole
from eigengossip.gossip.build import Topology, topology
from eigengossip.gossip.core import Gossip
from eigengossip.io.display import html_table, picked
from eigengossip.problems.linear import LinearProblem
from eigengossip.problems.metrics import Curve, Metrics, evaluation_rounds
from eigengossip.problems.quadratic import Quadratic
from eigengossip.problems.task import Problem, require_problem
from eigengossip.spectral.spectrum import Spectrum
from eigengossip.theory import additive, exact, multiplicative
from eigengossip.theory.analysis import analyze
from eigengossip.theory.scope import scope_of

MAX_MODES = 10**8  # nodes times dimensions, for a quadratic
_POINTS = 50
_POWERS_CHECKED = 3
_UNSTABLE = Metrics(math.inf, math.inf, math.inf, math.nan)


@dataclass(frozen=True, eq=False)
class Forecast:
    """The expected `Metrics` of D-SGD, averaged over seeds. A number that is not known is NaN.

    Attributes
    ----------
    status
        ``ok``, or ``unstable`` if the step size is not below ``max_step_size``. The metrics are
        then infinite.
    exact
        True for a quadratic. For ridge regression it is a model, with the errors that
        ``docs/benchmarks.md`` reports.
    max_step_size
        The step size at which the mean squared error starts to grow without limit.
    train_loss, node_loss, consensus_error
        After ``rounds`` rounds, or in the steady state if that is None.
    steady_state, curve
        The limit after many rounds, and the way up to ``rounds``.
    notes
        Where the forecast is known to fall short, in sentences for the user.
    """

    topology: str
    step_size: float
    rounds: int | None
    status: str
    exact: bool
    max_step_size: float
    train_loss: float
    node_loss: float
    consensus_error: float
    steady_state: Metrics
    curve: Curve | None
    notes: tuple[str, ...]

    def _repr_html_(self) -> str:
        keys = "topology step_size status exact max_step_size train_loss node_loss consensus_error"
        return html_table([picked(self, keys)], *self.notes)


def forecast(
    gossip: Topology,
    problem: Problem,
    *,
    step_size: float,
    rounds: int | None = None,
    batch_size: int = 1,
) -> Forecast:
    """Forecast what `simulate` would give for a `quadratic` or for `ridge` regression.

    A data set is measured once, in a few passes, and the result is kept with the problem. After
    that a topology costs its eigenvalues and one linear solve.

    Parameters
    ----------
    rounds
        Leave it out for the steady state alone, which is quicker.

    Examples
    --------
    >>> import eigengossip as eg
    >>> ring = forecast("ring:32", eg.ridge("digits", l2=0.01), step_size=0.02, rounds=1000)
    >>> round(ring.train_loss, 3), round(ring.max_step_size, 3), ring.status
    (0.184, 0.173, 'ok')
    """
    step_size = number("step_size", step_size, positive=True)
    batch_size = whole("batch_size", batch_size)
    points = (
        [] if rounds is None else evaluation_rounds(whole("rounds", rounds, 1, 10**15), _POINTS)
    )
    gossip, problem = topology(gossip), require_problem(problem)
    plain = exact.is_plain(gossip) and gossip.local_steps == 1

    predict: Callable[[], list[Metrics]]
    if isinstance(problem, Quadratic):
        limit, notes = 2 / problem.smoothness, _quadratic_notes(gossip, problem, plain)
        spectrum = _contracting(gossip) if plain else None
        arguments = problem, gossip.n, spectrum, step_size, batch_size
        predict = partial(additive.moments, *arguments, [*points, math.inf])
    else:
        ridge = _require_shared_ridge(gossip, problem, plain)
        spectrum = _contracting(gossip)
        scene = multiplicative.landscape(ridge)
        dynamics = multiplicative.Dynamics(scene, gossip.n, spectrum, batch_size)
        limit = dynamics.max_step_size()
        notes = _ridge_notes(gossip, step_size / limit)

        def predict() -> list[Metrics]:
            return [*dynamics.follow(step_size, points), dynamics.steady(step_size)]

    stable = step_size < limit
    *way, steady = predict() if stable else [_UNSTABLE]
    last = way[-1] if way else steady
    return Forecast(
        topology=gossip.name,
        step_size=step_size,
        rounds=points[-1] if points else None,
        status="ok" if stable else "unstable",
        exact=isinstance(problem, Quadratic),
        max_step_size=limit,
        train_loss=last.train_loss,
        node_loss=last.node_loss,
        consensus_error=last.consensus_error,
        steady_state=steady,
        curve=Curve.of(dict(zip(points, way, strict=True))) if way else None,
        notes=notes,
    )


def _contracting(gossip: Gossip) -> Iterator[Spectrum]:
    """Yield the spectrum of ``I - W``, having checked that no eigenvalue of W exceeds 1 in size."""
    for piece in exact.round_spectrum(gossip):
        if np.abs(1 - piece.rates).max() > 1 + 1e-9:
            raise ValueError(
                f"{gossip.name} has an eigenvalue outside [-1, 1], so it pushes nodes apart; "
                "correct its weights."
            )
        yield piece


def _quadratic_notes(gossip: Gossip, problem: Quadratic, plain: bool) -> tuple[str, ...]:
    if plain:
        whole("For a forecast, nodes times dimension", gossip.n * problem.dimension, 1, MAX_MODES)
        return ()
    scope_of(gossip, analyze(gossip))
    return (
        f"{gossip.name} is beyond the paper. The train loss and the largest step size hold for it, "
        "since the mean model does not feel the gossip; the rest needs one symmetric matrix.",
    )


def _require_shared_ridge(gossip: Gossip, problem: Problem, plain: bool) -> LinearProblem:
    if not isinstance(problem, LinearProblem) or problem.model != "ridge":
        raise ValueError(
            "A forecast needs a quadratic loss, whose moments follow a linear recurrence; "
            "use ridge regression or a quadratic (--model), or simulate."
        )
    if str(problem.partition) != "shared":
        raise ValueError(
            f"A ridge forecast needs nodes that draw from one distribution, and with "
            f"{problem.partition} each has examples of its own; use the shared partition, or "
            "simulate."
        )
    if not plain:
        raise ValueError(
            f"A ridge forecast works in the eigenbasis of one symmetric matrix, and {gossip.name} "
            "has none; compare noise gains with analyze, or simulate."
        )
    return problem


def _ridge_notes(gossip: Gossip, share: float) -> tuple[str, ...]:
    notes = []
    if not _nodes_look_alike(gossip):
        notes.append(
            f"The nodes of {gossip.name} do not all mix equally well, so the forecast is "
            "optimistic: errors come out too low, and the largest step size too high."
        )
    if 0.5 < share < 1:
        notes.append("Above half the largest step size, forecasts tend to be optimistic.")
    return tuple(notes)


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
