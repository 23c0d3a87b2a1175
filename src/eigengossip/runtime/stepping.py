"""An algorithm's round on one rank, with a PyTorch optimiser as its local update."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from eigengossip.algorithms.base import Algorithm, Encoded, Round, Rows, State
from eigengossip.algorithms.dsgd import DSGD
from eigengossip.algorithms.slow_links import Bfloat16, Overlap
from eigengossip.algorithms.step_schedules import LEAST_STEP
from eigengossip.runtime.row import Row
from eigengossip.runtime.transport.exchange import Exchange

#: Steps that hand the gradient straight to `descend`, and need no value after passing it on.
_IN_PLACE = DSGD.step, Bfloat16.step, Overlap.step


class _InPlaceRound(Round):
    """Works on the parameters themselves, and leaves the gradients to the optimiser."""

    def __init__(self, row: Row, exchange: Exchange, rank: int, update: Callable[[], Any]) -> None:
        super().__init__(None, 0.0, NotImplemented, partial(exchange.uniform, row.x, rank))
        self._row, self._exchange, self._update = row, exchange, update

    def descend(self, x: Rows, direction: Rows) -> Rows:
        self._update()
        return self._row.read()

    def mix(self, *messages: Rows) -> Any:
        self._exchange.mix(messages)
        return messages[0] if len(messages) == 1 else messages

    def nudge(self, x: Rows, message: Rows | Encoded) -> Rows:
        return self._exchange.nudge(x, message)

    def pull(self, message: Rows | Encoded) -> Rows:
        like = message.decoded() if isinstance(message, Encoded) else message
        return self._exchange.nudge(torch.zeros_like(like), message)


class _CopyingRound(_InPlaceRound):
    """Leaves its arguments as they are, as any algorithm may expect."""

    def descend(self, x: Rows, direction: Rows) -> Rows:
        self._row.write(x)
        with self._row.with_gradient(direction):
            return super().descend(x, direction).clone()

    def mix(self, *messages: Rows) -> Any:
        if any(isinstance(message, Encoded) for message in messages):
            own = [m.decoded() if isinstance(m, Encoded) else m for m in messages]
            mixed = tuple(map(self.nudge, own, messages))
            return mixed[0] if len(mixed) == 1 else mixed
        return super().mix(*map(torch.clone, messages))

    def nudge(self, x: Rows, message: Rows | Encoded) -> Rows:
        return super().nudge(x.clone(), message)


def take_round(
    algorithm: Algorithm,
    state: State,
    row: Row,
    exchange: Exchange,
    rank: int,
    optimizer: Optimizer | None,
    closure: Callable[[], Any] | None,
) -> tuple[State, Any]:
    """Run a round on the parameters, and return the algorithm's state and the closure's loss.

    Without an optimiser the rank only gossips, with a gradient of zero.
    """
    losses: list[Any] = []
    ahead = partial(algorithm.ahead, row.read())
    exchange.send_ahead(ahead)  # if the last round has not done so

    def update(*closures: Callable[[], Any]) -> None:
        if optimizer:
            losses.append(optimizer.step(*closures))

    if type(algorithm).step in _IN_PLACE:
        now = _InPlaceRound(row, exchange, rank, partial(update, closure) if closure else update)
        x, state = algorithm.step(row.x, None, state, now)
    else:
        if closure:
            with torch.enable_grad():
                losses.append(closure())
        now = _CopyingRound(row, exchange, rank, update)
        now.step_size = _step_size(row, optimizer) if optimizer else LEAST_STEP
        gradient = row.gradient() if optimizer else torch.zeros_like(row.x)
        x, state = algorithm.step(row.x.clone(), gradient, dict(state), now)
    row.write(x)
    exchange.advance()
    exchange.send_ahead(ahead)
    return state, losses[0] if losses else None


def _step_size(row: Row, optimizer: Optimizer) -> float | Tensor:
    """Return the learning rate, or a row of them if the optimiser's groups differ."""
    rates = {
        parameter: max(float(group.get("lr") or 0), LEAST_STEP)
        for group in optimizer.param_groups
        for parameter in group["params"]
    }
    if len(set(rates.values())) == 1:
        return rates[row.parameters[0]]
    sizes = torch.empty_like(row.x)
    for parameter, view in zip(row.parameters, row.views(sizes), strict=True):
        view.fill_(rates[parameter])
    return sizes
