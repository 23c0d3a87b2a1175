"""An algorithm's round on one rank, with a PyTorch optimiser as its local update."""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from eigengossip.algorithms.base import Algorithm
from eigengossip.algorithms.composed import Composed
from eigengossip.algorithms.exchanges import under_way
from eigengossip.algorithms.parts import optimizers
from eigengossip.algorithms.parts.codecs import Codec, Encoded, decoded
from eigengossip.algorithms.round import Handle, Message, Round, one_or_all
from eigengossip.algorithms.rows import Rows, State
from eigengossip.algorithms.rules.dsgd import DSGD, Overlap
from eigengossip.algorithms.step_schedules import LEAST_STEP
from eigengossip.algorithms.traffic import Edges
from eigengossip.core.tensors import zeros
from eigengossip.runtime.guards.effect import Effect
from eigengossip.runtime.row import Row
from eigengossip.runtime.transport.exchange import Exchange
from eigengossip.runtime.wrapped.combined import parameters_of, stepping
from eigengossip.runtime.wrapped.iterates import Iterates


class RankRound(Round):
    """A round whose `descend` is the wrapped optimiser, and whose messages really travel.

    If ``in_place``, it works on the parameters themselves, and leaves the gradients to the
    optimiser. Otherwise it leaves its arguments as they are, as any algorithm may expect.
    """

    overlaps = True

    def __init__(
        self, row: Row, exchange: Exchange, update: Callable[[], Any], in_place: bool
    ) -> None:
        draw = partial(exchange.uniform, row, exchange.peers.rank)
        super().__init__(None, 0.0, self.mix, draw, 0.0, exchange.round, exchange.traffic)
        self._row, self._exchange, self._update, self._in_place = row, exchange, update, in_place

    @property
    def exchanges(self) -> bool:
        """False in a local step."""
        return self._exchange.turn is not None

    @property
    def starting(self) -> int | None:
        """The fragment whose exchange starts in this round, if there is one."""
        return self._exchange.starting

    def arrived(self, fragment: int) -> bool:
        """Return whether a fragment's delayed exchange takes effect by this round."""
        return self._exchange.arrived(fragment)

    @property
    def edges(self) -> Edges:
        """Those of this rank."""
        return self._exchange.traffic.edges(self.index, self._exchange.peers.rank)

    def descend(self, x: Rows, direction: Rows) -> Rows:
        """Return x after a step of the wrapped optimiser."""
        if self._in_place:
            self._update()
            return self._row
        self._row[:, :] = x
        with self._row.with_gradient(direction):
            self._update()
        return self._row.clone()

    def mix(self, *messages: Message) -> Any:
        """Return this rank's row of each ``W @ message``."""
        if any(isinstance(message, Encoded) for message in messages):
            return one_or_all(
                [self.add_correction(decoded(message), message) for message in messages]
            )
        rows = list(map(self.writable, messages))
        with self._pieces(rows) as pieces:
            self._exchange.mix(pieces)
        return one_or_all(rows)

    def add_correction(self, x: Rows, message: Message) -> Rows:
        """Return ``x + correction(message)``."""
        with self._pieces([x := self.writable(x)]) as pieces:
            self._exchange.add_correction(pieces, message)
        return x

    def start_correction(self, message: Message) -> Handle:
        """Start a `correction`."""
        return self._exchange.start_correction(message)

    def start_swap(self, message: Message) -> Handle:
        """Start a `swap`."""
        return self._exchange.start_swap(message)

    def start_mean(self, v: Rows, codec: Codec) -> Handle:
        """Start a compressed all-reduce."""
        return self._exchange.start_mean(v, codec)

    def writable(self, x: Rows) -> Rows:
        """Return x, or a copy if the rule may still need it."""
        return x if self._in_place else x.clone()

    def _pieces(self, rows: list[Rows]) -> AbstractContextManager[list[Tensor]]:
        """Return the tensors that hold some rows. The parameters are not read in a local step."""
        if rows[0] is self._row and not self._exchange.idle:
            return self._row.pieces()
        return nullcontext(rows)


def around(algorithm: Composed, optimizer: Optimizer) -> Composed:
    """Return the parts that are left to apply, as the wrapped optimiser is one of them.

    The names ``momentum`` and ``adam`` keep their own around plain SGD, which only descends.
    """
    wrapped, named = _families(optimizer), algorithm.optimizer
    if algorithm.named_for_optimizer and wrapped == {optimizers.SGD}:
        return algorithm
    asked = algorithm.named_for_optimizer or "optimizer" in dict(algorithm.options)
    families = optimizers.Adam, optimizers.Momentum, optimizers.SGD
    if asked and next(kind for kind in families if isinstance(named, kind)) not in wrapped:
        first = type(stepping(optimizer)[0]).__name__
        warnings.warn(
            f"{algorithm.name} names an optimiser, but the wrapped {first} is "
            "the one that steps; wrap the kind that the learning rate was tuned for.",
            stacklevel=3,
        )
    return replace(algorithm, optimizer=optimizers.SGD())


def require_fitting(algorithm: Composed, optimizer: Optimizer) -> None:
    """Refuse an optimiser that the algorithm cannot work with."""
    rounds = (algorithm.codec and not algorithm.codec.share) or getattr(
        algorithm.rule, "bits", None
    )
    if rounds and any(p.is_complex() and p.requires_grad for p in parameters_of(optimizer)):
        raise ValueError(
            f"{algorithm.name} would drop the imaginary part of a complex parameter; use top-k or "
            "no codec, or hold the parameter as torch.view_as_real does."
        )
    if algorithm.preset == "quasi-global" and _families(optimizer) != {optimizers.SGD}:
        raise ValueError(
            "quasi-global has a momentum of its own, which the wrapped optimiser's would multiply; "
            "wrap plain SGD, or use dsgd."
        )


def _families(optimizer: Optimizer) -> set[type[optimizers.SGD] | None]:
    return set(map(_family, stepping(optimizer)))


def _family(optimizer: Optimizer) -> type[optimizers.SGD] | None:
    if isinstance(optimizer, optim.SGD):
        heavy = any(group["momentum"] for group in optimizer.param_groups)
        return optimizers.Momentum if heavy else optimizers.SGD
    return optimizers.Adam if isinstance(optimizer, optim.Adam | optim.AdamW) else None


def take_round(
    algorithm: Composed,
    state: State,
    row: Iterates,
    exchange: Exchange,
    optimizer: Optimizer | None,
    closure: Callable[[], Any] | None,
    effect: Effect,
) -> tuple[State, Any]:
    """Run a round on the parameters, and return the algorithm's state and the closure's loss.

    Without an optimiser the rank only gossips, with a gradient of zero.
    """
    losses: list[Any] = []
    # These rules hand the gradient straight to `descend`, and need no value after passing it on.
    in_place = (
        isinstance(algorithm.rule, DSGD | Overlap) and type(algorithm.optimizer) is optimizers.SGD
    )

    def early() -> Message | None:
        rule = type(algorithm.rule)
        sends = (rule.early_message, rule.ahead) != (Algorithm.early_message, Algorithm.ahead)
        return algorithm.early_message(row if in_place else row.clone()) if sends else None

    row.find_iterates()
    exchange.send_early(early)  # if the last round has not done so

    def update(*closures: Callable[[], Any]) -> None:
        if optimizer:
            with effect.update(watched=effect.due and _takes_effect(state, exchange)):
                losses.append(optimizer.step(*closures))
            row.find_iterates()

    if in_place:
        now = RankRound(row, exchange, partial(update, closure) if closure else update, True)
        x, state = algorithm.step(row, None, state, now)
    else:
        if closure:
            with torch.enable_grad():
                losses.append(closure())
        now = RankRound(row, exchange, update, False)
        now.step_size = _step_size(row, optimizer) if optimizer else LEAST_STEP
        gradient = row.gradient() if optimizer else zeros(row.shape, row.dtype, row.device)
        x, state = algorithm.step(row.clone(), gradient, dict(state), now)
    if x is not row:
        row[:, :] = x
    effect.round_ended()
    exchange.advance()
    exchange.send_early(early)
    return state, losses[0] if losses else None


def _takes_effect(state: State, exchange: Exchange) -> bool:
    """Return whether an exchange changes the model in this round."""
    if exchange.traffic.timing.delay:
        return any(map(exchange.arrived, under_way(state)))
    return exchange.turn is not None


def _step_size(row: Row, optimizer: Optimizer) -> float | Tensor:
    """Return the learning rate, or a row of them if the optimiser's groups differ."""
    rates = {
        parameter: max(float(group.get("lr") or 0), LEAST_STEP)
        for group in optimizer.param_groups
        for parameter in group["params"]
    }
    if len(set(rates.values())) == 1:
        return rates[row.parameters[0]]
    each = torch.tensor([[rates[p] for p in row.parameters]], dtype=row.dtype, device=row.device)
    return each.repeat_interleave(torch.tensor(row.sizes, device=row.device), 1)
