"""What an algorithm may ask of a round, and how that is done where all nodes are held."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeAlias

import numpy as np

from eigengossip.algorithms.layout import Layout
from eigengossip.algorithms.parts.codecs import Codec, Encoded, decoded
from eigengossip.algorithms.rows import Rows, State, chunks, namespace, shifted, slices, zeros
from eigengossip.algorithms.traffic import Edges, Traffic

Message: TypeAlias = Rows | Encoded
#: Finishes an exchange that has been started, and returns its result. It is called once.
Handle: TypeAlias = Callable[[], Any]
#: Starts the exchange of some columns, which gives their next values. It updates their state.
Start: TypeAlias = Callable[[Rows, State, "Round"], Handle]
#: A rule's `Algorithm.step`.
Step: TypeAlias = Callable[[Rows, Rows, State, "Round"], Any]


@dataclass
class Round:
    """An algorithm's view of one round.

    Attributes
    ----------
    step_size
        This round's, after any schedule. It may be a tensor without dimensions.
    uniform
        Returns numbers in (0, 1) of the shape of ``x``, fixed by the seed, the round and the node.
    sent
        The bytes that one node has sent to one neighbour so far.
    index
        The number of the round, from 0.
    layout
        The model's tensors in the columns at hand.
    """

    step_size: Any
    weight_decay: float
    multiply: Callable[[Rows], Rows]
    uniform: Callable[[], Rows]
    sent: float = 0.0
    index: int = 0
    traffic: Traffic | None = None
    layout: Layout = field(default_factory=Layout)

    #: Whether a started exchange travels while later rounds run.
    overlaps: ClassVar[bool] = False

    @property
    def exchanges(self) -> bool:
        """False in a local step, in which W is the identity and nothing is sent."""
        return self.traffic is None or self.traffic.turn(self.index) is not None

    @property
    def learning_rate(self) -> Any:
        """The step size, or the largest if those of the parameters differ."""
        return self.step_size

    @property
    def starting(self) -> int | None:
        """The fragment whose exchange starts in this round, if there is one."""
        return self.traffic.timing.starting(self.index) if self.traffic else 0

    def arrived(self, fragment: int) -> bool:
        """Return whether a fragment's delayed exchange takes effect by this round."""
        return self.traffic is None or self.traffic.timing.arrived(fragment, self.index)

    @property
    def edges(self) -> Edges:
        """The links that this round uses, for `swap`."""
        assert self.traffic
        return self.traffic.edges(self.index)

    def descend(self, x: Rows, direction: Rows) -> Rows:
        """Return the local update: ``x - step_size (direction + weight_decay x)``."""
        if self.weight_decay:
            x = (1 - self.step_size * self.weight_decay) * x
        if hasattr(self.step_size, "addcmul"):  # which takes one pass over the memory
            return x.addcmul(direction, self.step_size, value=-1)
        return -self.step_size * direction + x  # In this order, NumPy reuses the temporary.

    def mix(self, *messages: Message) -> Any:
        """Return ``W @ message``, or a tuple of these for several messages."""
        return one_or_all([self.multiply(self._send(message)) for message in messages])

    def correction(self, message: Message) -> Rows:
        """Return ``W @ message - message``, for a W whose rows sum to 1. It sends what `mix` does.

        Use it for a state that adds these up. Its rounding errors scale with the rows' differences
        where all nodes are held, not with the rows, so they do not build up in the nodes' sum.
        """
        return self.start_correction(message)()

    def add_correction(self, x: Rows, message: Message) -> Rows:
        """Return ``x + correction(message)``, which a real rank adds in one pass."""
        return x + self.correction(message)

    def swap(self, message: Message) -> Rows:
        """Send a row along each of the `edges`, and return the row that came the other way."""
        return self.start_swap(message)()

    def start_mix(self, message: Rows) -> Handle:
        """Start a `mix`. A real rank overwrites the message."""
        return lambda: self.mix(message)

    def start_adding(self, x: Rows, message: Message) -> Handle:
        """Start an `add_correction`. A real rank overwrites x."""
        correction = self.start_correction(message)
        return lambda: x + correction()

    def start_correction(self, message: Message) -> Handle:
        """Start a `correction`."""
        rows = self._send(message)
        if len(rows) > 1 and (self.traffic is None or self.traffic.gossip.doubly_stochastic):
            rows = rows - rows[:1]
        return lambda: self.multiply(rows) - rows

    def start_swap(self, message: Message) -> Handle:
        """Start a `swap`."""
        rows, edges = self._send(message), self.edges
        return lambda: rows[np.lexsort((edges.owners, edges.neighbours))]

    def start_mean(self, v: Rows, codec: Codec) -> Handle:
        """Start a compressed all-reduce, which gives the mean of the rows and each node's error.

        Each node receives a coded slice from all, and hands out their coded mean. It adds the error
        of that to its own, so that the errors' mean is all that the result lacks.
        """
        mean, error = zeros(v.shape, v), zeros(v.shape, v)
        for owner, part in enumerate(slices(v.shape[1], len(v))[: v.shape[1]]):
            received = self._send(codec(v[:, part], layout := self.layout.cut(part)))
            exact = received.mean(0)[None]
            mean[:, part], error[:, part] = codec(exact, layout).decoded(), v[:, part] - received
            error[owner, part] += len(v) * (exact[0] - mean[0, part])
        return lambda: (mean, error)

    def code_change(self, y: Rows, codec: Codec, copy: Rows, total: Rows) -> bool:
        """Let a kernel update the state of `feedback.choco` in place. Return whether one has."""
        return False

    def run(self, step: Step, x: Rows, gradient: Rows, state: State, now: "Round") -> Any:
        """Return what a rule's step does, given the round that it is to see."""
        return step(x, gradient, state, now)

    def plus(self, a: Rows, b: Message, factor: float = 1, *, into: Rows | None) -> Rows:
        """Return ``a + factor b``. A real rank writes that ``into`` rows of no more use."""
        b = decoded(b)
        return a + b if factor == 1 else a - b if factor == -1 else a + factor * b

    def exchange(self, y: Rows, fragment: int, state: State, start: Start, *, cut: bool) -> Rows:
        """Return y after a fragment's exchange. Real ranks always ``cut`` that in chunks."""
        return self._replaced(y, fragment, self._exchanged(y, fragment, state, start, cut))

    def start_exchange(
        self, y: Rows, fragment: int, state: State, start: Start, *, cut: bool
    ) -> Handle:
        """Start an `exchange` that takes effect later, and gives what the fragment gains by it."""
        gain = self._exchanged(y, fragment, state, start, cut) - y[:, self._part(y, fragment)]
        return lambda: gain

    def add_gain(self, y: Rows, fragment: int, gain: Rows) -> Rows:
        """Return y after an exchange that was started earlier."""
        return self._replaced(y, fragment, y[:, self._part(y, fragment)] + gain)

    def _exchanged(self, y: Rows, fragment: int, state: State, start: Start, cut: bool) -> Rows:
        part, layout = self._part(y, fragment), self.layout

        def exchanged(columns: slice, own: State) -> Rows:
            self.layout = layout.cut(columns)
            try:
                return start(y[:, columns], own, self)()
            finally:
                self.layout = layout

        if not cut or len(cuts := chunks(part, y.shape[1])) == 1:
            return exchanged(part, state)
        states = [{key: v[:, shifted(it, part.start)] for key, v in state.items()} for it in cuts]
        values = list(map(exchanged, cuts, states))
        state.clear()
        state |= {key: namespace(y).hstack([own[key] for own in states]) for key in states[0]}
        return namespace(y).hstack(values)

    def _replaced(self, y: Rows, fragment: int, values: Rows) -> Rows:
        if values.shape == y.shape:
            return values
        (y := 1 * y)[:, self._part(y, fragment)] = values
        return y

    def _part(self, y: Rows, fragment: int) -> slice:
        return slices(y.shape[1], self.traffic.timing.fragments if self.traffic else 1)[fragment]

    def _send(self, message: Message) -> Rows:
        rows = decoded(message)
        # Over several gossip steps, a message travels as it was decoded.
        if isinstance(message, Encoded) and (not self.traffic or self.traffic.gossip.steps.single):
            self.sent += message.bytes_each
        elif len(rows):
            self.sent += rows.nbytes / len(rows)
        return rows


class WrappedRound(Round):
    """The base of a round that stands between a rule and another round, and changes some calls."""

    def __init__(self, now: Round) -> None:
        vars(self).update(vars(now))
        self._now = now

    @property
    def exchanges(self) -> bool:
        """That of the other round."""
        return self._now.exchanges

    @property
    def edges(self) -> Edges:
        """Those of the other round."""
        return self._now.edges


def one_or_all(results: list[Rows]) -> Any:
    """Return a lone result as it is, and several as a tuple."""
    return results[0] if len(results) == 1 else tuple(results)
