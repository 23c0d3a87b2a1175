"""The engine whose rounds run without Python: as CUDA graphs, compiled, or both."""

import warnings
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from eigengossip.algorithms.exchanges import under_way
from eigengossip.core.tensors import Tensors
from eigengossip.simulation.recipe import Recipe
from eigengossip.torch.engine import graphs
from eigengossip.torch.engine.stacked import TorchEngine
from eigengossip.torch.engine.task import TorchTask
from eigengossip.torch.generators import borrowed

_MOST_EXCHANGES = 16  # in a period, beyond which only local steps are replayed whole


class ReplayingEngine(TorchEngine):
    """Keeps the state in fixed places, and makes one replay for all the rounds of a kind.

    Whether a round is replayed whole depends on that round alone, so a run resumes exactly. In any
    other round the gradient is, and the algorithm's step runs as ordinary calls.
    """

    kernels = False

    def __init__(self, task: TorchTask, recipe: Recipe, threads: int) -> None:
        self._places = Tensors()
        super().__init__(task, recipe, threads)
        self._replays: dict[Hashable, Callable[[], float] | None] = {}
        self._record = graphs.recorder(task.device)
        self._set_gradient: graphs.Work = lambda: self._differentiate(self._gradient.zero_())
        self._replay_gradient: graphs.Work = self._set_gradient
        with borrowed(task.device, threads), graphs.restoring(self._buffers.values()):
            self._obstacles = graphs.obstacles(self._set_gradient, task.device)
            if self._obstacles and task.compile:
                reason = ", ".join(self._obstacles)
                warnings.warn(
                    f"The model needs the host ({reason}), so it is not compiled.", stacklevel=1
                )
            elif task.compile:
                self._set_gradient = graphs.compiled(lambda: self._gradient.copy_(self._fresh()))
            if not self._obstacles:
                self._replay_gradient = (self._record or _as_it_is)(self._set_gradient)
                self.name += "+compiled" * task.compile + "+graph" * bool(self._record)

    def _fresh(self) -> Tensor:
        """Return the gradient in memory of its own, which a compiler need not fill."""
        self._differentiate(gradient := torch.zeros_like(self._x))
        return gradient

    def _next_round(self) -> Callable[[], float]:
        if (kind := self._kind()) and kind not in self._replays:
            self._replays[kind] = self._replay()
        return self._replays.get(kind) or self._in_two_parts

    def _in_two_parts(self) -> float:
        self._replay_gradient()
        return self._step(self._gradient)

    def _kind(self) -> Hashable:
        """Return what decides the operations of this round, or None if that is not known."""
        recipe, t = self._recipe, self._round
        traffic, timing, period = (
            recipe.traffic,
            recipe.traffic.timing,
            recipe.gossip.schedule.period,
        )
        if self._obstacles or recipe.faults or not recipe.parts.built_in or not t:
            return None
        arrived = frozenset(it for it in under_way(self._state) if timing.arrived(it, t))
        kind = traffic.turn(t), timing.starting(t), arrived
        if timing.starting(t) is None and not arrived:
            return "a local step"
        few = period and period * timing.fragments <= _MOST_EXCHANGES
        return kind if few and t >= traffic.gap * (period or 0) else None  # The state is complete.

    def _replay(self) -> Callable[[], float] | None:
        """Return a replay of this round, unless its step needs the host."""
        task, before, sent = self._task, self._state, 0.0
        self._matrix(self._recipe.traffic.mixing(self._round))  # which uploads it

        def step(gradient: Tensor = self._gradient) -> None:
            nonlocal sent
            self._state = before
            sent = self._step(gradient)

        with graphs.restoring([self._x, *self._buffers.values(), *self._places.values()]):
            obstacles = graphs.obstacles(step, task.device)
            added, removed = self._state.keys() - before.keys(), before.keys() - self._state.keys()
            work = None if obstacles else (self._record or _as_it_is)(self._whole(step))
        self._state = before

        def replay() -> float:
            assert work is not None
            work()
            kept = self._state.keys() - removed | added
            self._state = {key: place for key, place in self._places.items() if key in kept}
            return sent

        return None if work is None else replay

    def _whole(self, step: Callable[..., None]) -> graphs.Work:
        """Put the gradient before a step. A network's is compiled once, for all kinds of round."""
        if self._task.compile and self._task.method == "linear":
            return graphs.compiled(lambda: step(self._fresh()))
        update = graphs.compiled(step) if self._task.compile else step

        def whole() -> None:
            self._set_gradient()
            update()

        return whole

    def _keep(self, x: Tensor, state: Tensors, places: Tensors | None = None) -> None:
        places = self._places
        super()._keep(x, {k: it for k, it in state.items() if it is not places.get(k)}, places)
        for key, value in self._state.items():
            if key in places and places[key].shape == value.shape:
                places[key].copy_(value)
            else:
                places[key] = value.clone(memory_format=torch.contiguous_format)
        self._state = {key: places[key] for key in state}


def _as_it_is(work: graphs.Work) -> graphs.Work:
    return work
