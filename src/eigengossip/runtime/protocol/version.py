"""Whose model prevails when two sites connect that have not trained together."""

from typing import Annotated

from msgspec import Meta, Struct

Count = Annotated[int, Meta(ge=0, lt=2**62)]
_NEAR, _LEVEL_STEPS = 0.01, 4


class ModelVersion(Struct, frozen=True, array_like=True):
    """The version of a model: how much training has gone into it, and by whom.

    Attributes
    ----------
    work
        The steps of all sites that have gone into it. Each step adds the number of sites present.
    site, members
        The site that holds or held it, and the sites that were present at its last step.
    term
        As in Raft, a count that only a majority of the sites can raise. Sites that train together
        are at most one term apart, and a part that is cut off gains at most one more.
    majority
        Whether a majority is training it just now.
    lineage
        The run that it descends from: a digest of that run's addresses, a dash, and a random name.
    origin
        A digest of its weights, if it has never been trained.
    """

    rounds: Count
    work: Count
    site: Count
    members: frozenset[Count]
    term: Count = 0
    majority: bool = False
    lineage: str = ""
    origin: str = ""

    def related(self, other: "ModelVersion") -> bool:
        """Return whether the two models are of one job.

        Sites that start apart each name a lineage. Until a majority has trained under one, it may
        be replaced by another of the same addresses.
        """
        if self.lineage == other.lineage or not all(it.work and it.lineage for it in (self, other)):
            return True
        same_addresses = self.lineage.partition("-")[0] == other.lineage.partition("-")[0]
        return same_addresses and min(self.term, other.term) < 2

    def fits(self, other: "ModelVersion") -> bool:
        """Return whether the two are of one round of one run, so that both may be kept."""
        together = self.site in other.members or other.site in self.members  # One may have left.
        apart = abs(self.work - other.work) - len(self.members | other.members)
        together &= apart <= _NEAR * self.work  # By the clock, one round comes at different times.
        return together and (self.rounds, self.origin) == (other.rounds, other.origin)

    def outvotes(self, other: "ModelVersion") -> bool:
        """Return whether a majority has trained this model further, or trains only this one."""
        if abs(self.term - other.term) > 1:
            return self.term > other.term
        return self.majority and not other.majority

    def prevails(self, other: "ModelVersion") -> bool:
        """Return whether this model replaces the other: by a majority, or else by more work."""
        if self.outvotes(other) or other.outvotes(self):
            return self.outvotes(other)
        # Two equal parts overtake each other at each step, and would swap their models to and fro.
        level = abs(self.work - other.work) <= _LEVEL_STEPS * len(self.members | other.members)
        if level and self.members and other.members and self.members.isdisjoint(other.members):
            return min(self.members) < min(other.members)
        return (self.work, self.rounds, -self.site) >= (other.work, other.rounds, -other.site)
