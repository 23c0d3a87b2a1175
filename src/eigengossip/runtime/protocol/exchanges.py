"""Exchanges that count at both ends of a link, or at neither.

Each end sends an offer, and adds ``w (theirs - own)`` if the other's arrives. A site declines an
offer that it will not answer. A link has one exchange at a time for each key. One that is not
waited for stays open, and is collected with a later one, so it is late and not lost.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from eigengossip.runtime.protocol.events import Call
from eigengossip.runtime.protocol.link import Link, LinkExchange
from eigengossip.runtime.protocol.membership import Membership
from eigengossip.runtime.protocol.messages import Decline, Key, Offer
from eigengossip.runtime.protocol.starting import Wait
from eigengossip.runtime.protocol.state import State


@dataclass
class _Announced:
    """A message whose chunks are being offered, and the keys of those that have been.

    By the clock, a site is offered no chunk before its ``first``, unless it has offered that.
    """

    incarnation: int
    round: int
    patience: float
    first: dict[int, float]
    begun: set[Key] = field(default_factory=set)


class Exchanges:
    """A site's exchanges. In step, offers are matched by their round. By the clock, it is 0."""

    def __init__(self, state: State, membership: Membership) -> None:
        self._state, self._membership = state, membership
        self._announced: dict[tuple[int, int], _Announced] = {}
        self._fragments: set[int] = set()
        self._begun: dict[Key, list[LinkExchange]] = {}
        self._latest: dict[Key, list[LinkExchange]] = {}
        self._absent: dict[Key, set[int]] = {}
        self._passed: tuple[int, int, int] | None = None  # the incarnation, round and message

    def announce(self, message: tuple[int, int], t: int, patience: float = 0.0) -> None:
        """Note that a message's chunks will follow, so that early offers for them are kept.

        By the clock, each chunk waits for an answer until nothing has moved for ``patience``.
        """
        state, incarnation = self._state, self._state.own.incarnation
        self._fragments.add(message[0])
        first = {site: self._first_chunk(it, message) for site, it in state.paired.items()}
        t = 0 if state.job.by_clock else t
        self._announced[message] = _Announced(incarnation, t, patience, first)
        if not state.job.by_clock:
            self._passed = incarnation, t, message[1]
            self._membership.advertise(turns=state.heartbeat.turns + 1)

    def conclude(self, message: tuple[int, int]) -> None:
        """Note that a message has no more chunks."""
        self._announced.pop(message, None)
        self.match()

    def begin(self, key: Key, t: int, weights: Mapping[int, float]) -> list[LinkExchange]:
        """Open an exchange with each of some sites that can take part, for `send` to fill."""
        state, begun, paired = self._state, [], self._state.paired
        self._announced[key[:2]].begun.add(key)
        self._absent[key] = weights.keys() - paired.keys()
        if state.job.by_clock:
            t, weights = 0, self._with_waiting(key, weights)
        for site, weight in weights.items() if state.heartbeat.finite else ():
            if not (link := paired.get(site)):
                continue
            if state.suspect(link):
                self._absent[key].add(site)
            elif key not in link.pairing.exchanges:
                begun.append(LinkExchange(link, link.pairing, key, t, weight, state.now))
                link.pairing.exchanges[key] = begun[-1]
        self._begun[key], self._latest[key] = self._begun.get(key, []) + begun, begun
        self.match()
        return begun

    def send(self, key: Key, payloads: Mapping[int, Any], **fields: Any) -> None:
        """Send an offer in each exchange that has just begun, with the other fields of `Offer`."""
        work = self._membership.version.work
        for it in self._latest[key]:
            it.offer = Offer(it.pairing.incarnations, key, it.round, it.weight, work, **fields)
            self._state.send(it.link, it.offer, payloads[it.link.site])

    def collect(self, key: Key, purpose: str) -> Call[list[LinkExchange]]:
        """Return the exchanges of a key that count, once all but the silent have answered."""
        state, own = self._state, self._state.own.incarnation
        # What began under a model that has since been replaced is of no use to this one.
        begun = [it for it in self._begun.get(key, ()) if it.pairing.incarnations[0] == own]
        waiting = Wait(state)
        while awaited := [it.link for it in begun if self._worth_waiting(it)]:
            waiting.check(link.site for link in awaited)
            state.drop_stalled(awaited)
            yield None
        self._begun[key], absent = [it for it in begun if it.open], self._absent.pop(key, set())
        for it in self._begun[key]:
            it.late = True
        ended = [it for it in begun if not it.open]
        self._latest.pop(key, None)
        for it in ended:
            del it.pairing.exchanges[key]
            if it.answer and it.answer.work > self._membership.version.work:
                self._membership.set_version(work=it.answer.work)
        absent.update(it.link.site for it in begun if not it.answer)
        for site in sorted(absent):
            link = state.neighbours.get(site)
            if not (link and link.paired) or state.suspect(link):
                self._membership.mark_lost(site, purpose)
        return [it for it in ended if it.answer]

    def uncollected(self, key: Key) -> list[int]:
        """Return the pairings that have an exchange of some key which may yet count."""
        return [it.pairing.number for it in self._begun.get(key, ())]

    def awaited(self, fragments: Iterable[int]) -> set[int]:
        """Return those of some fragments whose latest exchanges have not all been answered."""
        return {k for k in fragments if any(it.open for it in self._latest.get((k, 0, 0, 0), ()))}

    def take_turns(self, *, timed_out: bool) -> range:
        """By the clock, return the turns that are due: this site's next, and any of a neighbour."""
        state, own = self._state, self._state.heartbeat.turns
        turns = max([own + timed_out, *(it.heartbeat.turns for it in state.paired.values())])
        if turns > own:
            self._membership.advertise(turns=turns)
            state.send_heartbeat()
        return range(own, turns)

    def offered(self, link: Link, offer: Offer, payload: Any) -> None:
        """Take in another site's offer."""
        link.pairing.offers[offer.key, offer.round] = offer, payload
        self._match(link)

    def declined(self, link: Link, decline: Decline) -> None:
        """Note that an offer will not be answered."""
        exchange = link.pairing.exchanges.get(decline.key)
        if exchange and exchange.round == decline.round:
            exchange.open = False

    def match(self) -> None:
        """Answer or decline the offers that wait, now that this site has moved on."""
        for link in self._state.neighbours.values():
            if link.pairing.offers:
                self._match(link)

    def _worth_waiting(self, exchange: LinkExchange) -> bool:
        state, link = self._state, exchange.link
        if not exchange.open or state.suspect(link):
            return False
        if not state.job.by_clock:
            return True
        patience = 0 if exchange.late else self._announced[exchange.key[:2]].patience
        return patience > 0 and state.now < max(exchange.began, link.flowed) + patience

    def _match(self, link: Link) -> None:
        state, pairing = self._state, link.pairing
        unable = state.leaving or not state.heartbeat.finite
        idle = state.own.waits or self._membership.source is not None
        for key, t in list(pairing.offers):
            exchange = pairing.exchanges.get(key)
            if exchange and exchange.open and exchange.round == t:
                exchange.open = False
                exchange.answer, exchange.payload = pairing.offers.pop((key, t))
                if not any(key[1:]):
                    pairing.mixed = [*pairing.mixed[-2 * len(self._fragments) :], key[0]]
            elif unable or (not self._is_coming(t, key) and (idle or self._has_passed(t, key))):
                del pairing.offers[key, t]
                state.send(link, Decline(pairing.incarnations, key, t))

    def _is_coming(self, t: int, key: Key) -> bool:
        own, it = self._state.own.incarnation, self._announced.get(key[:2])
        return bool(it and (it.incarnation, it.round) == (own, t) and key not in it.begun)

    def _has_passed(self, t: int, key: Key) -> bool:
        if not self._passed:
            return False
        incarnation, *last = self._passed
        if incarnation == self._state.own.incarnation and [t, key[1]] <= last:
            return True
        return t < self._membership.version.rounds

    def _with_waiting(self, key: Key, planned: Mapping[int, float]) -> dict[int, float]:
        """By the clock, also answer those who wait, as far as this site's own weight allows."""
        free = {
            site: link
            for site, link in self._state.paired.items()
            if key not in link.pairing.exchanges and not self._is_busy(link, key)
        }
        weights = {site: weight for site, weight in planned.items() if site in free}
        for site, link in free.items():
            if site not in weights and (waiting := link.pairing.offers.get((key, 0))):
                weights[site] = min(waiting[0].weight, max(0, 1 - sum(weights.values())))
        return weights

    def _is_busy(self, link: Link, key: Key) -> bool:
        """Return whether a chunk would wait in vain for a site that is busy with something else."""
        pairing, message = link.pairing, self._announced[key[:2]]
        if not message.patience or (key, 0) in pairing.offers:
            return False
        elsewhere = any(other[:2] != key[:2] for other, _ in pairing.offers)
        if elsewhere or key[2] < message.first.get(link.site, 0):
            return True
        return any(it.late and it.open for it in pairing.exchanges.values())

    def _first_chunk(self, link: Link, message: tuple[int, int]) -> float:
        """Return where a neighbour waits. A fragment passed over for two periods goes first."""
        mixed, fragments = link.pairing.mixed, self._fragments
        if len(mixed) > 2 * len(fragments) and message[0] in mixed and fragments - set(mixed):
            return math.inf
        return min((key[2] for key, _ in link.pairing.offers if key[:2] == message), default=0)
