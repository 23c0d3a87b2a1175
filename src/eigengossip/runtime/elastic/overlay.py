"""A node's channels, kept up by threads whatever its training thread is doing."""

import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any

from torch import Tensor

from eigengossip.core.tensors import all_finite
from eigengossip.gossip.repair import pair
from eigengossip.runtime.elastic.dialer import Dialer
from eigengossip.runtime.elastic.neighbour import Neighbour, Pulse, Slot
from eigengossip.runtime.elastic.roster import Layout, Record, Roster
from eigengossip.runtime.membership.addresses import Sites
from eigengossip.runtime.membership.connecting import Site
from eigengossip.runtime.transport.channel import Channel, Note
from eigengossip.runtime.transport.peers import PARTING_SECONDS

#: For how long nodes that have lost sight of each other still count as one part.
GRACE_SECONDS = 5.0
#: For how many timeouts a node that is alive may keep another waiting.
PATIENCE = 20
_TICK_SECONDS = 0.05
_BEATS, _MOST_GAP = 5, 0.5  # the heartbeats in one timeout, and the most seconds between two


class Overlay:
    """Connects to the nodes that this one needs, passes records on, and files what arrives.

    All of its state, and that of its neighbours, is guarded by the condition `changed`.

    Attributes
    ----------
    pulse
        What its heartbeats say.
    passed, excused
        The slot up to which it will send no more, and whether it sends nothing just now.
    recent
        When each life was last present.
    endings
        What became of the last channel to each node, or None if that node left as it should.
    stranded
        When it woke from a freeze to find that all others had given it up, until it has rejoined.
    """

    def __init__(
        self, sites: Sites, site: Site, layout: Layout, timeout: float, most_bytes: int, kind: str
    ) -> None:
        self.sites, self.kind, self.timeout, self._most_bytes = sites, kind, timeout, most_bytes
        self.changed, self.roster = threading.Condition(), Roster(sites.own, layout)
        self.neighbours: dict[int, Neighbour] = {}
        self.pulse, self.excused, self.patience = Pulse(), False, PATIENCE * timeout
        self.passed: Slot | None = None
        self.recent: dict[str, float] = {}
        self.endings: dict[int, str | None] = {}
        self.stranded: float | None = None
        self.seen = self._began = self._ticked = self._beaten = monotonic()
        self._woke = -timeout
        self._needed: dict[int, float] = {}  # when each channel last was
        self._channels: list[Channel] = []
        self._gone: list[Channel] = []  # whose nodes no longer listen
        self._closed = threading.Event()
        self.dialer = Dialer(sites, site, self._connected, restarts=kind == "site")
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    @property
    def accepted(self) -> dict[int, Neighbour]:
        """The neighbours with which it may exchange."""
        return {node: it for node, it in self.neighbours.items() if it.accepted}

    def lives(self, neighbour: Neighbour) -> list[str | None]:
        """Return what marks a note as being between this model and a neighbour's present one."""
        return [self.roster.own.life, neighbour.record and neighbour.record.life]

    def publish(self, **fields: Any) -> None:
        """Change this node's record, and tell all others."""
        accepted = sorted(it.record.life for it in self.accepted.values() if it.record)
        if self.roster.change(connected=sorted(self.neighbours), accepted=accepted, **fields):
            self._flood(self.roster.own)
            self.match()

    def beat(self, neighbours: Iterable[Neighbour] | None = None) -> None:
        """Send a heartbeat to some neighbours, or to all."""
        pulse = self.pulse._replace(away=monotonic() - self.seen)
        for neighbour in self.neighbours.values() if neighbours is None else neighbours:
            neighbour.channel.post({"kind": "pulse", "pulse": pulse})

    def match(self) -> None:
        """Handle the neighbours' messages that are waiting."""
        for neighbour in self.neighbours.values():
            neighbour.match(self.passed, excused=self.excused or self.roster.own.waits)

    def wait(self, awaited: Iterable[Neighbour]) -> None:
        """Sleep until something changes, and give up those who have kept away for too long."""
        for neighbour in awaited:
            if neighbour.pulse.away > self.patience:
                neighbour.channel.close(f"has not stepped for {self.patience:g} s")
        self.changed.wait(2 * _TICK_SECONDS)
        self.seen = monotonic()

    def close(self) -> None:
        """Let what was sent arrive, take leave, and end all threads."""

        def each(done: Callable[[Channel], Any]) -> Callable[[], bool]:
            return lambda: all(done(it.channel) for it in self.neighbours.values())

        with self.changed:
            self.excused = True
            self.match()
            self.changed.wait_for(each(lambda it: it.delivered), self.patience)
            self._closed.set()
            for neighbour in self.neighbours.values():
                neighbour.channel.post({"kind": "leave"})
            self.changed.wait_for(each(lambda it: it.ending), min(PARTING_SECONDS, self.timeout))
        with suppress(RuntimeError):  # The garbage collector may have called this in that thread.
            self._thread.join()
        self.dialer.close()
        for channel in self._channels:
            channel.close("was left")
        for channel in self._channels:
            channel.join(PARTING_SECONDS)

    def _run(self) -> None:
        while not self._closed.wait(_TICK_SECONDS):
            self.dialer.answer()
            with self.changed:
                self._tick()

    def _tick(self) -> None:
        view, own, now = self.roster.view, self.roster.own, monotonic()
        if not self._just_woke():
            self.recent |= {view.records[node].life: now for node in view.present}
        if now - self._beaten > (gap := min(_MOST_GAP, self.timeout / _BEATS)) - _TICK_SECONDS:
            self.beat()
            for node, it in self.neighbours.items():
                if now - it.channel.heard_at > 1.5 * gap:
                    self.dialer.check(node, partial(self._gone.append, it.channel))
            self._beaten = now
            self.recent = {life: t for life, t in self.recent.items() if now - t < GRACE_SECONDS}
        while self._gone:
            self._gone.pop().close("closed its connection")
        # At a start, a neighbour that is missing is probably just late.
        searching = own.running or now - self._began > GRACE_SECONDS / 2
        wanted = self.roster.layout.around(own.node, view.present if searching else None)
        for node in wanted - self.neighbours.keys():
            self.dialer.call(node)
        for node, neighbour in self.neighbours.items():
            used = pair(own.node, node) in view.bridges or own.purpose or neighbour.offers
            if node in wanted or used or node not in view.present:
                self._needed[node] = now
            elif now - self._needed[node] > GRACE_SECONDS and node > own.node:
                neighbour.left = True
                neighbour.channel.post({"kind": "leave"})

    def _just_woke(self) -> bool:
        """Return whether this process was frozen a moment ago, for long enough to be given up."""
        now = monotonic()
        if now - self._ticked > 0.75 * self.timeout:
            self._woke, self.recent = now, {}
        self._ticked = now
        return now - self._woke < self.timeout / 2

    def _connected(self, node: int, groups: list[Any], latency: float) -> None:
        neighbour = Neighbour(node, Channel(groups, latency, self.timeout, self._most_bytes))
        with self.changed:
            if self._closed.is_set():
                return
            if old := self.neighbours.get(node):
                old.channel.close("closed its connection")
                self._ended(old)
            self.neighbours[node], self._needed[node] = neighbour, monotonic()
            self._channels = [*(it for it in self._channels if not it.join(0)), neighbour.channel]
            neighbour.channel.open(partial(self._deliver, neighbour))
            self.beat([neighbour])
            self.publish()
            for record in self.roster.view.records.values():
                neighbour.channel.post({"kind": "record", "record": record})

    def _ended(self, neighbour: Neighbour) -> None:
        if self.neighbours.get(neighbour.node) is not neighbour:
            return
        del self.neighbours[neighbour.node]
        if neighbour.accepted:
            self.endings[neighbour.node] = None if neighbour.left else neighbour.channel.ending
            if not (neighbour.left or self.accepted) and self._just_woke():
                self.stranded = monotonic()
        neighbour.reset()
        self.publish()

    def _flood(self, record: Record, source: Neighbour | None = None) -> None:
        """Pass a record on to those who do not get it from its own node."""
        for node, neighbour in self.neighbours.items():
            told = neighbour is source or node in record.connected
            if record is self.roster.own or not told:
                neighbour.channel.post({"kind": "record", "record": record})

    def _deliver(self, neighbour: Neighbour, note: Note, tensors: list[Tensor]) -> None:
        if note["kind"] in ("offer", "gift") and not all_finite(tensors[: note["checked"]]):
            neighbour.channel.close("sent a model that is not finite")
            return
        with self.changed:
            current = note.get("lives", [])[::-1] == self.lives(neighbour)
            match note["kind"]:
                case "end":
                    self._ended(neighbour)
                case "leave":
                    neighbour.left = True
                    neighbour.channel.close("has left")
                    self.dialer.let_leave(neighbour.node)
                case "pulse":
                    neighbour.pulse = Pulse(*note["pulse"])
                case "record":
                    self._learn(neighbour, Record(*note["record"]))
                case "offer" if current and neighbour.accepted:
                    neighbour.waiting[tuple(note["slot"])] = note, tensors
                    self.match()
                case "decline" if current and (it := neighbour.offers.get(tuple(note["slot"]))):
                    it.open = False
                case "claim" if current:
                    neighbour.claim = note
                case "verdict" if current and not neighbour.channel.ending:
                    neighbour.accepted, neighbour.ahead = note["accepted"], not note["accepted"]
                    self.publish()
                case "ask":
                    neighbour.asks = True
                case "gift":
                    neighbour.gift = note, tensors
                case "parcel":
                    neighbour.parcels.append((note, tensors))
            self.changed.notify_all()

    def _learn(self, neighbour: Neighbour, record: Record) -> None:
        if record.node == neighbour.node:
            if neighbour.record and neighbour.record.life != record.life:
                neighbour.reset()
                self.publish()
            neighbour.record = record
        if news := self.roster.learn(record):
            self._flood(news, neighbour)
