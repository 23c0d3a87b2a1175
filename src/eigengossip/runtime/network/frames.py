"""What one ZeroMQ message holds, as MessagePack. This is the one place that decodes any."""

from typing import Annotated, TypeAlias

from msgspec import DecodeError, Meta, msgpack

from eigengossip.runtime.protocol.messages import Message, Seconds, Typed
from eigengossip.runtime.protocol.version import Count

#: The most bytes of a payload in one frame, and those of any frame. ZeroMQ refuses a longer one.
MOST_CHUNK, MOST_FRAME = 2**20, 2**21
#: The most TCP streams for payloads between two sites.
MOST_STREAMS = 64
Lane = Annotated[int, Meta(ge=0, le=MOST_STREAMS)]


class Open(Typed, frozen=True):
    """The first frame each way on a stream. Its fields are the same in every version.

    The first stream of a connection carries all but large payloads, and has 0 for ``lanes``.
    The others are the lanes for payloads, and say how many of them there are.
    """

    version: Count
    link: Count
    lanes: Lane
    round_trip: Seconds
    bbr: bool


class Relay(Typed, frozen=True):
    """Asks the receiver to carry a new link on to a site."""

    link: Count
    site: Count


class Relayed(Typed, frozen=True):
    """A relay tells both ends of a new link."""

    link: Count
    relay: Count
    round_trip: Seconds


class Ping(Typed, frozen=True):
    """Measures a round trip. It comes back with ``echo`` set."""

    link: Count
    time: float
    echo: bool = False


class Plain(Typed, frozen=True):
    """A message with no payload."""

    link: Count
    message: Message


class Head(Typed, frozen=True):
    """A message, the number of its payload on the link, and the bytes of each part of that."""

    link: Count
    message: Message
    number: Count
    sizes: Annotated[tuple[Count, ...], Meta(max_length=2**16)]


class Chunk(Typed, frozen=True):
    """Some bytes of one part of a payload. Its lane picks a stream, and lane 0 is stream 0."""

    link: Count
    number: Count
    part: Count
    offset: Count
    lane: Lane
    data: memoryview


class Credit(Typed, frozen=True):
    """The bytes that have arrived on each lane since the last credit, and the payloads in all."""

    link: Count
    lanes: dict[Lane, Count]
    complete: Count


class End(Typed, frozen=True):
    """A link is over."""

    link: Count


Frame: TypeAlias = Open | Relay | Relayed | Ping | Plain | Head | Chunk | Credit | End
encode = msgpack.encode
_DECODER = msgpack.Decoder(Frame)


def decode(data: bytes | memoryview) -> Frame:
    """Return a frame whose every field has its type and range, or raise ValueError."""
    try:
        return _DECODER.decode(data)
    except (DecodeError, RecursionError) as error:
        raise ValueError(str(error)) from None
