"""Checking that the ranks mean the same job, since a difference would hang or corrupt it."""

import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from eigengossip.io.fingerprints import fingerprint
from eigengossip.runtime.transport.collectives import share_by_name
from eigengossip.runtime.transport.peers import Peers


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

    def state(self, subject: str, description: Any, *content: Any) -> None:
        """Add a fact. If there is ``content``, that is compared rather than the description."""
        self[subject] = str(description), fingerprint(*content or [str(description)])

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


@contextmanager
def agreeing(peers: Peers, purpose: str) -> Iterator[Facts]:
    """Yield facts to fill in. If they differ, or the block fails on one rank, all ranks raise.

    The ranks also take a new salt, so that no message from before can be mistaken for a later one.
    """
    facts, fault = Facts(), None
    try:
        yield facts
    except (ValueError, OSError) as error:
        fault = error
    said = share_by_name(peers, purpose, [fault and str(fault), facts, uuid.uuid4().hex])
    if fault:
        raise fault
    for who, (their_fault, _, _) in said.items():
        if their_fault:
            raise ValueError(f"On {who}: {their_fault}")
    lowest, (_, first, salt) = next(iter(said.items()))
    for who, (_, theirs, _) in said.items():
        if found := Facts(first).difference(theirs, f"on {lowest}", f"on {who}"):
            raise ValueError(f"The {peers.kind}s disagree: {found}; make it the same on all.")
    peers.salt = salt
