"""A problem of the simulator, trained by real ranks on the same minibatches."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch.optim import SGD

from eigengossip.algorithms import step_schedules
from eigengossip.algorithms.base import Algorithm
from eigengossip.algorithms.step_schedules import Schedules
from eigengossip.core.draws import Purpose
from eigengossip.core.limits import MAX_SEED, choice, number, whole
from eigengossip.gossip.build import Topology, topology
from eigengossip.gossip.core import Gossip
from eigengossip.io.files import PathLike, replacing, write_csv
from eigengossip.problems.linear import LinearProblem, logistic
from eigengossip.problems.metrics import Curve, Metrics, evaluation_rounds
from eigengossip.problems.task import Problem
from eigengossip.runtime.checkpoints import load_checkpoint, save_checkpoint
from eigengossip.runtime.membership.agreement import Facts, agreeing
from eigengossip.runtime.membership.launch import TIMEOUT, join_as
from eigengossip.runtime.optimizer import GossipOptimizer
from eigengossip.runtime.transport import collectives
from eigengossip.simulation.engines.base import Recipe
from eigengossip.simulation.results import Run
from eigengossip.simulation.sweeps.grid import DTYPES
from eigengossip.torch.engine.packets import upload
from eigengossip.torch.engine.stacked import TorchTask
from eigengossip.torch.generators import borrowed, reseed
from eigengossip.torch.models.linear import DeviceProblem, on_device
from eigengossip.torch.models.neural import NeuralProblem


def train(
    gossip: Topology,
    problem: Problem | None = None,
    *,
    step_size: float | None = None,
    algorithm: Algorithm | str | None = None,
    rounds: int | None = None,
    batch_size: int | None = None,
    step_schedule: Schedules = "constant",
    weight_decay: float = 0.0,
    seed: int = 0,
    dtype: str = "float32",
    evaluations: int = 5,
    out: PathLike | None = None,
    checkpoint_rounds: int = 500,
    timeout: float = TIMEOUT,
    survive: bool = False,
    progress: Callable[[int, Metrics], None] | None = None,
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
    timeout, survive
        As for `GossipOptimizer`.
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
    recipe = Recipe(gossip, step_size, rounds, schedule=step_schedules.step_schedule(step_schedule))
    stops = evaluation_rounds(rounds, whole("evaluations", evaluations))
    saves = range(0, rounds, whole("checkpoint_rounds", checkpoint_rounds))[1:]
    seed, precision = whole("seed", seed, 0, MAX_SEED), np.dtype(choice("dtype", dtype, DTYPES))
    folder = None if out is None else Path(out).expanduser()

    join_as(gossip, problem.device, survive=survive, timeout=timeout)
    tasks = cache(lambda nodes: problem.task(nodes, seed, batch_size, precision))
    task = tasks(gossip.n)
    (model, backward), ceiling = task.node(), task.loss_ceiling()
    local = SGD(model.parameters(), step_size, weight_decay=number("weight_decay", weight_decay))
    optimizer = GossipOptimizer(
        model, local, gossip, algorithm=algorithm, seed=seed, timeout=timeout, survive=survive
    )
    with agreeing(optimizer.peers, "the check of the settings") as facts:
        facts.state("the problem", problem, problem.identity())
        facts.state("the step size", step_size)
        facts.state("the step schedule", step_schedule, recipe.schedule)
        facts.state("the batch size", batch_size)
        facts.state("the weight decay", float(weight_decay))
        facts.state("the number of rounds", rounds)
        facts.state("the number of evaluations", evaluations)
        log = _Log(Facts(facts))
        facts.state("the gap between checkpoints", checkpoint_rounds if folder else "endless")
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
    if folder:
        load_checkpoint(folder / "checkpoints", optimizer, log=log)

    with borrowed(task.device):
        for t in range(optimizer.rounds, rounds + 1):
            if t in stops and t not in log.points:
                with log.timing("evaluation"):
                    log.add(t, _measure(optimizer, tasks, progress), ceiling)
            ended = t == rounds or log.diverged
            if folder and (ended or t in saves):
                save_checkpoint(folder / "checkpoints", optimizer, log=log)
            if ended:
                break
            with log.timing("training"):
                backward(_minibatch(task, t, optimizer.peers.rank))
                local.param_groups[0]["lr"] = float(recipe.step_sizes(t, t + 1)[0])
                optimizer.step()
                optimizer.zero_grad()
    run = log.run(gossip.name, optimizer, step_size, seed)
    if folder:
        _save(folder, optimizer, run)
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
    points: dict[int, list[float]] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=lambda: {"training": 0.0, "evaluation": 0.0})
    diverged: bool = False

    @contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        start = perf_counter()
        yield
        self.seconds[activity] += perf_counter() - start

    def add(self, rounds: int, metrics: Metrics, ceiling: float) -> None:
        self.points[rounds], self.diverged = list(metrics), not metrics.sound(ceiling)

    def state_dict(self) -> dict[str, Any]:
        return vars(self) | {"facts": dict(self.facts)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if found := self.facts.difference(state["facts"], "now", "in the checkpoint"):
            raise ValueError(f"The folder holds another job: {found}; choose a new folder.")
        vars(self).update(state, facts=self.facts)

    def run(self, name: str, optimizer: GossipOptimizer, step_size: float, seed: int) -> Run:
        own = optimizer.bytes_sent / max(1, optimizer.rounds), *self.seconds.values()
        shared = collectives.share(optimizer.peers, "the results", own)
        sent, training, evaluation = np.transpose(list(shared.values()))
        return Run(
            topology=name,
            algorithm=optimizer.algorithm.name,
            trained_on=optimizer.gossip.name,
            nodes=len(shared),
            step_size=step_size,
            seed=seed,
            status="diverged" if self.diverged else "ok",
            engine=optimizer.peers.backend,
            bytes_per_round=float(sent.mean()),
            training_seconds=float(training.max()),
            evaluation_seconds=float(evaluation.min()),
            curve=Curve.of({t: Metrics(*values) for t, values in self.points.items()}),
        )


def _minibatch(task: TorchTask, t: int, rank: int) -> dict[str, torch.Tensor]:
    own = {key: array[:, rank : rank + 1] for key, array in task.minibatches(t, t + 1).items()}
    reseed(task.device, task.seed, Purpose.DROPOUT, t, rank)
    return upload(own, task.device)[0].opened()


def _measure(
    optimizer: GossipOptimizer,
    tasks: Callable[[int], TorchTask],
    progress: Callable[[int, Metrics], None] | None,
) -> Metrics:
    """Let the lowest rank hold and measure all living nodes, as the simulator does."""
    model, buffers = optimizer.model, dict(optimizer.model.named_buffers())
    x = torch.cat([p.flatten() for p in model.parameters() if p.requires_grad])
    rows = [tensor[None] for tensor in (x, *buffers.values())]
    while True:  # If that rank dies at it, the next takes over.
        metrics = None
        if stacked := collectives.gather(optimizer.peers, "an evaluation", rows):
            everyone, *kept = stacked
            with np.errstate(all="ignore"):
                metrics = tasks(len(everyone)).measure(
                    everyone, dict(zip(buffers, kept, strict=True))
                )
            if progress:
                progress(optimizer.rounds, metrics)
        for found in collectives.share(optimizer.peers, "an evaluation", metrics).values():
            if found:
                return Metrics(*found)


def _save(folder: Path, optimizer: GossipOptimizer, run: Run) -> None:
    with optimizer.averaged() as model:
        if optimizer.peers.leads:
            weights = {name: t.to("cpu", copy=True) for name, t in model.state_dict().items()}
            with replacing(folder / "model.pt") as scratch, scratch.open("wb") as file:
                torch.save(weights, file)
            rows = zip(*(column.tolist() for column in run.curve), strict=True)
            write_csv(folder / "curve.csv", ["round", *Metrics._fields], rows)
