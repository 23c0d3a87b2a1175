"""What training would give, without training."""

import math
from dataclasses import dataclass

from eigengossip.algorithms.base import Algorithm
from eigengossip.algorithms.composed import Composed
from eigengossip.algorithms.presets import one_algorithm
from eigengossip.core.limits import number, whole
from eigengossip.gossip.building.build import Topology, topology
from eigengossip.io.display import html_table, picked
from eigengossip.problems.linear.problem import LinearProblem
from eigengossip.problems.metrics import Curve, Metrics
from eigengossip.problems.quadratic import Quadratic
from eigengossip.problems.task import Problem, require_problem
from eigengossip.theory.forecasting.job import Job
from eigengossip.theory.forecasting.linearised import Surveyable
from eigengossip.theory.forecasting.models import (
    of_linear_model,
    of_network,
    of_quadratic,
    of_shared_ridge,
)
from eigengossip.theory.stability import resolved

_UNKNOWN = Metrics(math.nan, math.nan, math.nan, math.nan)
_UNSTABLE = Metrics(math.inf, math.inf, math.inf, math.nan)


@dataclass(frozen=True, eq=False)
class Forecast:
    """The expected `Metrics`, averaged over seeds. A number that is not known is NaN.

    Attributes
    ----------
    status
        ``ok``, or ``unstable`` if the step size is not below ``max_step_size``. The metrics are
        then infinite.
    exact
        True for a quadratic. On data it is an estimate, and the manual's benchmarks give its error.
    max_step_size
        The step size at which the mean squared error starts to grow without limit. For logistic
        regression, whose gradients are bounded, it is that of the loss's curvature at the start.
        For a network it is not known.
    train_loss, node_loss, consensus_error
        After ``rounds`` rounds, or in the steady state if that is None.
    steady_state, curve
        The limit after many rounds, and the curve up to ``rounds``.
    notes
        Where the forecast is known to fall short, in sentences for the user.
    in_range
        False where errors beyond 15% are to be expected. A note then says why.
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
    algorithm: str = "dsgd"
    in_range: bool = True

    def _repr_html_(self) -> str:
        keys = "topology algorithm step_size status exact max_step_size"
        keys += " train_loss node_loss consensus_error"
        return html_table([picked(self, keys)], *self.notes)


def forecast(
    gossip: Topology,
    problem: Problem,
    *,
    step_size: float,
    rounds: int | None = None,
    batch_size: int = 1,
    algorithm: Algorithm | str = "dsgd",
) -> Forecast:
    """Forecast what `simulate` would give for a `quadratic`, a linear model or a network.

    What is measured on the data is kept with the problem. After that, another topology of the same
    size costs little more than its eigenvalues.

    Parameters
    ----------
    rounds
        Leave it out for the steady state alone, which is quicker.
    algorithm
        Any whose step is linear, which rules out Adam and codecs other than ``bfloat16``.

    Examples
    --------
    >>> import eigengossip as eg
    >>> ring = forecast("ring:32", eg.ridge("digits", l2=0.01), step_size=0.02, rounds=1000)
    >>> round(ring.train_loss, 3), round(ring.max_step_size, 3), ring.status
    (0.184, 0.173, 'ok')
    """
    step_size = number("step_size", step_size, positive=True)
    batch_size = whole("batch_size", batch_size)
    rounds = None if rounds is None else whole("rounds", rounds, 1, 10**15)
    given, problem, method = topology(gossip), require_problem(problem), one_algorithm(algorithm)
    gossip = method.gossip(given) if method.name != "dsgd" else given
    parts = Composed.of(resolved(method, gossip))
    job = Job(gossip, parts, step_size, batch_size, rounds)
    if isinstance(problem, Quadratic):
        found = of_quadratic(job, problem)
    elif isinstance(problem, Surveyable):
        found = of_network(job, problem)
    elif not isinstance(problem, LinearProblem):
        raise ValueError(
            "Forecasts cover quadratics, ridge and logistic regression on the CPU, and networks; "
            "for another problem, compare noise gains with analyze, or simulate."
        )
    elif (problem.model, str(problem.partition)) == ("ridge", "shared") and job.is_static_dsgd:
        found = of_shared_ridge(job, problem)
    else:
        found = of_linear_model(job, problem)
    curve = {t: metrics for t, metrics in found.metrics.items() if t < math.inf}
    steady = found.metrics.get(math.inf, _UNKNOWN if curve else _UNSTABLE)
    last = curve[max(curve)] if curve else steady
    return Forecast(
        topology=given.name,
        step_size=step_size,
        rounds=rounds,
        status="ok" if found.metrics else "unstable",
        exact=isinstance(problem, Quadratic),
        max_step_size=found.limit,
        train_loss=last.train_loss,
        node_loss=last.node_loss,
        consensus_error=last.consensus_error,
        steady_state=steady,
        curve=Curve.of({int(t): it for t, it in curve.items()}) if curve else None,
        notes=(*found.out_of_range, *found.notes),
        algorithm=method.name,
        in_range=not found.out_of_range,
    )
