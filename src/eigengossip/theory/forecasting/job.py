"""What is to be forecast, whatever the problem."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from eigengossip.algorithms.composed import Composed
from eigengossip.gossip.core import Gossip
from eigengossip.problems.metrics import evaluation_rounds
from eigengossip.spectral.spectrum import Spectrum
from eigengossip.theory.gains import exact
from eigengossip.theory.response import Response, as_analysed


@dataclass(frozen=True)
class Job:
    """Gossip that the algorithm has accepted, and the settings of training."""

    gossip: Gossip
    parts: Composed
    step_size: float
    batch_size: int
    rounds: int | None

    @property
    def is_static_dsgd(self) -> bool:
        """Whether this is the paper's D-SGD: one symmetric matrix, and no local steps."""
        return self.parts.is_dsgd and self.gap == 1 and exact.is_plain(self.gossip)

    @property
    def gap(self) -> int:
        """The rounds from one exchange to the next."""
        return self.parts.traffic(self.gossip).gap

    def points(self, count: int = 50) -> list[float]:
        """Return the rounds of the curve."""
        every = self.parts.timing.every
        return [] if self.rounds is None else [*evaluation_rounds(self.rounds, count, every)]

    def spectrum(self) -> Iterator[Spectrum]:
        """Return the rates of an exchange, or refuse gossip that has none."""
        if not exact.is_plain(self.gossip):
            raise ValueError(
                f"This forecast works in the eigenbasis of one symmetric matrix, and "
                f"{self.gossip.name} has none; compare noise gains with analyze, or simulate."
            )
        return _contracting(self.gossip)

    def response(self, step_size: float) -> Response:
        """Probe the algorithm, or refuse one that the probe would not stand for."""
        parts = as_analysed(self.parts)
        faithful = (parts.optimizer, parts.timing) == (self.parts.optimizer, self.parts.timing)
        if not (found := faithful and Response.of(parts, self.gossip, step_size)):
            raise ValueError(
                f"A forecast needs one linear step for all parameters, and {self.parts.name} has "
                "none; leave out Adam, fragments and coarse codecs, or simulate."
            )
        return found


def _contracting(gossip: Gossip) -> Iterator[Spectrum]:
    """Yield the spectrum of ``I - W``, having checked that no eigenvalue of W exceeds 1 in size."""
    for piece in exact.round_spectrum(gossip):
        if np.abs(1 - piece.rates).max() > 1 + 1e-9:
            raise ValueError(
                f"{gossip.name} has an eigenvalue outside [-1, 1], so it pushes nodes apart; "
                "correct its weights."
            )
        yield piece
