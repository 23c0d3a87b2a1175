"""Forecasts that match a sweep."""

import warnings

from eigengossip.gossip.building.build import Topology, several
from eigengossip.problems.task import Problem, require_problem
from eigengossip.simulation.sweep import Sweep
from eigengossip.theory.forecasting.forecasts import Forecast, forecast


def forecast_sweep(
    sweep: Sweep, topologies: Topology | list[Topology], problem: Problem
) -> list[Forecast]:
    """Forecast each row of a sweep at its best step size, for `plot_curves`.

    Give the topologies and the problem that it was run with. What no forecast covers is left out,
    with a warning that says why.
    """
    settings, gossips = sweep.settings, {gossip.name: gossip for gossip in several(topologies)}
    for key, value in require_problem(problem).settings().items():
        if settings.get(key) != value:
            raise ValueError(f"The sweep has another {key}; give the problem that it was run with.")
    shared = {key: settings[key] for key in ("rounds", "batch_size")}
    decay = settings["weight_decay"]  # It is listed by algorithm only if each has its default.
    plain = settings["step_schedule"] == "constant" and (isinstance(decay, dict) or not decay)
    found, reasons = [], []
    for row in sweep.summary():
        if row.options.items() - {("faults", "none")} or "epochs" in settings:
            reasons.append("Forecasts do not cover faults, epochs or the options of a grid.")
        elif not plain:
            reasons.append("Forecasts need a constant step size and no weight decay.")
        elif row.topology in gossips:
            try:
                one = forecast(
                    gossips[row.topology],
                    problem,
                    step_size=row.step_size,
                    algorithm=row.algorithm,
                    **shared,
                )
            except ValueError as error:
                reasons.append(str(error))
                continue
            if one.status == "ok":
                found.append(one)
            else:
                limit = f"{one.max_step_size:.3g}"
                reasons.append(
                    f"{row.topology} has no forecast, as its step size is above {limit}."
                )
    for reason in dict.fromkeys(reasons):
        warnings.warn(reason, stacklevel=2)
    return found
