"""The linear map of an algorithm, found by probing its ``step``.

An algorithm reaches other nodes through W alone. So on an eigenvector of W, one coordinate of its
model and state follows a small recurrence, whose entries are polynomials in the rate
``1 - lambda``. Two nodes whose W has that eigenvalue show it: push them apart along each entry of
the state, take a step, and see how far apart they are. One call of ``step`` does this for several
pairs, in its rows, and for every entry, in its columns.
"""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, reduce
from itertools import groupby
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
_PERTURBATIONS = (np.array([1, -1]) * _SIZES).reshape(-1, 1)
_TO_POLYNOMIAL = np.linalg.inv(np.vander(_RATES[:-1], increasing=True))
#: The columns: the state at rest, a gradient, the entries, and then mixtures that test linearity.
_REST, _GRADIENT, _FIRST, _MIXED, _WIDTH = 0, 1, 2, 24, 64
_MIXTURES = np.sin(np.arange(1.0, _MIXED * (_WIDTH - _MIXED) + 1) ** 2).reshape(_MIXED, -1)
_PATTERNS = np.hstack([np.eye(_MIXED), _MIXTURES])
_STEPS_OF_OWN_RULES = 600  # which may count rounds, or warm up


class _NotLinearError(Exception):
    pass


def as_analysed(parts: Composed) -> Composed:
    """Return the linear algorithm that stands for this one in the theory.

    SGD replaces an optimiser that is not linear, so DDP becomes all-reduce. A precise codec such as
    bfloat16 is left out. Fragments differ only by a shift in time, so they count as one.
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
        """Probe an unfragmented algorithm. The result is None unless it is linear and repeats."""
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
        # A preset's step changes only as an exchange starts or arrives, so the others are copies.
        ends = np.arange(1, cycles * gap + 1)
        since = np.minimum(ends % gap, (ends - traffic.timing.delay) % gap)
        probed = (since <= 2) | (not parts.built_in)
        try:
            with np.errstate(all="ignore"):
                maps = _Prober(parts, traffic, step_size).run(np.flatnonzero(probed).tolist())
        except _NotLinearError:
            return None
        maps = maps[probed.cumsum() - 1].reshape(cycles, gap, *maps.shape[1:])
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
        return [_joined(steps[:-1, 0]) for steps in self.maps]

    def exchange(self, index: int, rates: Array) -> Array:
        """Return the map of an exchange at each of some rates."""
        powers = self.maps[index % len(self.maps), -1]
        return np.tensordot(rates[..., None] ** np.arange(len(powers)), powers, 1)


def _joined(steps: Array) -> Span:
    """Join steps in turn. A run of equal ones takes logarithmic time."""
    runs = (list(run) for _, run in groupby(steps, np.ndarray.tobytes))
    spans = (Span.step(run[0]).repeated(len(run)) for run in runs)
    return reduce(Span.then, spans, Span.empty(steps.shape[1]))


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
        self._x = np.zeros((len(_PERTURBATIONS), _WIDTH))
        self._state, self._entries = parts.start(self._x), list[str]()
        self._gradient = self._perturbed(self._x, _GRADIENT)

    def run(self, steps: list[int]) -> Array:
        """Return the maps of these steps, as polynomials."""
        found = [self._step(t) for t in steps]
        size = 1 + len(self._entries)
        values = np.zeros((len(_RATES), len(steps), size, size + 1))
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
            key: self._perturbed(self._state[key], column)
            for column, key in enumerate(self._entries, _FIRST + 1)
            if key in self._state
        }
        multiply = np.copy if self._traffic.turn(t) is None else _mix_pairs
        now = _Probe(self._step_size, 0.0, multiply, _refuse, 0.0, t, self._traffic)
        perturbed = self._perturbed(self._x, _FIRST)
        self._x, self._state = self._parts.step(perturbed, self._gradient, state, now)
        self._note_entries(self._state)
        rows = np.array([self._x, *(self._state.get(key, 0 * perturbed) for key in self._entries)])
        moved = (rows - rows[..., _REST, None]) / _PERTURBATIONS
        apart = moved[:, ::2]
        _require_close(moved[:, 1::2], apart)
        _require_close(apart[..., :_MIXED] @ _MIXTURES, apart[..., _MIXED:])
        return apart.swapaxes(0, 1)

    def _note_entries(self, state: State) -> None:
        """Add the entries that a perturbation has reached, and not others, such as a step count."""
        for key, rows in state.items():
            if key in self._entries or np.ndim(rows) == 0 or np.allclose(rows, rows[0], 1e-12, 0):
                continue
            if rows.shape != self._x.shape or len(self._entries) == _MIXED - _FIRST - 1:
                raise _NotLinearError
            self._entries.append(key)

    @staticmethod
    def _perturbed(rows: Array, column: int) -> Array:
        return rows[:, _REST, None] + _PERTURBATIONS * _PATTERNS[column]


def _mix_pairs(rows: Array) -> Array:
    pairs = rows.reshape(len(_RATES), 2, -1)
    return (pairs + _RATES[:, None, None] / 2 * (pairs[:, ::-1] - pairs)).reshape(rows.shape)


def _refuse() -> NoReturn:
    raise _NotLinearError


def _require_close(a: Array, b: Array) -> None:
    if not np.abs(a - b).max() <= 1e-8 * np.abs(b).max():
        raise _NotLinearError
