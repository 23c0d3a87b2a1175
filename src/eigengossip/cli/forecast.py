"""``eigengossip forecast``."""

import math
from functools import partial
from typing import Annotated, Any

import eigengossip as eg
from eigengossip.cli import groups
from eigengossip.cli.groups import BatchSize, ConstantOptions, DataOptions, GossipOptions
from eigengossip.cli.output import notice, print_json, print_table
from eigengossip.experiments.settings import step_sizes
from eigengossip.io.display import figure

_training = groups.panel("Training")
_METRICS = ("train_loss", "node_loss", "consensus_error")


def forecast(
    topologies: groups.Topologies,
    *,
    rounds: Annotated[
        int | None, _training("Default: the steady state alone.", **groups.COUNT)
    ] = None,
    batch_size: BatchSize = 1,
    algorithm: Annotated[str, _training("Any whose step is linear, such as `tracking`.")] = "dsgd",
    step_size: Annotated[
        list[str] | None,
        _training("One or several. Default: one for the problem.", *groups.LR, metavar="S[,S...]"),
    ] = None,
    as_json: groups.Json = False,
    data_options: DataOptions,
    constants: ConstantOptions,
    gossip_options: GossipOptions,
) -> None:
    """Predict losses, consensus error and the largest stable step size, without training.

    Example: `eigengossip forecast ring:32 torus:6x6 --lr 0.05 --rounds 1000`

    The default is ridge regression on the embedded digits.
    """
    grid = step_sizes(step_size) if step_size else None
    gossips = gossip_options.load(topologies)
    problem = data_options.load("ridge", constants)
    if grid is None:
        usual = problem.step_sizes()
        grid = [usual[len(usual) // 2]]
        notice(f"No step size was given, so it is {grid[0]:g}.")
    rule = groups.algorithm(algorithm) or "dsgd"
    predict = partial(eg.forecast, rounds=rounds, batch_size=batch_size, algorithm=rule)
    forecasts = [predict(gossip, problem, step_size=step) for gossip in gossips for step in grid]
    if as_json:
        print_json(list(map(_record, forecasts)))
    else:
        if rounds is not None:
            print(f"After {rounds:,} rounds")
            print_table([_line(row, row) for row in forecasts])
            print()
        if not any(math.isnan(row.steady_state.train_loss) for row in forecasts):
            print("In the steady state")
            print_table([_line(row, row.steady_state) for row in forecasts])
            print()
        exact = "Exact expectations over seeds."
        print(exact if forecasts[0].exact else "Estimates, from the moments of the data.")
    for note in dict.fromkeys(note for row in forecasts for note in row.notes):
        notice(note)


def _record(row: eg.Forecast) -> dict[str, Any]:
    steady = {name: getattr(row.steady_state, name) for name in _METRICS}
    curve = row.curve and {
        name: getattr(row.curve, name).tolist() for name in ("rounds", *_METRICS)
    }
    return vars(row) | {"steady_state": steady, "curve": curve}


def _line(row: eg.Forecast, values: eg.Forecast | eg.Metrics) -> dict[str, str]:
    cells = {
        name.replace("_", " "): figure(getattr(values, name)) if row.status == "ok" else row.status
        for name in _METRICS
    }
    limit = figure(row.max_step_size, digits=3)
    cells |= {"max step": limit, "in range": "yes" if row.in_range and row.status == "ok" else "no"}
    return {"topology": row.topology, "step": f"{row.step_size:g}", **cells}
