"""The list of a job's sites and their topology, which a site that joins may lengthen."""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from eigengossip.gossip.core import Gossip
from eigengossip.gossip.formats.gossip_file import decode, encode, identity
from eigengossip.gossip.repair import Pair
from eigengossip.io.fingerprints import fingerprint
from eigengossip.runtime.protocol.version import Count

Text = Annotated[str, Meta(max_length=2**12)]
_MOST_CHARACTERS = 2**19  # of a gossip file that fits a message


class Roster(Struct, frozen=True, array_like=True):
    """Who takes part in a job.

    Attributes
    ----------
    addresses
        Where each site is reached, or nothing for one that only dials out.
    links, digest, document
        The pairs that the gossip needs, its identity, and its gossip file if it can be sent.
    earlier
        The digests of the rosters that it has replaced.
    """

    addresses: tuple[Text, ...]
    links: tuple[tuple[Count, Count], ...]
    digest: Text = ""
    document: str = ""
    earlier: frozenset[Text] = frozenset()

    def __post_init__(self) -> None:
        if not all(a < b < len(self.addresses) for a, b in self.links):
            raise ValueError("a link to a site that is not listed")

    @classmethod
    def of(cls, addresses: Sequence[str], pairs: Iterable[Pair], gossip: Gossip) -> "Roster":
        """Return the roster that a site's own arguments describe."""
        document = ""
        with suppress(ValueError):  # A function of the round has no file.
            document = json.dumps(encode(gossip) | {"costs": {}, "training": {}})
        document *= len(document) <= _MOST_CHARACTERS
        return cls(tuple(addresses), tuple(pairs), fingerprint(identity(gossip)), document)

    def gossip(self) -> Gossip:
        """Return its gossip, which is checked as any file is."""
        return decode(json.loads(self.document), Path("The topology of the job"))

    def merged(self, other: "Roster") -> "Roster":
        """Return what a site goes on with once it has heard of another roster.

        It keeps the addresses that it was given.
        """
        loser, winner = sorted([other, self], key=_precedence)
        return replace(
            winner,
            addresses=self.addresses + winner.addresses[len(self.addresses) :],
            earlier=self.earlier | other.earlier | {loser.digest} - {winner.digest},
        )


def _precedence(roster: Roster) -> tuple[int, bool, str]:
    """Prefer the longer list, and then one that a job has taken up in place of another."""
    return len(roster.addresses), bool(roster.earlier), roster.digest
