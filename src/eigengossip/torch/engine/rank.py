"""One node of a simulation's run, as a real rank."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import nn, optim
from torch.overrides import TorchFunctionMode

from eigengossip.algorithms.parts.muon import Muon
from eigengossip.algorithms.parts.optimizers import Adam, Momentum, Nesterov
from eigengossip.core.draws import Purpose
from eigengossip.problems.metrics import Metrics
from eigengossip.runtime.layout import hidden_matrices
from eigengossip.runtime.optimizer import GossipOptimizer
from eigengossip.runtime.transport import collectives
from eigengossip.simulation.recipe import Recipe
from eigengossip.torch.engine.task import TorchTask
from eigengossip.torch.generators import reseed


class RankTrainer:
    """Steps a `GossipOptimizer` on the minibatches that the simulator gives this rank's node.

    ``report`` is called on the rank that has evaluated, and ``options`` are the optimiser's.
    """

    def __init__(
        self,
        problem: Any,
        recipe: Recipe,
        report: Callable[[int, Metrics], None] | None,
        **options: Any,
    ) -> None:
        self._recipe, self._report = recipe, report
        self._tasks = lru_cache(1)(
            lambda n: problem.task(n, recipe.seed, recipe.batch_size, recipe.dtype)
        )
        model, self._backward = self._tasks(recipe.gossip.n).node()
        first, *more = local_optimizers(model, recipe)
        local = [first, *more] if more else first
        self.optimizer = GossipOptimizer(
            model, local, recipe.gossip, algorithm=recipe.algorithm, seed=recipe.seed, **options
        )
        self.after_step: Callable[[], None] = lambda: None
        self.name = self.optimizer.peers.backend

    @property
    def task(self) -> TorchTask:
        """The problem, with its data split among the nodes that the job now lists."""
        return self._tasks(self.optimizer.gossip.n)

    def advance(self, rounds: int) -> float:
        """Run some more rounds, unless the job moves this node to another. It counts no bytes."""
        optimizer, rank = self.optimizer, self.optimizer.peers.rank
        for step_size in self._recipe.step_sizes(optimizer.rounds, optimizer.rounds + rounds):
            task, t = self.task, optimizer.rounds
            minibatch = task.minibatch(t, slice(rank, rank + 1))
            reseed(task.device, task.seed, Purpose.DROPOUT, t, rank)
            self._backward(minibatch)
            for group in optimizer.param_groups:
                group["lr"] = float(step_size)
            optimizer.step()
            optimizer.zero_grad()
            self.after_step()
            if optimizer.rounds != t + 1:
                break
        return 0.0

    def evaluate(self) -> Metrics:
        """Let the lowest rank hold and measure all living nodes, as the simulator does."""
        optimizer = self.optimizer
        if optimizer.peers.elastic:
            optimizer.node.finite()
        with optimizer.peers.collective("an evaluation") as present:
            buffers = dict(optimizer.model.named_buffers())
            x = torch.cat([p.flatten() for p in optimizer.model.parameters() if p.requires_grad])
            rows = [tensor[None] for tensor in (x, *buffers.values())]
            while True:  # If that rank dies at it, those below it take over.
                named = None
                if stacked := collectives.gather(present, "an evaluation", rows):
                    everyone, *kept = (_filled(rows, optimizer.gossip.n) for rows in stacked)
                    metrics = self.task.measure(everyone, dict(zip(buffers, kept, strict=True)))
                    metrics = metrics.among(len(stacked[0]) / len(everyone))
                    named = metrics.named()
                    if self._report:
                        self._report(optimizer.rounds, metrics)
                for found in collectives.share(present, "an evaluation", named).values():
                    if found:
                        optimizer.log(loss=found["train_loss"], evaluated_at=optimizer.rounds)
                        return Metrics(**found)


def _filled(rows: torch.Tensor, n: int) -> torch.Tensor:
    """Return n rows, in which the mean stands for the nodes that are missing."""
    mean = rows.mean(0) if rows.is_floating_point() else rows[0]
    return torch.cat([rows, mean.expand(n - len(rows), *mean.shape)])


def local_optimizers(model: nn.Module, recipe: Recipe) -> list[optim.Optimizer]:
    """Return PyTorch's own form of the algorithm's optimiser, or plain SGD for it to act on."""
    named, parameters, found = recipe.parts.optimizer, list(model.parameters()), []
    options: dict[str, Any] = {"lr": recipe.step_size, "weight_decay": recipe.weight_decay}
    if recipe.parts.brings_optimizer:
        return [optim.SGD(parameters, **options)]
    if isinstance(named, Muon):
        if not hasattr(optim, "Muon"):
            raise ValueError(f"PyTorch {torch.__version__} has no Muon; install 2.9 or later.")
        if hidden := hidden_matrices(model):
            own: dict[str, Any] = {"momentum": named.beta, "adjust_lr_fn": "match_rms_adamw"}
            found = [muon := optim.Muon(hidden, **own | options)]
            if hidden[0].is_cpu:
                _without_bfloat16(muon)
        parameters, named = [p for p in parameters if p not in set(hidden)], named.adam
    if isinstance(named, Adam):
        kind = optim.AdamW if named.decoupled else optim.Adam
        options |= {"betas": (named.beta1, named.beta2), "eps": named.epsilon}
        return [*found, kind(parameters, **options)]
    if isinstance(named, Momentum) and named.beta:
        options |= {"momentum": named.beta, "nesterov": isinstance(named, Nesterov)}
    return [optim.SGD(parameters, **options)]


class _SkipBfloat16(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        converts = func is torch.Tensor.to and kwargs.get("dtype") is torch.bfloat16
        if converts or func is torch.Tensor.bfloat16:
            return args[0].clone()
        return func(*args, **kwargs)


def _without_bfloat16(muon: optim.Optimizer) -> None:
    """Keep Newton-Schulz in the weights' type, as most CPUs emulate bfloat16 at a great cost."""
    step = muon.step

    def unrounded_step(closure: Any = None) -> Any:
        with _SkipBfloat16():
            return step(closure)

    muon.step = unrounded_step  # type: ignore[method-assign]
