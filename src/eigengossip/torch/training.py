"""A problem of the simulator, trained by real ranks on the same minibatches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any

import numpy as np
import torch

from eigengossip.algorithms import step_schedules
from eigengossip.algorithms.base import Algorithm
from eigengossip.algorithms.presets import one_algorithm
from eigengossip.algorithms.step_schedules import Schedules
from eigengossip.core.limits import MAX_SEED, number, whole
from eigengossip.gossip.build import Topology, topology
from eigengossip.gossip.core import Gossip
from eigengossip.io.files import PathLike, replacing, write_csv
from eigengossip.problems.linear import LinearProblem, logistic
from eigengossip.problems.metrics import NAMES, Metrics, evaluation_rounds
from eigengossip.problems.task import Problem
from eigengossip.runtime.checkpoints import load_checkpoint, save_checkpoint
from eigengossip.runtime.membership.addresses import sites_of
from eigengossip.runtime.membership.agreement import Facts, agreeing
from eigengossip.runtime.membership.launch import TIMEOUT, join_as
from eigengossip.runtime.monitor import Stats
from eigengossip.runtime.optimizer import GossipOptimizer
from eigengossip.runtime.transport import collectives
from eigengossip.simulation import loop
from eigengossip.simulation.recipe import Recipe, dtype_of, weight_decay_of
from eigengossip.simulation.results import Run
from eigengossip.torch.engine.rank import RankTrainer
from eigengossip.torch.generators import borrowed
from eigengossip.torch.models.linear import DeviceProblem, on_device
from eigengossip.torch.models.neural import NeuralProblem

_MONITOR_SECONDS = 10.0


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
        which the same call resumes.
    checkpoint_rounds
        The rounds between two checkpoints.
    timeout, survive, site, sites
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
    step_size, rounds, batch_size = _settled(gossip, step_size, rounds, batch_size)
    method = one_algorithm(algorithm or gossip.training.get("algorithm", "dsgd"))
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

    if not sites_of(site, sites):
        join_as(gossip, problem.device, survive=survive, timeout=timeout or TIMEOUT)
    options = {"timeout": timeout, "survive": survive, "site": site, "sites": sites}
    rank = RankTrainer(problem, recipe, progress, **options)
    with agreeing(rank.optimizer.peers, "the check of the settings") as facts:
        facts.state("the problem", problem, problem.identity())
        facts.state("the step size", step_size)
        facts.state("the step schedule", step_schedule, recipe.schedule)
        facts.state("the batch size", batch_size)
        facts.state("the weight decay", recipe.weight_decay)
        facts.state("the number of rounds", rounds)
        facts.state("the number of evaluations", evaluations)
        log = _Log(Facts(facts))
        facts.state("the gap between checkpoints", checkpoint_rounds if folder else "endless")
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
    if folder:
        log.progress.rounds = load_checkpoint(folder / "checkpoints", rank.optimizer, log=log)

    told = monotonic()

    def between(*, last: bool = False) -> None:
        nonlocal told
        if folder and (last or log.progress.rounds % checkpoint_rounds == 0):
            save_checkpoint(folder / "checkpoints", rank.optimizer, log=log)
        if monitor and (last or monotonic() - told > _MONITOR_SECONDS):
            told = monotonic()
            monitor(rank.optimizer.stats)

    sound = partial(Metrics.sound, ceiling=rank.task.loss_ceiling())
    with borrowed(problem.device):
        loop.train(
            rank,
            log.progress,
            stops,
            sound,
            between=lambda _: between(),
            pause_every=checkpoint_rounds,
        )
        between(last=True)
    run = replace(
        _shared(log.progress.run(recipe, rank.name), rank.optimizer), topology=gossip.name
    )
    if folder:
        _save(folder, rank.optimizer, run)
    rank.optimizer.close()
    return run


def _settled(
    gossip: Gossip, step_size: float | None, rounds: int | None, batch_size: int | None
) -> tuple[float, int, int]:
    given = {"step_size": step_size, "rounds": rounds, "batch_size": batch_size}
    chosen = {"rounds": 2000, "batch_size": 1, **gossip.training}
    chosen |= {key: value for key, value in given.items() if value is not None}
    if "step_size" not in chosen:
        raise ValueError("Training needs a step size (--step-size); simulate finds the best one.")
    counts = whole("rounds", chosen["rounds"]), whole("batch_size", chosen["batch_size"])
    return number("step_size", chosen["step_size"], positive=True), *counts


def in_torch(problem: Problem) -> NeuralProblem | DeviceProblem:
    """Return a problem in the form that PyTorch trains."""
    if isinstance(problem, LinearProblem):
        return on_device(problem, "cpu")
    if not isinstance(problem, NeuralProblem | DeviceProblem):
        raise ValueError(f"Real ranks train models on data, not {problem!r}; use logistic or mlp.")
    return problem


@dataclass
class _Log:
    """What a job has measured, and the settings under which it may resume."""

    facts: Facts
    progress: loop.Progress = field(default_factory=loop.Progress)

    def state_dict(self) -> dict[str, Any]:
        done = self.progress
        return {
            "facts": dict(self.facts),
            "points": {t: [*metrics.named().values()] for t, metrics in done.points.items()},
            "seconds": {"training": done.training_seconds, "evaluation": done.evaluation_seconds},
            "diverged": done.diverged,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if found := self.facts.difference(state["facts"], "now", "in the checkpoint"):
            raise ValueError(f"The folder holds another job: {found}; choose a new folder.")
        done = self.progress
        done.points = {t: Metrics(*values) for t, values in state["points"].items()}
        done.training_seconds, done.evaluation_seconds = state["seconds"].values()
        done.diverged = state["diverged"]


def _shared(run: Run, optimizer: GossipOptimizer) -> Run:
    """Return the run with the bytes and the times of the living ranks, the same on each."""
    sent = optimizer.bytes_sent / max(1, optimizer.rounds)
    own = sent, run.training_seconds, run.evaluation_seconds
    shared = np.array(list(collectives.share(optimizer.peers, "the results", own).values()))
    return replace(
        run,
        nodes=len(shared),
        bytes_per_round=float(shared[:, 0].mean()),
        training_seconds=float(shared[:, 1].max()),
        evaluation_seconds=float(shared[:, 2].min()),
    )


def _save(folder: Path, optimizer: GossipOptimizer, run: Run) -> None:
    with optimizer.averaged() as model:
        if optimizer.peers.leads:
            weights = {name: t.to("cpu", copy=True) for name, t in model.state_dict().items()}
            with replacing(folder / "model.pt") as scratch, scratch.open("wb") as file:
                torch.save(weights, file)
            rows = ([t, *metrics.named().values()] for t, metrics in run.curve.points().items())
            write_csv(folder / "curve.csv", ["round", *NAMES], rows)
