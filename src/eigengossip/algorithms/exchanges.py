"""A rule's messages under a timing, a codec and an outer step."""

from itertools import count
from typing import TYPE_CHECKING, NoReturn

from eigengossip.algorithms.parts import feedback
from eigengossip.algorithms.parts.codecs import Encoded
from eigengossip.algorithms.round import Handle, Message, Round
from eigengossip.algorithms.rows import Rows, State, cast, prefixed, slices, widened, within, zeros

if TYPE_CHECKING:
    from eigengossip.algorithms.composed import Composed

#: A key of the state is ``exchange.M.F.NAME``, for fragment F of the M-th message of a round.
PREFIX = "exchange."


def settled(state: State) -> State:
    """Return a state of arrays alone, after waiting for the exchanges that it holds."""
    done = dict(state)
    for value in state.values():
        done |= value() if callable(value) else {}
    return done


def arrived(fragments: int, x: Rows, state: State) -> State:
    """Let the model's delayed exchanges take effect on x now, and return the state without them."""
    state = settled(state)
    for fragment, part in enumerate(slices(x.shape[1], fragments)):
        if (key := _prefix(0, fragment) + "gain") in state:
            x[:, part] += state.pop(key)
    return state


def under_way(state: State) -> set[int]:
    """Return the fragments that have a delayed exchange."""
    return {
        int(key.split(".")[2]) for key in state if key.startswith(PREFIX) and key.endswith(".gain")
    }


def by_fragment(algorithm: "Composed", x: Rows, name: str) -> State:
    """Return the entries of a state that hold a copy of some rows, cut as the model is."""
    parts = enumerate(slices(x.shape[1], algorithm.timing.fragments))
    return {_prefix(0, fragment) + name: 1 * widened(x[:, part]) for fragment, part in parts}


def joined(state: State, width: int, fragments: int, name: str) -> Rows | None:
    """Undo `by_fragment`, with zeros for those that are missing, or return None if all are."""
    rows = None
    for fragment, part in enumerate(slices(width, fragments)):
        if (own := state.get(_prefix(0, fragment) + name)) is not None:
            rows = zeros((len(own), width), own) if rows is None else rows
            rows[:, part] = own
    return rows


class Exchanges:
    """The exchanges of one round, which update the state that they are given.

    A round's first message is taken to be the model: it alone gets the outer step.
    """

    def __init__(self, algorithm: "Composed", x: Rows, state: State, now: Round) -> None:
        if now.traffic is None:
            raise ValueError(f"{algorithm.name} runs in simulate, train and GossipOptimizer only.")
        self._algorithm, self._state, self._now, self._traffic = algorithm, state, now, now.traffic
        self._shape, self._messages = x.shape, count()
        if not now.overlaps:  # A real rank may hold a shard of any size.
            algorithm.timing.require_width(x.shape[1])
        if algorithm.outer and now.index == 0:  # Weights may have been loaded since the start.
            state |= by_fragment(algorithm, x, "anchor")

    @staticmethod
    def start(algorithm: "Composed", x: Rows) -> State:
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
        stateless = not (self._algorithm.outlasts_round or self._algorithm.feeds_back)
        if stateless and y.shape == self._shape:  # A real rank does this in place.
            return self._precisely(y, y)
        for fragment in range(timing.fragments if timing.delay else 0):
            gain = _prefix(message, fragment) + "gain"
            if gain in self._state and now.arrived(fragment):
                self._state |= settled({gain: self._state[gain]})
                part = self._part(y, fragment)
                y = self._replaced(y, part, y[:, part] + self._state.pop(gain))
        starting = now.starting
        if starting is None or not (now.exchanges or self._algorithm.outer):
            return y

        prefix, part = _prefix(message, starting), self._part(y, starting)
        own, sent = self._taken(prefix), 1 * y[:, part] if timing.delay else y[:, part]
        finish = self._start(sent, own, is_model=message == 0, coded=y.shape == self._shape)
        if timing.delay:
            self._state[prefix + "gain"] = lambda: prefixed({"gain": finish() - sent} | own, prefix)
            return y
        y = self._replaced(y, part, finish())
        self._state |= prefixed(own, prefix)
        return y

    def add_correction(self, x: Rows, message: Rows) -> Rows:
        """Return x plus the coded `start_correction`."""
        self._require_codec_alone(message)
        if not self._algorithm.codes_changes and message.shape == self._shape:
            return self._precisely(x, message)
        return x + self.start_correction(message)()

    def start_correction(self, message: Rows) -> Handle:
        """Start ``W @ message - message``, coded."""
        self._require_codec_alone(message)
        prefix = _prefix(next(self._messages), 0)
        if not self._now.exchanges or message.shape != self._shape:
            return self._now.start_correction(message)
        own = self._taken(prefix)
        correction = cast(self._correction(message, own)(), message.dtype)
        self._state |= prefixed(own, prefix)
        return lambda: correction

    def refuse(self, what: str) -> NoReturn:
        """Raise the error for a rule that does what its parts cannot follow."""
        raise ValueError(
            f"The rule of {self._algorithm.name} {what}. fragments, delay and outer act on models "
            "that are passed to mix, and compress on those passed to mix or correction; leave them "
            "out."
        )

    def _precisely(self, x: Rows, message: Rows) -> Rows:
        assert self._algorithm.codec
        now = self._now
        return now.add_correction(x, self._algorithm.codec(message)) if now.exchanges else x

    def _start(self, y: Rows, own: State, *, is_model: bool, coded: bool) -> Handle:
        """Start one fragment's exchange, which gives its next value."""
        outer, dtype = self._algorithm.outer if is_model else None, y.dtype
        if outer and outer.rule != "mixed":
            y = cast(outer.step(y, own), dtype)
        mix = self._mix(y, own, coded=coded and self._algorithm.codec is not None)

        def finish() -> Rows:
            x = cast(outer.step(mix(), own) if outer and outer.rule == "mixed" else mix(), dtype)
            if "anchor" in own:
                own["anchor"] = widened(x)
            return x

        return finish

    def _mix(self, y: Rows, own: State, *, coded: bool) -> Handle:
        now, codec = self._now, self._algorithm.codec
        if not now.exchanges:
            return lambda: y
        if codec and coded and self._traffic.reduces:
            return feedback.against_mean(widened(y), codec, own, now)
        if not self._algorithm.timing.delay:  # A real rank does these two in place.
            if not (codec and coded):
                return lambda: now.mix(y)
            if not self._algorithm.codes_changes:
                return lambda: now.add_correction(y, codec(y))
        correction = self._correction(y, own) if coded else now.start_correction(y)
        return lambda: y + correction()

    def _correction(self, y: Rows, own: State) -> Handle:
        algorithm, codec, now = self._algorithm, self._algorithm.codec, self._now
        assert codec
        if not algorithm.codes_changes:
            return now.start_correction(codec(y))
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

    def _part(self, y: Rows, fragment: int) -> slice:
        return slices(y.shape[1], self._algorithm.timing.fragments)[fragment]

    def _replaced(self, y: Rows, part: slice, values: Rows) -> Rows:
        if values.shape == y.shape:
            return values
        y = self._now.writable(y)
        y[:, part] = values
        return y


def _prefix(message: int, fragment: int) -> str:
    return f"{PREFIX}{message}.{fragment}."
