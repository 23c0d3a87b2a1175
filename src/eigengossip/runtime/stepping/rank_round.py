"""An algorithm's round on one rank, with a PyTorch optimiser as its local update."""

from collections.abc import Callable
from functools import partial
from inspect import GEN_CLOSED, getgeneratorstate
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from eigengossip.algorithms.base import Algorithm
from eigengossip.algorithms.composed import Composed
from eigengossip.algorithms.exchanges import key_of, settled, under_way
from eigengossip.algorithms.parts.codecs import Encoded, decoded
from eigengossip.algorithms.parts.optimizers import SGD
from eigengossip.algorithms.round import Handle, Message, Round, Start, Step, one_or_all
from eigengossip.algorithms.rows import Rows, State
from eigengossip.algorithms.rules.dsgd import DDP
from eigengossip.algorithms.step_schedules import LEAST_STEP
from eigengossip.algorithms.traffic import Edges
from eigengossip.runtime.errors import PeerError
from eigengossip.runtime.guards.effect import Effect
from eigengossip.runtime.lazy import Lazy, computed, deferring
from eigengossip.runtime.node import Node
from eigengossip.runtime.row import TensorRow
from eigengossip.runtime.shards.columns import Access, Chunk, Columns
from eigengossip.runtime.stepping.pipeline import Pipeline, Work, unavailable
from eigengossip.runtime.transport.exchange import Exchange
from eigengossip.runtime.wrapped.optimizers import learning_rates


class RankRound(Round):
    """A round whose `descend` is the wrapped optimiser, and whose messages really travel.

    Its ``x`` is the parameters themselves, which it changes in place. It changes no other tensor.

    Attributes
    ----------
    gained
        The fragments to which a delayed exchange has been added.
    """

    overlaps = True
    learning_rate = LEAST_STEP

    def __init__(
        self, x: Columns, exchange: Exchange, update: Callable[[], Any], *, in_place: bool
    ) -> None:
        draw = partial(exchange.uniform, x, exchange.round, exchange.peers.rank)
        place = exchange.round, exchange.traffic, x.layout
        super().__init__(None, 0.0, unavailable, draw, 0.0, *place)
        self._x, self._exchange, self._update, self._in_place = x, exchange, update, in_place
        self.gained: set[int] = set()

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
        """The links of this rank."""
        return self._exchange.traffic.edges(self.index, self._exchange.peers.rank)

    def run(self, step: Step, x: Rows, gradient: Rows, state: State, now: Round) -> Any:
        """Return what a rule's step does, with no copy that it does not need."""
        call = step if self._in_place else partial(deferring, step)
        return call(x, gradient, state, now)

    def descend(self, x: Rows, direction: Rows) -> Rows:
        """Step the wrapped optimiser. A lazy direction is the gradient, which that has already."""
        if x is not self._x:
            self._x.assign(x)
        if direction is None or isinstance(direction, Lazy):
            self._update()
        else:
            with self._x.with_gradient(direction):
                self._update()
        return self._x

    def mix(self, *messages: Message) -> Any:
        """Return this rank's row of each ``W @ message``."""
        if any(isinstance(message, Encoded) for message in messages):
            return one_or_all([decoded(it) + self.correction(it) for it in messages])
        rows = list(map(self._writable, messages))
        if not self._exchange.idle:
            self._do(*(self._work(y, 0, lambda y, _, now: now.start_mix(y)) for y in rows))
        return one_or_all(rows)

    def correction(self, message: Message) -> Rows:
        """Return this rank's row of ``W @ message - message``."""
        early, self._exchange.early = self._exchange.early, None
        if early:
            return early()
        work, pull = self._correcting(message, delayed=False)
        self._do(work)
        return pull()

    def start_correction(self, message: Message) -> Handle:
        """Make a `correction`, and return what gives it."""
        pull = self.correction(message)
        return lambda: pull

    def add_correction(self, x: Rows, message: Message) -> Rows:
        """Return ``x + correction(message)``."""
        if self._exchange.idle:
            return x
        if x is not self._x:
            return x + self.correction(message)
        x.transfer(Access.of(self.correction(message)), x.access(x.row), add=True)
        return x

    def send_early(self, message: Message) -> None:
        """Start this round's first `correction` before its gradient is there."""
        (work, pull), exchange = self._correcting(message, delayed=True), self._exchange
        work.slot.uncounted = uncounted = list[int]()
        finish = self._begin(work)

        def early() -> Tensor:
            finish()
            exchange.sent += sum(uncounted)
            return pull()

        exchange.early = early

    def start_swap(self, message: Message) -> Handle:
        """Make a `swap`, and return what gives it."""
        work, result = self._uncut(message, lambda y, _, now: now.start_swap(y), delayed=False)
        self._do(work)
        return result

    def exchange(self, y: Rows, fragment: int, state: State, start: Start, *, cut: bool) -> Rows:
        """Return y after a fragment's exchange."""
        self._do(self._work(y := self._writable(y), fragment, start, state))
        return y

    def start_exchange(
        self, y: Rows, fragment: int, state: State, start: Start, *, cut: bool
    ) -> Handle:
        """Copy a fragment, and start to replace that copy by what it gains."""
        x = self._x
        if y.shape != x.shape:
            work = self._work(gain := y.clone(), 0, start, state, delayed=True)
        else:
            gain = x.buffer(fragment)
            if y is x:
                x.row.fill(gain, x.held[fragment])
            else:
                x.transfer(Access.of(y), x.access(x.around(gain, fragment)), fragment)
            work = self._work(x, fragment, start, state, delayed=True)
            work.access = x.access(x.around(gain, fragment), work.slot.name)
        work.gains = True
        finish = self._begin(work)
        return lambda: (finish(), gain)[1]

    def add_gain(self, y: Rows, fragment: int, gain: Rows) -> Rows:
        """Return y after an exchange that was started earlier."""
        x = self._x
        self.gained.add(fragment)
        if y.shape != x.shape:
            return y + gain.to(y.device)
        if y is x:
            x.row.add(x.held[fragment], gain)
        else:
            y = y.clone()
            x.transfer(x.access(x.around(gain, fragment)), Access.of(y), fragment, add=True)
        x.recycle(gain)
        return y

    def _writable(self, y: Rows) -> Rows:
        return y if y is self._x else y.clone()

    def _work(
        self,
        y: Rows,
        fragment: int,
        start: Start,
        state: State | None = None,
        *,
        delayed: bool = False,
    ) -> Work:
        """Return the next message, which is a fragment of y if that has the parameters' shape."""
        x, like_model = self._x, y is self._x or getattr(y, "shape", None) == self._x.shape
        access = x.access(x.row) if y is x else Access.of(y)
        chunks = x.chunks[fragment] if like_model else [Chunk(0, slice(0, None))]
        own, exchange = x.own_messages and (like_model or not x.round_robin), self._exchange
        long = len(chunks) > 1 or own or x.gathers or exchange.two_steps
        # NCCL needs all ranks' calls in one order, so it gets no thread.
        background = delayed and long and exchange.peers.backend != "nccl"
        slot = exchange.next_message(own=own, background=background)
        return Work(x, slot, chunks, access, start, State() if state is None else state)

    def _correcting(self, message: Message, *, delayed: bool) -> tuple[Work, Handle]:
        """Return the work of a correction, and what then gives that."""
        message, x = computed(message), self._x

        def start(y: Message, _: State, now: Round) -> Handle:
            return now.start_correction(y)

        if not isinstance(message, Encoded):
            pull = message.clone()
            return self._work(pull, 0, start, delayed=delayed), lambda: pull
        if not (message.packing.narrowed and (short := message.parts[0]).shape == x.shape):
            return self._uncut(message, start, delayed=delayed)
        pull = torch.empty(x.shape, dtype=x.dtype, device=x.device)
        work = self._work(pull, 0, start, delayed=delayed)
        work.access = Access(
            lambda it: message._replace(parts=(short[:, it.own],)), work.access.write
        )
        return work, lambda: pull

    def _uncut(self, message: Message, start: Start, *, delayed: bool) -> tuple[Work, Handle]:
        """Return the work of a message that cannot be cut, and what then gives its result."""
        work, found = self._work(None, 0, start, delayed=delayed), list[Tensor]()
        work.access = Access(lambda _: message, lambda _, result: found.append(result))
        return work, found.pop

    def _do(self, *works: Work) -> None:
        for _ in Pipeline(self._exchange, works).steps():
            pass

    def _begin(self, work: Work) -> Handle:
        """Start a work that goes on during later steps, and return what waits for it."""
        exchange, x, background = self._exchange, self._x, work.slot.background
        steps = Pipeline(exchange, [work], at_once=not background).steps()
        if not background or (len(work.chunks) == 1 and not x.gathers and x.device.type == "cpu"):
            next(steps)

        def finish() -> None:
            if getgeneratorstate(steps) == GEN_CLOSED:
                raise PeerError(
                    f"The exchange of {work.slot.name} was interrupted; resume from a checkpoint."
                )
            list(steps)

        if background:
            return exchange.in_background(finish, x.device)
        return exchange.awaited(finish)


def take_round(
    node: Node,
    algorithm: Composed,
    exchange: Exchange,
    effect: Effect,
    closure: Callable[[], Any] | None,
    descend: bool,
) -> Any:
    """Advance a node's parameters and state, and return the closure's loss.

    A rank that is not to ``descend`` only gossips, with a gradient of zero.
    """
    x, optimizer, state = node.view.columns, node.optimizer, node.state
    rule, in_place, losses = algorithm.rule, algorithm.in_place, list[Any]()
    plain = in_place and type(algorithm.optimizer) is SGD  # Such a rule needs no gradient.

    def update() -> None:
        if descend or isinstance(rule, DDP):  # whose nodes must all take the step of their mean
            with effect.update(watched=effect.due and _takes_effect(state, exchange)):
                losses.append(optimizer.step(closure) if closure and plain else optimizer.step())
            node.row.find_iterates()

    def send_early() -> None:
        if exchange.idle or exchange.early or type(rule).early_message is Algorithm.early_message:
            return
        if (message := algorithm.early_message(x if in_place else x.clone())) is not None:
            RankRound(x, exchange, update, in_place=in_place).send_early(message)

    node.row.find_iterates()
    send_early()  # if the last round has not done so
    now, gradient = RankRound(x, exchange, update, in_place=in_place), None
    if descend and algorithm.outer:
        now.learning_rate = max(learning_rates(optimizer))
    if not plain:
        if closure:
            with torch.enable_grad():
                losses.append(closure())
        now.step_size = _step_size(x, optimizer) if descend else LEAST_STEP
        zeros = partial(torch.zeros, x.shape, dtype=x.dtype, device=x.device)
        gradient = Lazy.of(x.shape, x.dtype, x.device, x.gradient if descend else zeros)
    try:
        result, node.state = algorithm.step(x, gradient, dict(state), now)
    except BaseException:
        for key in (key_of(0, fragment, "gain") for fragment in now.gained):  # These are used up.
            state |= settled({key: state[key]})
            del state[key]
        raise
    if result is not x:
        x.assign(result)
    effect.round_ended()
    exchange.advance()
    send_early()
    return losses[0] if losses else None


def _takes_effect(state: State, exchange: Exchange) -> bool:
    """Return whether an exchange changes the model in this round."""
    if exchange.traffic.timing.delay:
        return any(map(exchange.arrived, under_way(state)))
    return exchange.turn is not None


def _step_size(x: Columns, optimizer: Optimizer) -> float | Tensor:
    """Return the learning rate, or a row of them if the optimiser's groups differ."""
    rates = {
        parameter: max(rate, LEAST_STEP)
        for group, rate in zip(optimizer.param_groups, learning_rates(optimizer), strict=True)
        for parameter in group["params"]
    }
    if len(set(rates.values())) == 1:
        return rates[x.row.parameters[0]]
    each = torch.tensor([rates[p] for p in x.row.parameters], dtype=x.dtype, device=x.device)
    row = TensorRow(rate.expand(size) for rate, size in zip(each, x.row.sizes, strict=True))
    return Lazy.of(x.shape, x.dtype, x.device, partial(x.clone, row))
