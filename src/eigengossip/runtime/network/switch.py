"""Links over connections: this site's own, and those that it relays for two others."""

from functools import partial
from time import monotonic

from eigengossip.core import striping
from eigengossip.runtime.network import frames as f
from eigengossip.runtime.network.connections import Arrival, Connection, Connections
from eigengossip.runtime.network.gauge import Gauge
from eigengossip.runtime.network.payloads import Receiver, Sender
from eigengossip.runtime.protocol import events as e

_PINGS = 5


class Channel:
    """One end of a link. ``site`` is at the other, once the protocol has said so."""

    def __init__(
        self, link: int, connection: Connection, sender: Sender, receiver: Receiver
    ) -> None:
        self.link, self.connection, self.sender, self.receiver = link, connection, sender, receiver
        self.site, self.pings = -1, _PINGS

    @property
    def direct(self) -> bool:
        """Whether it goes through no relay."""
        return self.link == self.connection.link

    @property
    def lanes(self) -> int:
        """How many streams its payloads may use."""
        if self.direct or not self.connection.lanes:
            return self.connection.lanes
        return int(striping.stream_count(self.sender.gauge.round_trip, self.connection.bbr))


class Switch:
    """Carries out the protocol's actions, and turns frames into its events."""

    def __init__(self, site: int, connections: Connections, most_bytes: int) -> None:
        self._site, self._connections = site, connections
        self._receiver = partial(Receiver, most_bytes=most_bytes)
        self.channels: dict[int, Channel] = {}
        self.gauges: dict[int, Gauge] = {}  # of the latest link to each site
        self._calls: dict[int, Connection] = {}  # through relays, which have not answered yet
        self._circuits: dict[int, tuple[Connection, Connection]] = {}
        self._events: list[e.Event] = []

    def wait(self, seconds: float) -> list[e.Event]:
        """Send what the windows allow, and return what happens, as soon as anything does."""
        for channel in self.channels.values():
            for each in channel.sender.chunks(channel.lanes, monotonic()):
                (self._events.append if isinstance(each, e.Sent) else channel.connection.send)(each)  # type: ignore[arg-type]
            seconds = min(seconds, channel.sender.due - monotonic())
        receiving: dict[Channel, None] = {}
        for found in self._connections.wait(-1 if self._events else seconds):
            if isinstance(found, Arrival):
                self._arrived(*found, receiving)
                continue
            self._flush(receiving)
            if isinstance(found, e.Ended):
                self._drop_all_on(found.link)
            self._events.append(found)
        self._flush(receiving)
        events, self._events = self._events, []
        return events

    def act(self, action: e.Action) -> None:
        """Do what the protocol asks."""
        match action:
            case e.Dial(link, address):
                self._connections.dial(link, address)
            case e.DialThrough(link, site, first) if first in self.channels:
                self._calls[link] = self.channels[first].connection
                self._calls[link].send(f.Relay(link, site))
            case e.DialThrough(link):
                self._events.append(e.Ended(link, e.CLOSED))
            case e.Establish(link, site, neighbours) if channel := self.channels.get(link):
                channel.site, self.gauges[site] = site, channel.sender.gauge
                if channel.direct:
                    self._connections.widen(channel.connection, neighbours)
            case e.Send(link, message, payload) if channel := self.channels.get(link):
                plain = payload is None
                channel.connection.send(
                    f.Plain(link, message) if plain else channel.sender.add(action)
                )
            case e.Close(link):
                self._close(link)

    def _close(self, link: int) -> None:
        channel = self.channels.pop(link, None)
        connection = channel.connection if channel else self._calls.pop(link, None)
        if connection and connection.link != link:
            connection.send(f.End(link))
        else:
            self._drop_all_on(link)
            self._connections.close(link)

    def _drop_all_on(self, connection: int) -> None:
        """End the links that need a connection."""
        self.channels.pop(connection, None)
        ends = {link: it.connection for link, it in self.channels.items()} | self._calls
        for link in [link for link, it in ends.items() if it.link == connection]:
            self.channels.pop(link, None), self._calls.pop(link, None)
            self._events.append(e.Ended(link, "lost its relay"))
        for link, (a, b) in list(self._circuits.items()):
            if connection in (a.link, b.link):
                del self._circuits[link]
                (b if a.link == connection else a).send(f.End(link))

    def _arrived(
        self, connection: Connection, frame: f.Frame, receiving: dict[Channel, None]
    ) -> None:
        link = frame.link
        if (channel := self.channels.get(link)) and channel.connection is connection:
            try:
                self._receive(channel, frame, receiving)
            except ValueError as error:
                self._close(link)
                self._events.append(e.Ended(link, f"sent what no real one would ({error})"))
        elif (ends := self._circuits.get(link)) and connection in ends:
            ends[ends[0] is connection].send(frame)
            if isinstance(frame, f.End):
                del self._circuits[link]
        elif isinstance(frame, f.Relay):
            self._relay(connection, frame)
        elif isinstance(frame, f.Open | f.Relayed):
            self._calls.pop(link, None)
            self.channels[link] = Channel(
                link, connection, Sender(link, frame.round_trip), self._receiver(link)
            )
            relay = frame.relay if isinstance(frame, f.Relayed) else None
            self._events.append(e.Opened(link, frame.round_trip, relay))
            connection.send(f.Ping(link, monotonic()))
        elif isinstance(frame, f.End) and link in self._calls:
            del self._calls[link]
            self._events.append(e.Ended(link, e.CLOSED))

    def _relay(self, caller: Connection, frame: f.Relay) -> None:
        onward = [it for it in self.channels.values() if it.direct and it.site == frame.site]
        if not (onward and caller.lanes and onward[0].connection.lanes):
            caller.send(f.End(frame.link))
            return
        ends = self._circuits[frame.link] = caller, onward[0].connection
        for end in ends:
            end.send(f.Relayed(frame.link, self._site, sum(it.round_trip for it in ends)))

    def _receive(self, channel: Channel, frame: f.Frame, receiving: dict[Channel, None]) -> None:
        link = channel.link
        match frame:
            case f.Plain():
                self._flush(receiving)
                self._events.append(e.Received(link, frame.message))
            case f.Head():
                channel.receiver.head(frame)
                receiving[channel] = None
            case f.Chunk():
                channel.receiver.chunk(frame)
                receiving[channel] = None
            case f.Credit():
                self._events += [e.Flowing(link), *channel.sender.credit(frame, monotonic())]
            case f.Ping(echo=False):
                channel.connection.send(f.Ping(link, frame.time, echo=True))
            case f.Ping():
                self._measured(channel, max(0, monotonic() - frame.time))
            case f.End():
                self._flush(receiving)
                del self.channels[link]
                self._events.append(e.Ended(link, e.CLOSED))

    def _measured(self, channel: Channel, seconds: float) -> None:
        gauge, first = channel.sender.gauge, channel.pings == _PINGS
        gauge.round_trip = seconds if first else min(gauge.round_trip, seconds)
        if channel.direct:
            channel.connection.round_trip = min(channel.connection.round_trip, gauge.round_trip)
        channel.pings -= 1
        if channel.pings > 0:
            channel.connection.send(f.Ping(channel.link, monotonic()))

    def _flush(self, receiving: dict[Channel, None]) -> None:
        """Deliver the payloads that are whole, and give credit for all chunks."""
        for channel in receiving:
            whole, credit = channel.receiver.finished()
            self._events += [e.Flowing(channel.link), *whole]
            if channel.connection.link in self._connections.open:
                channel.connection.send(credit)
        receiving.clear()
