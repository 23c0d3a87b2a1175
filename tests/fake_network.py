"""A network and a clock for the protocol alone, which keep the promises of `protocol.events`."""

import heapq
import math
from collections import deque
from itertools import count, pairwise
from random import Random

from eigengossip.runtime.protocol import events as e
from eigengossip.runtime.protocol.machine import Protocol

TICK = e.Tick()
NO_ANSWER_SECONDS = 2.0


class Process:
    """One run of a site's program, which is a generator.

    That yields the seconds for which it computes, or a call of the protocol, whose result it gets.
    """

    def __init__(self, network, job, version, address):
        self.network, self.site, self.address = network, job.site, address
        self.protocol = Protocol(job, version, Random(network.random.random()), network.now)
        self.alive, self.frozen, self.vanished = True, False, False
        self.inbox, self.log, self.error, self.result = [], [], None, None
        self._call, self._scheduled, self._due = None, False, None

    def start(self, program):
        self._program = program
        self.network.processes[self.site] = self
        self.notify(self._advance)

    def notify(self, event):
        """Queue an event or a function. All that comes at one moment makes one batch."""
        if self.alive:
            self.inbox.append(event)
            if not (self._scheduled or self.frozen):
                self._scheduled = True
                self.network.after(0, self._run)

    def perform(self, task):
        raise NotImplementedError

    def _run(self):
        self._scheduled, protocol, now = False, self.protocol, self.network.now
        if self.frozen or not self.alive:
            return
        batch, self.inbox = self.inbox, []
        for event in batch:
            if callable(event):
                self._act(protocol.handle(TICK, now))
                event()
            elif event is not TICK:
                self._act(protocol.handle(event, now))
        if self._call:
            self._advance()
        if self.alive:
            self._act(protocol.handle(TICK, now))
            if self._due is None or not now < self._due <= protocol.due:
                self._due = protocol.due + 1e-6
                self.network.after(self._due - now, self.notify, TICK)

    def _advance(self, result=None):
        try:
            while self.alive:
                while self._call:
                    try:
                        if (task := self.protocol.resume(self._call, self.network.now)) is None:
                            return
                        self.perform(task)
                    except StopIteration as stop:
                        self._call, result = None, stop.value
                if isinstance(wanted := self._program.send(result), float):
                    self.network.after(wanted, self.notify, self._advance)
                    return
                self._call = wanted
        except StopIteration as stop:
            self.result = stop.value
        except (ConnectionError, ValueError, FloatingPointError) as error:
            self.error = error
        self._act(self.protocol.handle(TICK, self.network.now))
        self.network.kill(self)

    def _act(self, actions):
        for action in actions:
            self.network.act(self, action)


class Way:
    """One direction of a link, through the processes on its path."""

    def __init__(self, link, path, latency):
        self.link, self.path, self.latency = link, path, latency
        self.hops = [(a.site, b.site) for a, b in pairwise(path)]
        self.held, self.blocked_since, self.last_payload, self.ended = deque(), None, 0.0, False


class Network:
    """Sites, links between them that may be cut, and a queue of what happens when.

    All happens at multiples of the ``grid``, if there is one, so that large jobs work in batches.
    """

    def __init__(self, seed, timeout, latency, payload_seconds, grid=0):
        self.grid = grid
        self.random, self.timeout, self.now = Random(seed), timeout, 0.0
        self.latency, self.payload_seconds = latency, payload_seconds
        self.processes, self.cuts, self.ways, self.broken = {}, set(), {}, set()
        self._queue, self._order, self._calls = [], count(), set()

    def after(self, seconds, function, *arguments):
        when = self.now + seconds
        if self.grid and seconds:
            when = math.ceil(when / self.grid - 1e-7) * self.grid
        heapq.heappush(self._queue, (when, next(self._order), function, arguments))

    def run(self, until):
        """Return whether all had ended before some time."""
        while self._queue and self._queue[0][0] < until:
            self.now, _, function, arguments = heapq.heappop(self._queue)
            function(*arguments)
        return not self._queue

    def kill(self, process, *, silently=False):
        """End a process. If its machine goes too, nobody is told."""
        process.alive, process.vanished = False, silently
        for way in list(self.ways.values()):
            if process in way.path[:-1] and not silently:
                self.after(way.latency, self._deliver, way, e.Ended(way.link, e.CLOSED))
        self.changed()

    def freeze(self, process, frozen):
        process.frozen = frozen
        self.changed()
        process.notify(TICK)

    def cut(self, pairs, *, down):
        """Let nothing pass from the first site of each pair to the second, or heal that."""
        self.cuts = self.cuts | set(pairs) if down else self.cuts - set(pairs)
        self.changed()

    def reset(self, way):
        """Break a link, as a stream that is stuck does, with what was under way."""
        for each in way, way.back:
            self.after(self.random.uniform(0, 0.2), self._end, each, e.CLOSED)

    def changed(self):
        """Start the clock on each way that has gone silent, and release those that have not."""
        for way in list(self.ways.values()):
            silent = any(it.frozen or it.vanished for it in way.path[:-1])
            if not (silent or self.cuts.intersection(way.hops)):
                way.blocked_since = None
                while way.held:
                    self._deliver(way, way.held.popleft())
            elif way.blocked_since is None:
                way.blocked_since = self.now
                wait = self.timeout * self.random.uniform(0.8, 1)
                self.after(wait, self._time_out, way, self.now)

    def act(self, process, action):
        if type(action) is e.Send:
            if way := self.ways.get((action.link, process)):
                self._send(way, action)
        elif type(action) is e.Log:
            process.log.append((self.now, action.text))
        elif type(action) is e.Close:
            self._calls.discard(action.link)
            if way := self.ways.get((action.link, process)):
                self.after(way.latency, self._deliver, way, e.Ended(way.link, e.CLOSED))
                self._drop(way.back)
        elif type(action) is not e.Establish:
            self._calls.add(action.link)
            self.after(3 * self.latency, self._dial, process, action)

    def _send(self, way, action):
        event, seconds = e.Received(way.link, action.message, action.payload), way.latency
        if action.payload is not None:
            size = self.payload_seconds * self.random.random() if action.payload else 0
            way.last_payload = max(way.last_payload, self.now) + size + 1e-9
            seconds += way.last_payload - self.now
        self.after(seconds, self._deliver, way, event)
        if action.receipt:
            self.after(seconds + way.latency, self._confirm, way, e.Sent(way.link, action.payload))

    def _confirm(self, way, event):
        if way.held:
            self.after(way.latency, self._confirm, way, event)
        elif not way.ended:
            self._deliver(way.back, event)

    def _deliver(self, way, event):
        if way.ended:
            return
        if way.blocked_since is not None:
            way.held.append(event)
        elif type(event) is e.Ended:
            self._end(way, event.reason)
        else:
            way.path[-1].notify(event)

    def _end(self, way, reason):
        if not way.ended:
            self._drop(way)
            way.path[-1].notify(e.Ended(way.link, reason))
            self.after(way.latency, self._deliver, way.back, e.Ended(way.link, e.CLOSED))

    def _drop(self, way):
        way.ended = True
        way.held.clear()
        self.ways.pop((way.link, way.path[0]), None)
        self.broken.add(way.link)

    def _time_out(self, way, since):
        if way.blocked_since == since:
            self._end(way, e.CLOSED)

    def _dial(self, caller, action):
        if action.link not in self._calls or not caller.alive:
            return
        self._calls.remove(action.link)
        if type(action) is e.Dial:
            path = [caller, *(it for it in self.processes.values() if it.address == action.address)]
        else:
            first = self.ways.get((action.first, caller))
            onward = [
                it.path for it in self.ways.values() if first and it.path[0] is first.path[-1]
            ]
            path = [
                caller,
                *next((it for it in onward if len(it) == 2 and it[1].site == action.site), ()),
            ]
        hops = {(a.site, b.site) for way in (path, path[::-1]) for a, b in pairwise(way)}
        if len(path) < 2 or hops & self.cuts or any(it.frozen or it.vanished for it in path):
            self.after(NO_ANSWER_SECONDS, caller.notify, e.Ended(action.link, e.NO_ANSWER))
        elif not all(it.alive for it in path):
            caller.notify(e.Ended(action.link, e.REFUSED))
        else:
            latency = self.latency * (len(path) - 1)
            out, back = (Way(action.link, it, latency) for it in (path, path[::-1]))
            out.back, back.back = back, out
            relay = path[1].site if len(path) == 3 else None
            for way in out, back:
                self.ways[action.link, way.path[0]] = way
                way.path[0].notify(e.Opened(action.link, 2 * latency, relay))
