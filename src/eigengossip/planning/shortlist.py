"""What a plan has found."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from eigengossip.planning.candidate import Candidate
from eigengossip.planning.options import ALONE, BASELINES, DDP
from eigengossip.planning.outages import Outage, outages
from eigengossip.planning.trials import Target
from eigengossip.timing.links import Links


@dataclass(frozen=True, eq=False, repr=False)
class Shortlist:
    """The candidates, with what they were found for.

    Attributes
    ----------
    candidates
        The shortlist: the recommendation, and then the others, the cheapest first.
    considered
        Each option's name, seconds a round and noise gain, on the shortlist or not. Where nothing
        was trained, the steps to the target stand in place of the gain.
    basis
        ``simulation``, ``theory``, or ``costs`` for a language model that was not trained.
    noise, heterogeneity
        sigma and zeta: as given, or root mean squares over the nodes, estimated at the start.
    parameters, compute_seconds
        The size of the model, and a node's seconds for one minibatch.
    workload
        The model, the data and the batch size, as a command takes them.
    notes
        What was assumed or fell short, in sentences for the user.
    stand_in
        Whether the model that was simulated only stands in for the user's. The loss, the rounds and
        the step sizes are then the stand-in's.
    minimize, transport
        As they were given.
    ring
        The sites in the order of DDP's ring.
    status
        ``finished``, or ``interrupted`` with the best until then.
    """

    candidates: tuple[Candidate, ...]
    considered: tuple[tuple[str, float, float], ...]
    basis: str
    target: Target
    noise: float
    heterogeneity: float
    links: Links
    parameters: int
    compute_seconds: float
    workload: Mapping[str, Any]
    notes: tuple[str, ...]
    stand_in: bool = False
    minimize: str = "time"
    transport: str = "sites"
    ring: tuple[int, ...] = ()
    status: str = "finished"

    @property
    def best(self) -> Candidate:
        """The candidate that is recommended."""
        return self.candidates[0]

    @property
    def baselines(self) -> dict[str, Candidate]:
        """The best candidate of each baseline."""
        ranked = sorted(self.candidates, key=self.price, reverse=True)
        found = {each.baseline: each for each in ranked}
        return {name: found[name] for name in BASELINES if name in found}

    @property
    def speedups(self) -> dict[str, float]:
        """How many times as long each baseline takes to the target. It is infinite if it misses."""
        own = self.best.seconds_to_target
        return {name: each.seconds_to_target / own for name, each in self.baselines.items()}

    def price(self, candidate: Candidate) -> float:
        """Return the seconds or the dollars to the target, whichever were minimised."""
        return (
            candidate.dollars_to_target
            if self.minimize == "dollars"
            else candidate.seconds_to_target
        )

    @cached_property
    def outages(self) -> tuple[Outage, ...]:
        """The job with ``survive=True``, whole and without each site or link. Empty if it stops."""
        best = self.best.option
        if best.baseline in (DDP, ALONE):
            return ()
        try:
            return tuple(outages(best.machines, best.gossip, best.algorithm))
        except ValueError:
            return ()
