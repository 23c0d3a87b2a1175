"""The linear map of an algorithm, found by probing its ``step``.

An algorithm reaches other nodes through W alone. So on an eigenvector of W, one coordinate of its
model and state follows a small recurrence, whose entries are polynomials in the rate
``1 - lambda``. Two nodes whose W has that eigenvalue show it: push them apart along each entry of
the state, take a step, and see how far apart they are. One call of ``step`` does this for several
pairs, in its rows, and for every entry, in its columns.
"""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, reduce
from typing import NoReturn

import numpy as np

from eigengossip.algorithms.composed import Composed
from eigengossip.algorithms.parts.codecs import Encoded
from eigengossip.algorithms.parts.optimizers import SGD
from eigengossip.algorithms.parts.timing import Timing
from eigengossip.algorithms.round import Message, Round
from eigengossip.algorithms.rows import Rows, State
from eigengossip.algorithms.rules.dsgd import DDP, AllReduce
from eigengossip.algorithms.traffic import Traffic
from eigengossip.core.arrays import Array
from eigengossip.core.limits import whole
from eigengossip.gossip.building.build import topology
from eigengossip.gossip.core import Gossip
from eigengossip.spectral.recurrences import Span

MAX_GAP = 20_000
_RATES = np.array([0, 1, 2, 0.5, 1.5, 0.25, 0.75])  # The last checks the polynomial of the others.
_SIZES = 2.0 ** np.array([0, -10, 10, -5, 5, -2, 2])[:, None]  # Unequal, to expose any clipping.
_PUSHES = (np.array([1, -1]) * _SIZES).reshape(-1, 1)
_TO_POLYNOMIAL = np.linalg.inv(np.vander(_RATES[:-1], increasing=True))
#: The columns: the state at rest, a gradient, the entries, and then blends of all those pushes.
_REST, _GRADIENT, _FIRST, _BLEND, _WIDTH = 0, 1, 2, 24, 64
_BLENDS = np.sin(np.arange(1.0, _BLEND * (_WIDTH - _BLEND) + 1) ** 2).reshape(_BLEND, -1)
_PATTERNS = np.hstack([np.eye(_BLEND), _BLENDS])
_STEPS_OF_OWN_RULES = 600  # which may count rounds, or warm up


class _NotLinearError(Exception):
    pass


def as_analysed(parts: Composed) -> Composed:
    """Put SGD for an optimiser that is not linear, and no codec for bfloat16.

    DDP is then all-reduce. Fragments differ by a shift, so are one.
    """
    return replace(
        parts,
        rule=AllReduce() if isinstance(parts.rule, DDP) else parts.rule,
        optimizer=parts.optimizer if parts.optimizer.linear else SGD(),
        codec=None if parts.codec and parts.codec.precise else parts.codec,
        timing=Timing(parts.timing.every, 1, min(parts.timing.delay, parts.timing.every)),
    )


@dataclass(frozen=True, eq=False)
class Response:
    """The steps that an algorithm repeats. Entry 0 of its state is the model.

    Attributes
    ----------
    maps
        Of shape ``(exchanges, gap, degree + 1, size, size + 1)``: for each step up to an exchange
        and each power of the rate, the next state from the state and then the gradient.
    """

    maps: Array

    @classmethod
    def of(cls, parts: Composed, gossip: Gossip, step_size: float = 1.0) -> "Response | None":
        """Probe an algorithm. Return None unless it is linear, repeats, and uses W as a whole."""
        if parts.built_in:  # Only its timing matters, so every gossip gives the same.
            return _of_preset(replace(parts, options=()), gossip.local_steps, step_size)
        return cls._probed(parts, gossip, step_size)

    @classmethod
    def _probed(cls, parts: Composed, gossip: Gossip, step_size: float) -> "Response | None":
        traffic = parts.traffic(gossip)
        gap = whole("For this analysis, the steps between exchanges", traffic.gap, 1, MAX_GAP)
        if parts.codec:
            return None
        cycles = 2 if parts.built_in else max(4, _STEPS_OF_OWN_RULES // gap)
        try:
            with np.errstate(all="ignore"):
                maps = _Prober(parts, traffic, step_size).run(cycles * gap)
        except _NotLinearError:
            return None
        maps = maps.reshape(cycles, gap, *maps.shape[1:])
        if parts.built_in:
            return cls(maps[1:])
        for period in range(1, cycles // 3 + 1):
            late = maps[(cycles // 2) // period * period :]
            if np.allclose(late[period:], late[:-period], 1e-9, 1e-12):
                return cls(late[:period])
        return None

    @property
    def size(self) -> int:
        """The entries of the state."""
        return self.maps.shape[-2]

    @cached_property
    def local(self) -> list[Span]:
        """The steps before each exchange, which no rate affects."""
        empty = Span.empty(self.size)
        return [reduce(Span.then, map(Span.step, steps[:-1, 0]), empty) for steps in self.maps]

    def exchange(self, index: int, rates: Array) -> Array:
        """Return the map of an exchange at each of some rates."""
        powers = self.maps[index % len(self.maps), -1]
        return np.tensordot(rates[..., None] ** np.arange(len(powers)), powers, 1)


@lru_cache(128)
def _of_preset(parts: Composed, local_steps: int, step_size: float) -> Response | None:
    return Response._probed(
        parts, replace(topology("complete:2"), local_steps=local_steps), step_size
    )


class _Probe(Round):
    @property
    def edges(self) -> NoReturn:
        raise _NotLinearError

    def _send(self, message: Message) -> Rows:
        return _refuse() if isinstance(message, Encoded) else message


class _Prober:
    def __init__(self, parts: Composed, traffic: Traffic, step_size: float) -> None:
        self._parts, self._traffic, self._step_size = parts, traffic, step_size
        self._x = np.zeros((len(_PUSHES), _WIDTH))
        self._state, self._entries = parts.start(self._x), list[str]()
        self._gradient = self._pushed(self._x, _GRADIENT)

    def run(self, steps: int) -> Array:
        """Return each step's map, as polynomials."""
        found = [self._step(t) for t in range(steps)]
        size = 1 + len(self._entries)
        values = np.zeros((len(_RATES), steps, size, size + 1))
        for t, apart in enumerate(found):
            values[:, t, : apart.shape[1]] = apart[..., [*range(_FIRST, _FIRST + size), _GRADIENT]]
        powers = np.tensordot(_TO_POLYNOMIAL, values[:-1] - values[0], 1)
        powers[np.abs(powers) < 1e-11 * np.abs(values).max(axis=0)] = 0
        powers[0] = values[0]
        _require_close(np.polynomial.polynomial.polyval(_RATES[-1], powers), values[-1])
        return powers[: 1 + np.flatnonzero(powers.any(axis=(1, 2, 3))).max()].swapaxes(0, 1)

    def _step(self, t: int) -> Array:
        """Return how far apart each pair is after a step, by entry and column."""
        state = self._state | {
            key: self._pushed(self._state[key], column)
            for column, key in enumerate(self._entries, _FIRST + 1)
            if key in self._state
        }
        multiply = np.copy if self._traffic.turn(t) is None else _mix_pairs
        now = _Probe(self._step_size, 0.0, multiply, _refuse, 0.0, t, self._traffic)
        pushed = self._pushed(self._x, _FIRST)
        self._x, self._state = self._parts.step(pushed, self._gradient, state, now)
        self._note_entries(self._state)
        rows = np.array([self._x, *(self._state.get(key, 0 * pushed) for key in self._entries)])
        moved = (rows - rows[..., _REST, None]) / _PUSHES
        apart = moved[:, ::2]
        _require_close(moved[:, 1::2], apart)
        _require_close(apart[..., :_BLEND] @ _BLENDS, apart[..., _BLEND:])
        return apart.swapaxes(0, 1)

    def _note_entries(self, state: State) -> None:
        """Add what a push has reached. The rest, such as a count of steps, goes its own way."""
        for key, rows in state.items():
            if key in self._entries or np.ndim(rows) == 0 or np.allclose(rows, rows[0], 1e-12, 0):
                continue
            if rows.shape != self._x.shape or len(self._entries) == _BLEND - _FIRST - 1:
                raise _NotLinearError
            self._entries.append(key)

    @staticmethod
    def _pushed(rows: Array, column: int) -> Array:
        return rows[:, _REST, None] + _PUSHES * _PATTERNS[column]


def _mix_pairs(rows: Array) -> Array:
    pairs = rows.reshape(len(_RATES), 2, -1)
    return (pairs + _RATES[:, None, None] / 2 * (pairs[:, ::-1] - pairs)).reshape(rows.shape)


def _refuse() -> NoReturn:
    raise _NotLinearError


def _require_close(a: Array, b: Array) -> None:
    if not np.abs(a - b).max() <= 1e-8 * np.abs(b).max():
        raise _NotLinearError
