"""The engine whose rounds run without Python: as CUDA graphs, compiled, or both."""

import warnings
from collections.abc import Callable, Hashable, Iterable

import torch
from torch import Tensor

from eigengossip.algorithms.exchanges import under_way
from eigengossip.core.tensors import Tensors
from eigengossip.simulation.recipe import Recipe
from eigengossip.torch.engine import graphs
from eigengossip.torch.engine.stacked import TorchEngine
from eigengossip.torch.engine.task import TorchTask
from eigengossip.torch.generators import forked_state

_MOST_EXCHANGES = 16  # in a period, beyond which only local steps are replayed whole


class ReplayingEngine(TorchEngine):
    """Keeps the state in static tensors, and makes one replay for all the rounds of a kind.

    Whether a round is replayed whole depends on that round alone, so a run resumes exactly. In any
    other round the gradient is, and the algorithm's step runs as ordinary calls.
    """

    def __init__(self, task: TorchTask, recipe: Recipe, threads: int) -> None:
        self._static = Tensors()
        super().__init__(task, recipe, threads)
        self._replays: dict[Hashable, Callable[[], float] | None] = {}
        recorder = graphs.recorder(task.device)
        self._record = recorder or (lambda work: work)
        self._set_gradient: graphs.Work = lambda: self._differentiate(self._gradient.zero_())
        self._replay_gradient: graphs.Work = self._set_gradient
        with forked_state(task.device, threads), graphs.restoring(self._buffers.values()):
            self._host_work = graphs.host_work(self._set_gradient, task.device)
            if self._host_work and task.compile:
                reason = ", ".join(self._host_work)
                warnings.warn(
                    f"The model needs the host ({reason}), so it is not compiled.", stacklevel=1
                )
            elif task.compile:
                self._set_gradient = graphs.compiled(
                    lambda: self._gradient.copy_(self._new_gradient())
                )
            if not self._host_work:
                self._replay_gradient = self._record(self._set_gradient)
                self.name += "+compiled" * task.compile + "+graph" * bool(recorder)

    def _new_gradient(self) -> Tensor:
        """Return the gradient in memory of its own, which a compiler need not fill."""
        self._differentiate(gradient := torch.zeros_like(self._x))
        return gradient

    def _next_round(self) -> Callable[[], float]:
        if (kind := self._kind()) and kind not in self._replays:
            self._replays[kind] = self._replay()
        return self._replays.get(kind) or self._replay_gradient_and_step

    def _replay_gradient_and_step(self) -> float:
        self._replay_gradient()
        return self._step(self._gradient)

    def _kind(self) -> Hashable:
        """Return what decides the operations of this round, or None if that is not known."""
        recipe, t = self._recipe, self._round
        traffic, timing = recipe.traffic, recipe.traffic.timing
        if self._host_work or recipe.faults or not recipe.parts.built_in or not t:
            return None
        arrived = frozenset(it for it in under_way(self._state) if timing.arrived(it, t))
        kind = traffic.turn(t), timing.starting(t), arrived
        if timing.starting(t) is None and not arrived:
            return "a local step"
        period = recipe.gossip.schedule.period
        few = period and period * timing.fragments <= _MOST_EXCHANGES
        return kind if few and t >= traffic.gap * (period or 0) else None  # The state is complete.

    def _replay(self) -> Callable[[], float] | None:
        """Return a replay of this round, unless its step needs the host."""
        task, before, sent = self._task, self._state, 0.0
        self._matrix()  # which uploads it

        def step(gradient: Tensor = self._gradient) -> None:
            nonlocal sent
            self._state = before
            sent = self._step(gradient)

        with graphs.restoring([self._x, *self._buffers.values(), *self._static.values()]):
            host_work = graphs.host_work(step, task.device)
            added, removed = self._state.keys() - before.keys(), before.keys() - self._state.keys()
            work = None if host_work else self._record(self._whole(step))
        self._state = before

        def replay() -> float:
            assert work is not None
            work()
            kept = self._state.keys() - removed | added
            self._state = {key: tensor for key, tensor in self._static.items() if key in kept}
            return sent

        return None if work is None else replay

    def _whole(self, step: Callable[..., None]) -> graphs.Work:
        """Put the gradient before a step. A network's is compiled once, for all kinds of round."""
        if self._task.compile and self._task.method == "linear":
            return graphs.compiled(lambda: step(self._new_gradient()))
        update = graphs.compiled(step) if self._task.compile else step

        def whole() -> None:
            self._set_gradient()
            update()

        return whole

    def _keep(self, x: Tensor, state: Tensors, static: Iterable[Tensor] = ()) -> None:
        own = self._static
        changed = {key: value for key, value in state.items() if value is not own.get(key)}
        super()._keep(x, changed, own.values())
        for key, value in self._state.items():
            if key in own and own[key].shape == value.shape:
                own[key].copy_(value)
            else:
                own[key] = value.clone(memory_format=torch.contiguous_format)
        self._state = {key: own[key] for key in state}
