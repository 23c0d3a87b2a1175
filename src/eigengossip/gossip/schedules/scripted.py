"""Gossip that a user's function of the round decides."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from eigengossip.gossip.mixing import Mixing
from eigengossip.gossip.schedules.periodic import Cycle, Degrees, Schedule
from eigengossip.gossip.topologies import graphs

_SAMPLE = 64  # rounds that tell what kind of gossip it is


@dataclass(frozen=True, eq=False)
class Scripted(Schedule):
    """Whatever a function gives for each step. Any two nodes may come to be linked.

    ``build`` turns what the function returns into a matrix, as `eigengossip.topology` would.
    """

    function: Callable[[int], Any]
    build: Callable[[Any], Mixing]
    _latest: dict[int, Mixing] = field(default_factory=dict, init=False)

    @classmethod
    def of(cls, function: Callable[[int], Any], build: Callable[[Any], Mixing]) -> "Scripted":
        """Return the schedule, on as many nodes as its first step has."""
        return cls(graphs.complete(build(function(0)).n), function, build)

    def mixing(self, t: int, seed: int) -> Mixing:
        """Return the matrix of step ``t``, which must be of the kind of the first ones."""
        if t < _SAMPLE:
            return self._sample.mixings[t]
        if (found := self._latest.get(t)) is None:
            self._latest.clear()
            found = self._latest[t] = self._built(t)
        for kind in "symmetric", "doubly_stochastic":
            if getattr(self, kind) and not getattr(found, kind):
                raise ValueError(
                    f"The topology's first {_SAMPLE} rounds are {kind.replace('_', ' ')}, and "
                    f"round {t} is not; give its period, so that all are looked at beforehand."
                )
        return found

    def degrees(self) -> Degrees:
        """Count the messages of the first steps."""
        return self._sample.degrees()

    @cached_property
    def symmetric(self) -> bool:
        """Whether the first matrices are symmetric."""
        return self._sample.symmetric

    @cached_property
    def doubly_stochastic(self) -> bool:
        """Whether the rows of the first matrices sum to 1."""
        return self._sample.doubly_stochastic

    @cached_property
    def _sample(self) -> Cycle:
        return Cycle(self.network, tuple(map(self._built, range(_SAMPLE))))

    def _built(self, t: int) -> Mixing:
        if (found := self.build(self.function(t))).n != self.network.n:
            raise ValueError(
                f"The topology has {self.network.n} nodes in round 0 and {found.n} in round {t}; "
                "give it the same in all."
            )
        return found
