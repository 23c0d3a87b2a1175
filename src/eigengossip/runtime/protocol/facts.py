"""All that must be the same on every node of a job."""

from collections.abc import Collection, Mapping
from typing import Any

from eigengossip.io.fingerprints import fingerprint

#: The subjects that change when a site joins with another topology.
OF_THE_GOSSIP = "the topology", "the seed of the gossip", "the outer rule"


class Facts(dict[str, tuple[str, str]]):
    """What must be equal on all ranks: for each subject, its description and a digest."""

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "Facts":
        """Return the facts that state some values."""
        if isinstance(values, cls):
            return values
        facts = cls()
        for subject, value in values.items():
            facts.state(subject, value)
        return facts

    @property
    def digest(self) -> str:
        """A digest that is equal for two sets of facts if they have no `difference`."""
        return fingerprint(sorted((subject, digest) for subject, (_, digest) in self.items()))

    def state(self, subject: str, description: Any, *content: Any) -> None:
        """Add a fact. If there is ``content``, that is compared rather than the description."""
        self[subject] = str(description), fingerprint(*content or [str(description)])

    def without(self, subjects: Collection[str]) -> "Facts":
        """Return the facts on all other subjects."""
        return Facts({subject: it for subject, it in self.items() if subject not in subjects})

    def difference(self, other: dict[str, Any], here: str, there: str) -> str | None:
        """Describe the first subject on which other facts differ, if there is one."""
        for subject in {**self, **other}:
            (own, digest), (theirs, their_digest) = (
                facts.get(subject, ("absent", "")) for facts in (self, other)
            )
            if digest != their_digest:
                theirs = "another of that name" if theirs == own else theirs
                return f"{subject} is {own} {here}, but {theirs} {there}"
        return None
