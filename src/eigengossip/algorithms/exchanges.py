"""A rule's messages under a timing, a codec and an outer step."""

from dataclasses import replace
from functools import partial
from itertools import count
from typing import NoReturn

from eigengossip.algorithms.composition import Composition
from eigengossip.algorithms.parts import feedback
from eigengossip.algorithms.parts.codecs import Encoded
from eigengossip.algorithms.parts.outer import Nesterov, OuterStep
from eigengossip.algorithms.round import Handle, Message, Round
from eigengossip.algorithms.rows import (
    Rows,
    State,
    cast,
    namespace,
    prefixed,
    slices,
    widened,
    within,
    zeros,
)
from eigengossip.algorithms.step_schedules import LEAST_STEP

#: A key of the state is ``exchange.M.F.NAME``, for fragment F of the M-th message of a round.
PREFIX = "exchange."
#: For each fragment: the sum and the count of the learning rates since its last exchange, and their
#: mean in the period before.
RATES = "learning rates of the fragments"


def settled(state: State) -> State:
    """Return a state of arrays alone, after waiting for the exchanges that it holds."""
    done = dict(state)
    for value in state.values():
        done |= value() if callable(value) else {}
    return done


def under_way(state: State) -> set[int]:
    """Return the fragments that have a delayed exchange."""
    return {
        int(key.split(".")[2]) for key in state if key.startswith(PREFIX) and key.endswith(".gain")
    }


def key_of(message: int, fragment: int, name: str = "") -> str:
    """Return the key of one of the entries of the state."""
    return f"{PREFIX}{message}.{fragment}.{name}"


def by_fragment(algorithm: Composition, x: Rows, name: str) -> State:
    """Return the entries of a state that hold a copy of some rows, cut as the model is."""
    if hasattr(x, "copies"):  # A real rank's parameters are no array.
        copies = x.copies()
    else:
        copies = [1 * widened(x[:, it]) for it in slices(x.shape[1], algorithm.timing.fragments)]
    return {key_of(0, fragment, name): copy for fragment, copy in enumerate(copies)}


class Exchanges:
    """The exchanges of one round, which update the state that they are given.

    A round's first message is taken to be the model: it alone gets the outer step.
    """

    def __init__(self, algorithm: Composition, x: Rows, state: State, now: Round) -> None:
        if now.traffic is None:
            raise ValueError(f"{algorithm.name} runs in simulate, train and GossipOptimizer only.")
        self._algorithm, self._state, self._now, self._traffic = algorithm, state, now, now.traffic
        self._shape, self._messages = x.shape, count()
        if not now.overlaps:  # A real rank may hold a shard of any size.
            algorithm.timing.require_width(x.shape[1])
        if algorithm.outer and now.index == 0:  # Weights may have been loaded since the start.
            state |= by_fragment(algorithm, x, "anchor")

    @staticmethod
    def start(algorithm: Composition, x: Rows) -> State:
        """Return the state before the first round."""
        key = "anchor" if algorithm.reduces else "initial"
        return by_fragment(algorithm, x, key) if algorithm.feeds_back else {}

    def mix(self, y: Message) -> Rows:
        """Return y after the exchanges that end in this round. One may start, and end later."""
        timing, now, message = self._algorithm.timing, self._now, next(self._messages)
        if isinstance(y, Encoded):
            self.refuse("codes its own messages")
        if timing.fragments > 1 and y.shape != self._shape:
            self.refuse("sends more than models")
        for fragment in range(timing.fragments if timing.delay else 0):
            gain = key_of(message, fragment, "gain")
            if gain in self._state and now.arrived(fragment):
                self._state |= settled({gain: self._state[gain]})
                y = now.add_gain(y, fragment, self._state.pop(gain))
        starting, outer = now.starting, None if message else self._outer(y)
        if starting is None or not (now.exchanges or outer):
            return y

        prefix, coded = key_of(message, starting), y.shape == self._shape
        own, start = self._taken(prefix), partial(self._start, outer=outer, coded=coded)
        cut = coded and self._algorithm.depends_on_chunks
        if timing.delay:
            finish = now.start_exchange(y, starting, own, start, cut=cut)
            self._state[prefix + "gain"] = lambda: prefixed({"gain": finish()} | own, prefix)
            return y
        try:
            return now.exchange(y, starting, own, start, cut=cut)
        finally:
            self._state |= prefixed(own, prefix)

    def add_correction(self, x: Rows, message: Rows) -> Rows:
        """Return x plus the coded `start_correction`."""
        self._require_codec_alone(message)
        codec, now = self._algorithm.codec, self._now
        if codec and not self._algorithm.codes_changes and message.shape == self._shape:
            return now.add_correction(x, codec(message, now.layout)) if now.exchanges else x
        return x + self.start_correction(message)()

    def start_correction(self, message: Rows) -> Handle:
        """Start ``W @ message - message``, coded."""
        self._require_codec_alone(message)
        prefix = key_of(next(self._messages), 0)
        if not self._now.exchanges or message.shape != self._shape:
            return self._now.start_correction(message)
        own, cut = self._taken(prefix), self._algorithm.depends_on_chunks
        correction = self._now.exchange(message, 0, own, self._correction, cut=cut)
        self._state |= prefixed(own, prefix)
        return lambda: cast(correction, message.dtype)

    def refuse(self, what: str) -> NoReturn:
        """Raise the error for a rule that does what its parts cannot follow."""
        raise ValueError(
            f"The rule of {self._algorithm.name} {what}. fragments, delay and outer act on models "
            "that are passed to mix, and compress on those passed to mix or correction; leave them "
            "out."
        )

    def _outer(self, y: Rows) -> OuterStep | None:
        """Return this round's outer step, whose momentum may shrink as the learning rate has."""
        outer, now = self._algorithm.outer, self._now
        if not (isinstance(outer, Nesterov) and outer.anneal):
            return outer
        shape, rates = (y.shape[0], 3, self._algorithm.timing.fragments), self._state.get(RATES)
        rates = zeros(shape, y) if rates is None or rates.shape != shape else 1 * rates
        rates[:, 0] += now.learning_rate
        rates[:, 1] += 1
        self._state[RATES] = rates
        if (fragment := now.starting) is None:
            return outer
        mean = (rates[:, :1, fragment] / rates[:, 1:2, fragment]).clip(LEAST_STEP, None)
        kept = mean / namespace(y).maximum(mean, rates[:, 2:, fragment])
        rates[:, :2, fragment] *= 0
        rates[:, 2:, fragment] = mean
        return replace(outer, kept=kept)

    def _start(
        self, y: Rows, own: State, now: Round, *, outer: OuterStep | None, coded: bool
    ) -> Handle:
        """Start the exchange of some of a fragment's columns, which gives their next values."""
        dtype = y.dtype
        if outer and outer.rule != "mixed":
            y = cast(outer.step(y, own, now), dtype)
        mix = self._mix(y, own, now, coded=coded)

        def finish() -> Rows:
            x = mix()
            x = cast(outer.step(x, own, now) if outer and outer.rule == "mixed" else x, dtype)
            if "anchor" in own:
                own["anchor"] = widened(x)
            return x

        return finish

    def _mix(self, y: Rows, own: State, now: Round, *, coded: bool) -> Handle:
        algorithm, codec = self._algorithm, self._algorithm.codec
        if not now.exchanges:
            return lambda: y
        if not (codec and coded):
            return now.start_adding(y, y) if algorithm.timing.delay else now.start_mix(y)
        if self._traffic.reduces:
            return feedback.against_mean(widened(y), codec, algorithm.outer, own, now)
        if not algorithm.codes_changes:
            return now.start_adding(y, codec(y, now.layout))
        correction = self._correction(y, own, now)
        return lambda: now.plus(y, correction(), into=y)

    def _correction(self, y: Rows, own: State, now: Round) -> Handle:
        algorithm, codec = self._algorithm, self._algorithm.codec
        assert codec
        if not algorithm.codes_changes:
            return now.start_correction(codec(y, now.layout))
        scheme, gamma = feedback.scheme(codec, self._traffic.gossip, algorithm.outer)
        return scheme(widened(y), codec, algorithm.gamma or gamma, own, now)

    def _require_codec_alone(self, message: Message) -> None:
        if isinstance(message, Encoded):
            self.refuse("codes its own messages")
        if not self._algorithm.codec or self._algorithm.outlasts_round:
            self.refuse("uses correction or add_correction")

    def _taken(self, prefix: str) -> State:
        """Remove a fragment's entries from the state, for as long as its exchange works on them."""
        return {key: self._state.pop(prefix + key) for key in within(self._state, prefix)}
