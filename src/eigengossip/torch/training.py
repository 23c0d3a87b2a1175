"""A problem of the simulator, trained by real ranks on the same minibatches."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from eigengossip.algorithms import step_schedules
from eigengossip.algorithms.base import Algorithm
from eigengossip.algorithms.presets import one_algorithm
from eigengossip.algorithms.step_schedules import Schedules
from eigengossip.core.limits import MAX_SEED, number, whole
from eigengossip.gossip.building.build import Topology, topology
from eigengossip.gossip.core import Gossip
from eigengossip.io.files import PathLike
from eigengossip.problems.linear.problem import LinearProblem, logistic
from eigengossip.problems.metrics import Metrics, evaluation_rounds
from eigengossip.problems.task import Problem
from eigengossip.runtime.membership.launch import TIMEOUT, join_as
from eigengossip.runtime.monitor import Stats
from eigengossip.runtime.network.addresses import sites_of
from eigengossip.runtime.protocol.facts import Facts
from eigengossip.simulation.recipe import Recipe, dtype_of, weight_decay_of
from eigengossip.simulation.results import Run
from eigengossip.torch.engine.rank import RankTrainer
from eigengossip.torch.generators import forked_state
from eigengossip.torch.models.linear import DeviceProblem, on_device
from eigengossip.torch.models.neural import NeuralProblem
from eigengossip.torch.rank_job import Log, RankJob


def train(
    gossip: Topology,
    problem: Problem | None = None,
    *,
    step_size: float | None = None,
    algorithm: Algorithm | str | None = None,
    rounds: int | None = None,
    batch_size: int | None = None,
    step_schedule: Schedules = "constant",
    weight_decay: float | None = None,
    seed: int = 0,
    dtype: str = "float32",
    evaluations: int = 5,
    out: PathLike | None = None,
    checkpoint_rounds: int = 500,
    timeout: float | None = None,
    survive: bool = False,
    progress: Callable[[int, Metrics], None] | None = None,
    site: int | None = None,
    sites: str | Sequence[str] | None = None,
    monitor: Callable[[Stats], None] | None = None,
    min_sites: int | None = None,
    listen: str | None = None,
    job: str | None = None,
) -> Run:
    """Train as one rank of a job, and return the same `Run` on all of them.

    It is the run that `eigengossip.simulate` makes of the same arguments, but for rounding and
    dropout. Each rank loads the whole data set, and trains on its node's share.

    Parameters
    ----------
    step_size, algorithm, rounds, batch_size
        The defaults are a plan's own. Without one they are as in `simulate`, and a step size must
        be given.
    evaluations
        How often the lowest rank collects all the models and measures them.
    out
        A folder for ``model.pt``, the mean model's weights, ``curve.csv``, and the checkpoints from
        which the same call resumes. SIGTERM saves one, and raises ``SystemExit(143)``. Nothing
        that is not finite is saved.
    checkpoint_rounds
        The rounds between two checkpoints.
    timeout, survive, site, sites, min_sites, listen, job
        As for `GossipOptimizer`. A site is one process here, and each writes its own ``out``.
    monitor
        Called with this rank's `GossipOptimizer.stats` about every ten seconds, and at the end.
    progress
        Called on the lowest rank after each evaluation, with the rounds and the metrics.
    """
    gossip = topology(gossip)
    if problem is None and "model" in gossip.training:
        raise ValueError(
            f"{gossip.name} was planned for a problem of its own; pass that, which "
            "load_experiment(topologies=gossip)['problem'] builds."
        )
    problem = in_torch(logistic() if problem is None else problem)
    step_size, rounds, batch_size = _settled(gossip, problem, step_size, rounds, batch_size)
    method = one_algorithm(algorithm or gossip.training.get("algorithm", "dsgd"), clock=True)
    recipe = Recipe(
        gossip=method.gossip(gossip),
        step_size=step_size,
        rounds=rounds,
        algorithm=method,
        schedule=step_schedules.step_schedule(step_schedule),
        weight_decay=weight_decay_of(method, weight_decay),
        seed=whole("seed", seed, 0, MAX_SEED),
        batch_size=batch_size,
        dtype=dtype_of(dtype),
    )
    stops = evaluation_rounds(rounds, whole("evaluations", evaluations), recipe.parts.timing.every)
    whole("checkpoint_rounds", checkpoint_rounds)
    folder = None if out is None else Path(out).expanduser()

    facts = Facts()
    facts.state("the problem", problem, problem.identity())
    facts.state("the step size", step_size)
    facts.state("the step schedule", step_schedule, recipe.schedule)
    facts.state("the batch size", batch_size)
    facts.state("the weight decay", recipe.weight_decay)
    facts.state("the number of rounds", rounds)
    facts.state("the number of evaluations", evaluations)
    log = Log(Facts(facts), rounds)
    facts.state("the gap between checkpoints", checkpoint_rounds if folder else "endless")

    if not sites_of(site, sites, listen, job):
        join_as(
            gossip,
            problem.device,
            survive=survive,
            timeout=TIMEOUT if survive else timeout or TIMEOUT,
        )
    options = {"timeout": timeout, "survive": survive, "site": site, "sites": sites}
    options |= {"listen": listen, "job": job, "same_batches": True}  # The partition decides.
    rank = RankTrainer(problem, recipe, progress, **options, min_sites=min_sites, settings=facts)
    with forked_state(problem.device), rank.optimizer.peers.closing_on_error():
        work = RankJob(rank, log, folder, checkpoint_rounds, monitor)
        run = replace(work.run(recipe, stops), topology=gossip.name)
    rank.optimizer.close()
    return run


def _settled(
    gossip: Gossip,
    problem: Problem,
    step_size: float | None,
    rounds: int | None,
    batch_size: int | None,
) -> tuple[float, int, int]:
    given = {"step_size": step_size, "rounds": rounds, "batch_size": batch_size}
    own = problem.settings()
    chosen = {"rounds": 2000, "batch_size": 1, **gossip.training_for(own["model"], own["data"])}
    chosen |= {key: value for key, value in given.items() if value is not None}
    if "step_size" not in chosen:
        raise ValueError("Training needs a learning rate (--lr); simulate finds the best one.")
    counts = whole("rounds", chosen["rounds"]), whole("batch_size", chosen["batch_size"])
    return number("step_size", chosen["step_size"], positive=True), *counts


def in_torch(problem: Problem) -> NeuralProblem | DeviceProblem:
    """Return a problem in the form that PyTorch trains."""
    if isinstance(problem, LinearProblem):
        return on_device(problem, "cpu")
    if not isinstance(problem, NeuralProblem | DeviceProblem):
        raise ValueError(f"Real ranks train models on data, not {problem!r}; use logistic or mlp.")
    return problem
