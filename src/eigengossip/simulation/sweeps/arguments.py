"""The arguments of `simulate`, parsed and checked against each other."""

from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

from eigengossip.algorithms.base import Algorithm
from eigengossip.algorithms.presets import algorithms
from eigengossip.core.limits import MAX_SEED, number, whole
from eigengossip.gossip.building.build import several
from eigengossip.gossip.core import Gossip
from eigengossip.problems.linear.problem import logistic
from eigengossip.problems.metrics import NAMES
from eigengossip.simulation.faults.settings import faults_of
from eigengossip.simulation.measures import Measures, measures_of
from eigengossip.simulation.recipe import dtype_of
from eigengossip.simulation.sweeps.options import MAX_RUNS, listed, values_of
from eigengossip.simulation.targets import COSTS, Target, criterion


class Arguments(SimpleNamespace):
    """The arguments of `simulate` by name. Those that are not listed here are as they were given.

    The faults are an option of ``grid``, and step sizes to tune are in ``step_size``.
    """

    topologies: list[Gossip]
    algorithm: list[Algorithm]
    step_size: list[float] | None
    seeds: list[int]
    grid: dict[str, list[Any]]
    tune: dict[str, list[Any]]
    metrics: Measures
    target: Target | None


def parse_arguments(given: dict[str, Any]) -> Arguments:
    """Return them. What a grid can vary is checked later, for each of its cells."""
    it = SimpleNamespace(**given)
    _check_combinations(it)
    it.topologies, it.algorithm = several(it.topologies), algorithms(it.algorithm)
    it.problem = logistic() if it.problem is None else it.problem
    it.seeds, it.dtype = _seeds(it.seeds), dtype_of(it.dtype)

    it.grid, it.tune = values_of(it.grid, it.problem), values_of(it.tune, it.problem)
    if it.faults:
        kinds = (str(faults_of(text) or "none") for text in listed(it.faults))
        it.grid["faults"] = list(dict.fromkeys(kinds))
    keys = [*it.grid, *it.tune, *([] if it.step_size is None else ["step_size"])]
    if twice := [key for key in keys if keys.count(key) > 1]:
        raise ValueError(f"{min(twice)} has two lists of values; keep one.")
    it.step_size = it.tune.pop("step_size", None if it.step_size is None else listed(it.step_size))

    it.metrics = measures_of(it.metrics)
    if clash := it.metrics.keys() & keys:
        raise ValueError(f"{min(clash)} is a metric and an option; call your metric otherwise.")
    if it.target is not None:
        it.target = Target.parse(it.target, [*NAMES, *it.metrics])
    criterion(it.tune_by, [*NAMES, *it.metrics, *COSTS[: 3 if it.links else 2]])
    return Arguments(**vars(it))


def _check_combinations(it: SimpleNamespace) -> None:
    number("checkpoint_seconds", it.checkpoint_seconds)
    if it.threads is not None:
        whole("threads", it.threads)
    if it.evaluations is not None:
        whole("evaluations", it.evaluations, 1, 10**6)
    if not (isinstance(it.executor, str | None) or hasattr(it.executor, "submit")):
        raise ValueError(
            "executor must be a concurrent.futures.Executor, a Dask client or a scheduler's "
            f"address, not a {type(it.executor).__name__}."
        )
    if it.rounds is not None and it.epochs is not None:
        raise ValueError("A run is counted in rounds or in epochs; give one of them.")
    if it.target is None and (it.stop_at_target or "target" in str(it.tune_by).lower()):
        raise ValueError("There is no target; give one, as in train_loss<0.1.")
    if (it.links is None) != (it.compute is None) or (it.parameters and it.links is None):
        raise ValueError("To model the time, give both links and compute, such as 25ms.")


def _seeds(seeds: int | Iterable[int]) -> list[int]:
    if not isinstance(seeds, Iterable) or isinstance(seeds, str):
        return list(range(whole("seeds", seeds, 1, MAX_RUNS)))
    return list(dict.fromkeys(whole("A seed", seed, 0, MAX_SEED) for seed in seeds))
