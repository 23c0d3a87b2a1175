"""All that a node keeps for one channel, and forgets with it."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from eigengossip.runtime.elastic.roster import Record
from eigengossip.runtime.transport.channel import Channel, Note

#: Which offers meet: a round, or by the clock a fragment, and the number of the message in it.
Slot: TypeAlias = tuple[int, int]
Parcel: TypeAlias = tuple[Note, list[Tensor]]


class Pulse(NamedTuple):
    """A heartbeat.

    Attributes
    ----------
    work
        The steps of all nodes that have gone into its model.
    turns
        How many exchanges it has started.
    away
        The seconds since its training thread was last seen.
    """

    rounds: int = 0
    work: int = 0
    turns: int = 0
    finite: bool = True
    away: float = 0.0


@dataclass(eq=False)
class Offer:
    """A message that has been sent. It counts if, and only if, the neighbour sends one for it.

    Attributes
    ----------
    rate, message, shared
        The learning rate, what was sent before it was packed, and the link's `Neighbour.shared`.
    open, answer
        Whether the neighbour may still send its own, and that if it has.
    """

    neighbour: "Neighbour"
    slot: Slot
    weight: float
    rate: float
    message: Any
    shared: dict[Slot, Tensor]
    open: bool = True
    answer: Parcel | None = None


@dataclass(eq=False)
class Neighbour:
    """A node at the other end of a channel.

    Attributes
    ----------
    accepted
        Whether the two have agreed to mix their present models.
    claim
        What the lower of the two last told the higher, for it to decide that.
    ahead, asks, gift
        Whether its model prevails, whether it has asked for this node's, and its own once asked.
    offers, waiting
        This node's messages whose outcome has not been used, and its messages that have met none.
    shared
        The models that both ends code against.
    parcels
        Its messages in a collective call.
    """

    node: int
    channel: Channel
    record: Record | None = None
    pulse: Pulse = field(default_factory=Pulse)
    left: bool = False
    accepted: bool = False
    claim: Note | None = None
    ahead: bool = False
    asks: bool = False
    gift: Parcel | None = None
    offers: dict[Slot, Offer] = field(default_factory=dict)
    waiting: dict[Slot, Parcel] = field(default_factory=dict)
    shared: dict[Slot, Tensor] = field(default_factory=dict)
    parcels: deque[Parcel] = field(default_factory=deque)

    @property
    def running(self) -> bool:
        """Whether it has taken a step."""
        return bool(self.record and self.record.running)

    def reset(self) -> None:
        """Forget all that depends on the two models, as one of them is being replaced."""
        for offer in self.offers.values():
            offer.open = False
        self.accepted, self.claim, self.ahead = False, None, False
        self.offers, self.waiting, self.shared = {}, {}, {}

    def match(self, passed: Slot | None, *, excused: bool) -> None:
        """Pair its messages with this node's, and decline those that will never meet one."""
        for slot in list(self.waiting):
            if (offer := self.offers.get(slot)) and offer.open:
                offer.open, offer.answer = False, self.waiting.pop(slot)
            elif excused or (passed and slot <= passed):
                lives = self.waiting.pop(slot)[0]["lives"]
                self.channel.post({"kind": "decline", "slot": slot, "lives": lives[::-1]})
