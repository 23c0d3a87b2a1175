"""What passes between the protocol and the network beneath it.

A *link* joins two sites, directly or through a relay, and has a random number. The network delivers
its messages until it ends, and ends it once it has carried nothing for the job's timeout. A payload
is anything that stands for some bytes: the protocol never looks inside.
"""

from collections.abc import Generator
from enum import Enum
from typing import Any, NamedTuple, TypeAlias, TypeVar

from eigengossip.runtime.protocol.messages import Message

#: Why a link has ended or a call has failed, in words that follow "which".
REFUSED, NO_ANSWER = "refuses the connection", "gives no answer"
CLOSED, LEFT = "closed its connection", "has left"


class Opened(NamedTuple):
    """A link has opened, by this site's call or another's."""

    link: int
    round_trip: float
    relay: int | None = None


class Received(NamedTuple):
    """A message has arrived whole."""

    link: int
    message: Message
    payload: Any = None


class Flowing(NamedTuple):
    """A part of a payload has arrived, at this end or the other."""

    link: int


class Sent(NamedTuple):
    """A payload has come as far as its `Receipt` asks."""

    link: int
    payload: Any


class Ended(NamedTuple):
    """A link has ended, or a call has failed. No later call can cure a ``fatal`` reason."""

    link: int
    reason: str
    fatal: bool = False


class WrongKey(NamedTuple):
    """Something has called with a wrong key."""


class Tick(NamedTuple):
    """Time has passed, or a batch of other events is complete."""


Event: TypeAlias = Opened | Received | Flowing | Sent | Ended | WrongKey | Tick


class Dial(NamedTuple):
    """Open a link to an address."""

    link: int
    address: str


class DialThrough(NamedTuple):
    """Open a link to a site, through the site at the other end of the link ``first``."""

    link: int
    site: int
    first: int


class Establish(NamedTuple):
    """A link leads to this site, and will be used for payloads.

    ``neighbours`` is how many the busier of the two ends may have, as they share its streams.
    """

    link: int
    site: int
    neighbours: int


class Receipt(Enum):
    """When the sender hears of a payload: once its memory is free, or once it has arrived."""

    COPIED = "copied"
    DELIVERED = "delivered"


class Send(NamedTuple):
    """Send a message."""

    link: int
    message: Message
    payload: Any = None
    receipt: Receipt | None = None


class Close(NamedTuple):
    """End a link, after the messages without a payload that have been sent on it."""

    link: int


class Log(NamedTuple):
    """Tell the user, at a level of `logging`."""

    level: int
    text: str


Action: TypeAlias = Dial | DialThrough | Establish | Send | Close | Log


class Task(Enum):
    """What a `Call` needs of the training thread: to send its model, or to take another."""

    SEND_STATE = "send"
    TAKE_STATE = "take"


T = TypeVar("T")
#: A call of the training thread. It yields None to wait for any event, or a task to be done first.
Call: TypeAlias = Generator[Task | None, None, T]
