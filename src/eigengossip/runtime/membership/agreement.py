"""Checking that the ranks mean the same job, since a difference would hang or corrupt it."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager

from eigengossip.runtime.protocol.facts import Facts
from eigengossip.runtime.transport.collectives import share_by_name
from eigengossip.runtime.transport.peers import Peers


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
