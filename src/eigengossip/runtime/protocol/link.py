"""What a site keeps for each link, and for the two models at its ends."""

from dataclasses import dataclass, field
from enum import Enum
from itertools import count
from typing import Any

from eigengossip.runtime.protocol import messages as m


class Phase(Enum):
    """How far a link has come."""

    DIALLING = "dialling"
    GREETING = "greeting"
    ACCEPTING = "accepting"
    OPEN = "open"
    ENDED = "ended"


class Relation(Enum):
    """What two sites have settled about their models. If ``AHEAD``, the other's prevails."""

    UNDECIDED = "undecided"
    PAIRED = "paired"
    AHEAD = "ahead"
    BEHIND = "behind"


@dataclass(eq=False)
class LinkExchange:
    """One end of an exchange on one link.

    Attributes
    ----------
    pairing
        The pairing under which it began.
    offer, open, answer, payload
        This site's offer, whether the other's may still come, and that offer with its payload.
    began, late
        When it was opened, and whether this site has stopped waiting for the answer.
    """

    link: "Link"
    pairing: "Pairing"
    key: m.Key
    round: int
    weight: float
    began: float
    late: bool = False
    open: bool = True
    offer: m.Offer | None = None
    answer: m.Offer | None = None
    payload: Any = None


@dataclass(eq=False)
class Pairing:
    """All that depends on the models at the two ends of a link, and is forgotten with either.

    Attributes
    ----------
    incarnations
        Those of this site's model and of the other's.
    request
        What the lower of the two has last asked.
    exchanges, offers
        This site's exchanges that have not been collected, and the other's offers that met none.
    mixed
        The fragments of the latest exchanges that were answered.
    number
        Unique in this process. The training thread keeps a codec's state under it.
    """

    incarnations: m.Incarnations = (0, 0)
    relation: Relation = Relation.UNDECIDED
    request: m.PairRequest | None = None
    exchanges: dict[m.Key, LinkExchange] = field(default_factory=dict)
    offers: dict[tuple[m.Key, int], tuple[m.Offer, Any]] = field(default_factory=dict)
    mixed: list[int] = field(default_factory=list)
    number: int = field(default_factory=count().__next__)


@dataclass(eq=False)
class Link:
    """A link, from its call to its end.

    Attributes
    ----------
    site
        The other end. On a link that the other has called, it is -1 until its `Hello`.
    heard, flowed, needed
        When something last arrived, when a payload last moved, and when it was last of use.
    unsent
        The ids of the payloads for which a receipt is awaited.
    requested, transfer
        Whether the other site has asked for this one's model, and its model if that has arrived.
    """

    id: int
    site: int
    phase: Phase
    heard: float
    heartbeat: m.Heartbeat
    called: bool = False
    relay: int | None = None
    round_trip: float = 0.0
    hello: m.Hello | None = None
    flowed: float = 0.0
    needed: float = 0.0
    record: m.Record | None = None
    unsent: list[int] = field(default_factory=list)
    pairing: Pairing = field(default_factory=Pairing)
    requested: bool = False
    transfer: tuple[m.StateTransfer, Any] | None = None

    @property
    def process(self) -> int:
        """The process at its other end."""
        return self.hello.process if self.hello else 0

    @property
    def paired(self) -> bool:
        """Whether the two sites exchange."""
        return self.pairing.relation is Relation.PAIRED

    @property
    def running(self) -> bool:
        """Whether the other site's start is over."""
        return bool(self.record and self.record.running)

    def reset(self, incarnations: m.Incarnations = (0, 0)) -> None:
        """Begin anew, as a model at either end has been replaced or the link has ended."""
        for exchange in self.pairing.exchanges.values():
            exchange.open = False
        self.pairing = Pairing(incarnations)
