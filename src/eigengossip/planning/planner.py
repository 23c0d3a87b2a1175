"""The one way to plan."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from eigengossip.algorithms.base import Algorithm
from eigengossip.algorithms.composed import Composed
from eigengossip.algorithms.presets import Algorithms, algorithms
from eigengossip.algorithms.rules.dsgd import Baseline
from eigengossip.core.limits import MAX_SEED, number, require_memory, whole
from eigengossip.gossip.build import Topology
from eigengossip.io.display import duration
from eigengossip.planning import rates, sampling
from eigengossip.planning.options import Option, options
from eigengossip.planning.race import Race
from eigengossip.planning.result import Candidate, Plan
from eigengossip.planning.trials import Target, Track, step_size
from eigengossip.problems.constants import Constants
from eigengossip.problems.linear import logistic
from eigengossip.problems.task import Problem, require_problem
from eigengossip.timing import units
from eigengossip.timing.links import Links, read_links
from eigengossip.timing.rounds import Machines

LOCAL_STEPS = 1, 4, 16, 64
_USUAL_PARAMETERS, _USUAL_COMPUTE = 10**6, 0.01
_SKEWED = 0.3  # the zeta, as a share of sigma, from which tracking may pay
_WORTH_SAYING = 0.85


def plan(
    links: Links | Topology | int,
    problem: Problem | Constants | None = None,
    *,
    target_loss: float | None = None,
    target_accuracy: float | None = None,
    rounds: int | None = None,
    max_rounds: int | None = None,
    batch_size: int | None = None,
    parameters: int | None = None,
    compute: float | str | None = None,
    algorithm: Algorithms | None = None,
    local_steps: int | Iterable[int] = LOCAL_STEPS,
    routed: bool = False,
    seeds: int | None = None,
    seed: int = 0,
    progress: Callable[[str], None] | None = None,
) -> Plan:
    """Find the topology, weights, algorithm and step size that reach a target soonest.

    Parameters
    ----------
    links
        From `read_links`, or anything that it reads with its defaults.
    problem
        As for `simulate`. Given `Constants` instead, the plan is by theory alone.
    target_loss, target_accuracy
        What the nodes' own models must reach, on average; for theory, an excess loss.
    rounds
        Without a target, it is the loss that all-reduce reaches in so many rounds. The default is
        300, or 100 for a problem in PyTorch.
    max_rounds
        After how many a simulated run is given up. The default is ten times all-reduce's.
    batch_size
        Each node's. The default is 16.
    parameters, compute
        The size of the model to send, and a node's time for a minibatch, such as ``"25ms"``. By
        default they are the problem's own, timed on this machine. Give them to let a small problem
        stand in for a large one.
    algorithm
        Those to try on each gossip. The default is ``dsgd``, and on skewed data ``tracking`` too.
    local_steps
        The numbers of rounds between two exchanges to try.
    routed
        Let nodes gossip that have no link of their own. All-reduce may always use such paths.
    seeds, seed
        How many fresh seeds judge the best few (default 8, or 3 in PyTorch), and the one before
        them, on which all are tuned.
    progress
        Called with the name of each candidate that is about to be simulated.

    Examples
    --------
    >>> import eigengossip as eg
    >>> slow = eg.read_links(8, latency="5ms", bandwidth="100Mbit")
    >>> plan(slow, Constants(noise=1), parameters=4_000_000, compute="50ms", local_steps=1)
    Plan('one-peer exponential': 10.2 min by theory)
    """
    links = links if isinstance(links, Links) else read_links(links)
    problem = logistic() if problem is None else problem
    data = None if isinstance(problem, Constants) else require_problem(problem)
    if not data and (max_rounds, batch_size, seeds) != (None, None, None):
        raise ValueError(
            "Theory runs nothing, and its noise is that of a whole minibatch; leave out the batch "
            "size, the seeds and the most rounds."
        )
    target, cheap = _target(target_loss, target_accuracy, data), not data or data.side_by_side
    rounds = whole("rounds", (300 if cheap else 100) if rounds is None else rounds, 1, 10**9)
    most = None if max_rounds is None else whole("max_rounds", max_rounds, 1, 10**9)
    seeds = whole("seeds", (8 if cheap else 3) if seeds is None else seeds, 1, 1000)
    batch_size = whole("batch_size", 16 if batch_size is None else batch_size)
    seed = whole("seed", seed, 0, MAX_SEED)
    listed = local_steps if isinstance(local_steps, Iterable) else [local_steps]
    gaps = sorted({whole("local_steps", every, 1, 10**6) for every in listed}) or [1]
    methods = [] if algorithm is None else algorithms(algorithm)
    if any(isinstance(Composed.of(method).rule, Baseline) for method in methods):
        raise ValueError("A plan always tries all-reduce and local SGD; name gossip algorithms.")

    notes = [*links.notes, *(data.notes if data else ())]
    machines = _machines(links, data, batch_size, parameters, compute, notes)
    constants = (
        problem
        if isinstance(problem, Constants)
        else sampling.measure_spread(problem, links.n, batch_size, seed)
    )
    skewed = constants.heterogeneity > _SKEWED * constants.noise
    field = options(machines, methods or algorithms(["dsgd", *["tracking"] * skewed]), gaps, routed)
    if data is None:
        target, candidates = _by_theory(field, constants, target, rounds, notes)
    else:
        race = Race(Track(data, batch_size, rounds, target), constants, seed, most, progress)
        target, candidates = _by_race(field, race, seeds, notes)
    notes += _advice(candidates[0], machines, gaps, routed, methods)
    return Plan(
        candidates=tuple(candidates),
        considered=tuple((it.name, it.seconds_per_round, it.noise_gain) for it in field),
        basis="simulation" if data else "theory",
        target=target,
        noise=constants.noise,
        heterogeneity=constants.heterogeneity,
        links=links,
        parameters=machines.parameters,
        compute_seconds=machines.compute,
        workload=_described(data, batch_size),
        notes=tuple(notes),
    )


def _target(loss: float | None, accuracy: float | None, problem: Problem | None) -> Target:
    """Return the target, whose value is NaN if it is still to be picked."""
    if accuracy is None:
        value = math.nan if loss is None else number("target_loss", loss, positive=True)
        return Target("node_loss" if problem else "excess_loss", value)
    if loss is not None:
        raise ValueError("A plan has one target; keep either the loss or the accuracy.")
    if not (problem and problem.settings().get("classes")):
        raise ValueError("Only a model of classes has an accuracy; give a target loss instead.")
    return Target("test_accuracy", number("target_accuracy", accuracy, positive=True, most=1))


def _machines(
    links: Links,
    problem: Problem | None,
    batch_size: int,
    parameters: int | None,
    compute: float | str | None,
    notes: list[str],
) -> Machines:
    given_size = None if parameters is None else whole("parameters", parameters, 1, 10**15)
    given_time = None if compute is None else units.compute_seconds(compute)
    size, time, how = _USUAL_PARAMETERS, _USUAL_COMPUTE, ("assumed", "assumed")
    if problem:
        job = f"Simulating {links.n} nodes with a batch size of {batch_size:,}"
        require_memory(48 * sum(problem.footprint(links.n, batch_size)), job, "use a smaller model")
        size, time = sampling.size_and_pace(problem, batch_size)
        how = "the model's own", "timed on this machine"
    machines = Machines(links, given_size or size, time if given_time is None else given_time)
    of_size = "" if given_size else f" ({how[0]}; --parameters)"
    of_time = "" if compute is not None else f" ({how[1]}; --compute)"
    notes.append(
        f"A model is {machines.parameters:,} float32 numbers{of_size}, and a minibatch takes a "
        f"node {duration(machines.compute)}{of_time}."
    )
    return machines


def _by_theory(
    field: list[Option], constants: Constants, target: Target, rounds: int, notes: list[str]
) -> tuple[Target, list[Candidate]]:
    number("squared_distance", constants.squared_distance, positive=True)
    if math.isnan(target.value):
        target = target._replace(
            value=float(f"{rates.loss_after(field[0], constants, rounds):.2g}")
        )
        notes.append(_picked(target, rounds))
    notes.append(
        "This ranking is theory, not a simulation: its rounds and step sizes are orders of "
        "magnitude, and its zeta is a worst case. Give data (--data) to race the candidates."
    )
    return target, rates.shortlist(field, constants, target.value)


def _by_race(
    field: list[Option], race: Race, seeds: int, notes: list[str]
) -> tuple[Target, list[Candidate]]:
    from threadpoolctl import threadpool_limits

    asked, rounds = race.track.target, race.track.rounds
    with threadpool_limits(1, "blas"):
        entries = race.run(field, seeds)
    if math.isnan(asked.value):
        notes.append(_picked(race.track.target, rounds))
    most = race.most_rounds
    stopped = [it.option.seconds_per_round for it in entries if math.isinf(it.seconds)]
    if 2 * most * min(stopped, default=math.inf) < entries[0].seconds:
        notes.append(
            f"Some candidates were given up after {most:,.0f} rounds, with time in hand; "
            "--max-rounds gives them more."
        )
    found = [Candidate.of(it.option, step_size(it.rung), it.rounds, it.trials) for it in entries]
    return race.track.target, found


def _picked(target: Target, rounds: int) -> str:
    return (
        f"No target was given, so it is {target}, about what all-reduce reaches in {rounds:,} "
        "rounds; --target-loss, --target-accuracy or --rounds set another."
    )


def _advice(
    best: Candidate, machines: Machines, gaps: list[int], routed: bool, methods: list[Algorithm]
) -> Iterator[str]:
    if not (routed or machines.links.network.complete):
        yield "All-reduce may join nodes that have no link; --routed lets gossip do so too."
    if best.gossip.local_steps == gaps[-1] > 1:
        yield (
            "The best candidate takes the most local steps tried; "
            f"--local-steps {gaps[-1]},{4 * gaps[-1]} tries more."
        )
    for method in (
        algorithms("bfloat16,overlap") if best.algorithm == "dsgd" and not methods else ()
    ):
        pace = machines.seconds_per_round(best.gossip, method)
        if pace < _WORTH_SAYING * best.seconds_per_round:
            yield (
                f"The algorithm {method.name} would cut its round to {duration(pace)}; "
                f"--algorithm dsgd,{method.name} races it."
            )


def _described(problem: Problem | None, batch_size: int) -> dict[str, Any]:
    if problem is None:
        return {}
    settings = problem.settings()
    if "data" in settings:
        settings = {key: settings[key] for key in ("model", "data", "partition", "l2")}
    if factory := getattr(problem, "factory", None):
        settings["model"] = factory.reference
    return settings | {"batch_size": batch_size}
