"""The one way to plan."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from threadpoolctl import threadpool_limits

from eigengossip.algorithms.base import Algorithm
from eigengossip.algorithms.composed import Composed
from eigengossip.algorithms.layout import Layout
from eigengossip.algorithms.presets import Algorithms, algorithms, one_algorithm
from eigengossip.algorithms.rules.dsgd import Baseline
from eigengossip.core.limits import MAX_SEED, choice, number, require_memory, whole
from eigengossip.gossip.building.build import Topology
from eigengossip.io.display import duration
from eigengossip.planning import bases, sampling
from eigengossip.planning.candidate import Candidate
from eigengossip.planning.comparison import Comparison
from eigengossip.planning.options import optimizer_of
from eigengossip.planning.result import LARGE, Plan
from eigengossip.planning.search import Keys, Search
from eigengossip.planning.trials import Target, TrialRunner
from eigengossip.problems.constants import Constants
from eigengossip.problems.linear.problem import logistic
from eigengossip.problems.task import Problem, require_problem
from eigengossip.theory.loss.formula import ROUNDS, usual_rounds
from eigengossip.timing.links import Links, read_links
from eigengossip.timing.rounds import Machines, machines_of

#: For each basis of a plan, the steps between exchanges and the outer momenta that it tries.
LOCAL_STEPS = {"costs": (1, 4, 8, 16, 32, 64, 128, 256, 512), "simulation": (1, 4, 16, 64)}
LOCAL_STEPS["theory"] = LOCAL_STEPS["simulation"]
MOMENTA = {"costs": (0.7,), "simulation": (None, 0.9, 0.5), "theory": (None,)}
_USUAL_PARAMETERS, _USUAL_COMPUTE, _LARGE_COMPUTE = 10**6, 0.01, 1.0
_LEAST_COMPUTE = 1e-9


def plan(
    links: Links | Topology | int,
    problem: Problem | Constants | None = None,
    *,
    target_loss: float | None = None,
    target_accuracy: float | None = None,
    rounds: int | None = None,
    max_rounds: int | None = None,
    batch_size: int | None = None,
    parameters: int | Layout | None = None,
    compute: float | str | None = None,
    algorithm: Algorithms | None = None,
    optimizer: str | Iterable[str] | None = None,
    local_steps: int | Iterable[int] | None = None,
    minimize: str = "time",
    transport: str = "sites",
    survive: bool = False,
    simulate: bool | None = None,
    routed: bool = False,
    seeds: int | None = None,
    seed: int = 0,
    progress: Callable[[str], None] | None = None,
) -> Plan:
    """Find the topology, weights, algorithm and learning rate that reach a target soonest.

    Ctrl-C ends the search, and the best so far is returned.

    Parameters
    ----------
    links
        From `read_links`, or anything that it reads with its defaults.
    problem
        As for `simulate`. Given `Constants` instead, the plan is by theory alone. The default is
        logistic regression on the digits, as a stand-in.
    target_loss, target_accuracy
        What the nodes' own models must reach, on average; for theory, an excess loss.
    rounds
        Without a target, it is the loss that all-reduce reaches in so many rounds. The default is
        300, or 100 for a problem in PyTorch. Where nothing is trained, this is the length of the
        job under DDP, and a note says what the default is.
    max_rounds
        After how many a simulated run is stopped. The default is ten times all-reduce's.
    batch_size
        Each node's. The default is 16.
    parameters, compute
        The size of the model to send, and a node's time for a minibatch, such as ``"25ms"``. By
        default they are the problem's own, timed on this machine. Give them to let a small problem
        stand in for a large one. A `Layout`, as from `eigengossip.torch.layout`, also gives the
        shapes and the type.
    algorithm
        Those to try on each gossip, as they are. By default the plan composes its own.
    optimizer
        Those to try under all-reduce, whose best all candidates then use. The default is ``adamw``
        for text, ``sgd`` and ``adamw`` for other networks, and else ``sgd``. Where nothing is
        trained, it is ``adamw`` and ``muon``, and DDP with the first sets the target.
    local_steps
        The numbers of rounds between two exchanges to try.
    minimize
        ``time``, or ``dollars`` for the sites' egress and hourly prices.
    transport
        As for `seconds_per_round`.
    survive
        Recommend only what runs with ``survive=True``, and count the memory that this takes.
    simulate
        False trains nothing, and takes the steps to the target from `loss_gap`. That is the default
        from 100M ``parameters`` on, if there is no problem and no target.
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
    >>> links = eg.read_links(4, latency="50ms", bandwidth="1Gbit")
    >>> found = plan(links, parameters=1_300_000_000, compute="2s")
    >>> found.basis, found.best.compute_share > 0.9
    ('costs', True)
    """
    links = links if isinstance(links, Links) else read_links(links)
    layout = parameters if isinstance(parameters, Layout) else None
    parameters = parameters.width if isinstance(parameters, Layout) else parameters
    parameters = None if parameters is None else whole("parameters", parameters, 1, 10**15)
    of_runs = max_rounds, batch_size, seeds
    asked = any(it is not None for it in (problem, target_loss, target_accuracy, *of_runs))
    basis, data = _basis(problem, simulate, asked, parameters), None
    if basis == "simulation":
        data = require_problem(logistic() if problem is None else problem)
    elif of_runs != (None, None, None):
        raise ValueError(
            "Theory runs nothing, and its noise is that of a whole minibatch; leave out the batch "
            "size, the seeds and the most rounds."
        )
    target, cheap = _target(target_loss, target_accuracy, data), not data or data.side_by_side
    notes = [*links.notes, *(data.notes if data else ())]
    if rounds is None and basis == "costs":
        rounds = _usual_rounds(parameters or 0, notes)
    rounds = whole("rounds", (300 if cheap else 100) if rounds is None else rounds, 1, 10**9)
    most = None if max_rounds is None else whole("max_rounds", max_rounds, 1, 10**9)
    seeds = whole("seeds", (8 if cheap else 3) if seeds is None else seeds, 1, 1000)
    batch_size = whole("batch_size", 16 if batch_size is None else batch_size)
    seed = whole("seed", seed, 0, MAX_SEED)
    own_size, own_time = _own_size_and_time(data, links.n, batch_size, parameters)
    time = f"{own_time}s" if compute is None else compute
    machines = machines_of(links, parameters or own_size, time, transport)
    machines = replace(machines, itemsize=layout.itemsize if layout else 4, survive=survive)
    notes += _on_machines(machines, data, sized=bool(parameters), timed=compute is not None)
    if basis == "costs":  # The steps of a delay are counted in this time.
        machines = replace(machines, compute=max(machines.compute, _LEAST_COMPUTE))
    if data and not layout and machines.parameters == own_size:
        layout = getattr(data, "layout", None)
    machines = replace(machines, layout=layout or Layout())
    steps, methods = _local_steps(local_steps, basis), _algorithms(algorithm)
    search = Search(machines, {}, steps, MOMENTA[basis], methods, routed, _dollars(minimize, links))
    optimizers = _optimizers(optimizer, methods, basis, data)
    searches = [replace(search, optimizer=keys) for keys in optimizers]

    with threadpool_limits(1, "blas"):
        if data:
            spread = sampling.measure_spread(data, links.n, batch_size, seed)
            runner = TrialRunner(data, batch_size, rounds, target)
            comparison = Comparison(runner, spread, seed, most, progress)
            found = bases.by_simulation(searches, comparison, seeds)
        elif isinstance(problem, Constants):
            found = bases.by_theory(searches[0], problem, target, rounds)
        else:
            found = bases.by_costs(searches, rounds)
    assert found.target
    return Plan(
        candidates=tuple(found.candidates),
        considered=tuple(
            (it.name, it.cost.seconds, found.needed.get(it) or it.noise_gain)
            for it in found.options
        ),
        basis=basis,
        target=found.target,
        noise=found.constants.noise if found.constants else math.nan,
        heterogeneity=found.constants.heterogeneity if found.constants else math.nan,
        links=links,
        parameters=machines.parameters,
        compute_seconds=machines.compute,
        workload=_described(data, batch_size),
        notes=(*notes, *found.notes, *_advice(found.candidates[0], search)),
        stand_in=bool(data) and (problem is None or machines.parameters != own_size),
        minimize="dollars" if search.dollars else "time",
        transport=machines.transport,
        ring=tuple(search.graphs.ring_order.tolist()),
        status=found.timer.status,
    )


def _basis(problem: object, simulate: bool | None, asked: bool, parameters: int | None) -> str:
    if isinstance(problem, Constants):
        return "theory"
    if simulate is False and (asked or parameters is None):
        raise ValueError(
            "Without a simulation, a plan takes the model's size (--parameters), and no data or "
            "target."
        )
    large = (parameters or 0) >= LARGE and not asked
    return "simulation" if (not large if simulate is None else simulate) else "costs"


def _local_steps(given: int | Iterable[int] | None, basis: str) -> list[int]:
    steps = LOCAL_STEPS[basis] if given is None else given
    listed = steps if isinstance(steps, Iterable) else [steps]
    return sorted({whole("local_steps", every, 1, 10**6) for every in listed}) or [1]


def _algorithms(given: Algorithms | None) -> list[Algorithm]:
    methods = [] if given is None else algorithms(given)
    if any(isinstance(Composed.of(method).rule, Baseline) for method in methods):
        raise ValueError("A plan always tries all-reduce and local SGD; name gossip algorithms.")
    return methods


def _dollars(minimize: str, links: Links) -> bool:
    dollars = choice("objective", minimize, ("time", "dollars")) == "dollars"
    if dollars and not (links.prices.any() or links.hourly):
        raise ValueError(
            "To minimise dollars, give the price of egress (--egress) or of the sites' hours "
            "(--site-table)."
        )
    return dollars


def _optimizers(
    given: str | Iterable[str] | None, methods: list[Algorithm], basis: str, problem: Problem | None
) -> list[Keys]:
    """Return the keys of each optimiser to try."""
    if given is not None and methods:
        raise ValueError("An algorithm has its own optimiser; write it as in dsgd,optimizer=adamw.")
    if given is None and basis == "costs":
        given = "adamw,muon"
    elif given is None:
        text = problem and "context" in problem.settings()
        given = "adamw" if text else "sgd,adamw" if problem and not problem.side_by_side else "sgd"
    names = given.split(",") if isinstance(given, str) else list(given) or ["sgd"]
    if len(names) > 1 and basis == "theory":
        raise ValueError("Theory cannot choose between optimisers; name one.")
    methods = methods or [one_algorithm(f"dsgd,optimizer={name}") for name in names]
    found = list(map(optimizer_of, methods))
    return [keys for k, keys in enumerate(found) if keys not in found[:k]]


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


def _own_size_and_time(
    problem: Problem | None, nodes: int, batch_size: int, parameters: int | None
) -> tuple[int, float]:
    """Return the parameters and the seconds of a step: those of the problem, or usual ones."""
    if not problem:
        return _USUAL_PARAMETERS, _LARGE_COMPUTE if (parameters or 0) >= LARGE else _USUAL_COMPUTE
    job = f"Simulating {nodes} nodes with a batch size of {batch_size:,}"
    require_memory(48 * sum(problem.footprint(nodes, batch_size)), job, "use a smaller model")
    return sampling.size_and_pace(problem, batch_size)


def _on_machines(
    machines: Machines, problem: Problem | None, *, sized: bool, timed: bool
) -> Iterator[str]:
    """Say what is taken for the model and the sites, and which of that the user did not give."""
    how = ("the model's own", "timed on this machine") if problem else ("assumed", "assumed")
    of_size = "" if sized else f" ({how[0]}; --parameters)"
    of_time = "" if timed else f" ({how[1]}; --compute)"
    yield (
        f"A model is {machines.parameters:,} numbers of {8 * machines.itemsize} bits{of_size}, "
        f"and a minibatch takes a node {duration(machines.compute)}{of_time}."
    )
    if machines.transport == "sites" and not all(site.congestion for site in machines.links.sites):
        device = "a GPU" if machines.has_gpus else "one CPU core"
        yield f"Sites are taken to use TCP BBR and to compress on {device}; probe tells."


def _usual_rounds(parameters: int, notes: list[str]) -> int:
    """Return the length of a job that was given none, and say so."""
    rounds = round(float(f"{usual_rounds(parameters):.2g}"))
    why = ": 20 tokens for each parameter, at a million a step" * (rounds > ROUNDS)
    notes.append(f"The job is assumed to take DDP {rounds:,} steps{why}; --rounds sets its length.")
    return rounds


def _advice(best: Candidate, search: Search) -> Iterator[str]:
    links, speeds = search.machines.links, search.machines.computing()
    if not search.routed and search.graphs.reachable.link_count > links.network.link_count:
        yield "All-reduce may join nodes that have no link; --routed lets gossip do so too."
    if best.local_steps == (most := search.local_steps[-1]) > 1:
        yield (
            "The best candidate takes the most local steps tried; "
            f"--local-steps {most},{4 * most} tries more."
        )
    if not Composed.of(best.definition).built_in:
        yield "A file names no code, so give GossipOptimizer your algorithm too, as algorithm=."
    if speeds.max() > 1.2 * speeds.min() and not best.outlook:
        lap = best.local_steps * best.seconds_per_round * speeds.min() / speeds.max()
        yield (
            f"All sites keep the pace of {links.names[speeds.argmax()]}. With a time in the "
            f"algorithm, as in every={max(lap, 0.01):.2g}s, the others would not wait for it."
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
