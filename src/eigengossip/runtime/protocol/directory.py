"""Who is there. Each site floods a record of its own links, as routers do."""

from collections.abc import Callable, Collection, Iterable
from functools import cached_property
from typing import Any

from msgspec.structs import replace

from eigengossip.gossip import repair
from eigengossip.gossip.network import components
from eigengossip.gossip.repair import Pair, pair
from eigengossip.runtime.protocol.messages import Record


class Overlay:
    """The links that a job wants: those of its gossip, and some that join any separate parts.

    Attributes
    ----------
    parts
        For each site, its connected component under the links of the gossip.
    tree
        The parent of each site, on the shortest paths to site 0.
    """

    def __init__(self, n: int, pairs: Iterable[Pair]) -> None:
        given = frozenset(pairs)
        self.n, self.parts = n, components(n, links := repair.as_links(given))
        self.links = given.union(repair.bridges(n, links, [(0, site) for site in range(1, n)]))
        self.neighbours = _adjacent(n, self.links)
        self.tree = shortest_paths(0, self.neighbours.__getitem__)

    def around(self, site: int, present: Collection[int]) -> set[int]:
        """Return a site's neighbours, and all that it could reach through absent sites."""
        paths = shortest_paths(
            site, lambda a: self.neighbours[a] if a == site or a not in present else ()
        )
        return set(paths)


class MembershipView:
    """Who is reachable and who is present, as one site concludes from the records."""

    def __init__(self, records: dict[int, Record], own: int, overlay: Overlay) -> None:
        self.records, self._own, self.overlay = records, own, overlay

    @cached_property
    def reachable(self) -> frozenset[int]:
        """The sites to which links lead."""
        return frozenset([self._own, *shortest_paths(self._own, self._linked)])

    @cached_property
    def present(self) -> frozenset[int]:
        """The sites whose models mix with this one's, sooner or later."""
        return frozenset([self._own, *shortest_paths(self._own, self._paired)])

    @cached_property
    def links(self) -> frozenset[Pair]:
        """The links of the overlay that are in use."""
        return self.overlay.links & self._pairs

    @cached_property
    def bridges(self) -> list[Pair]:
        """The further links without which the sites would split."""
        if not (spare := self._pairs - self.links):
            return []
        return repair.bridges(self.overlay.n, repair.as_links(self.links), spare)

    @property
    def weighted_bridges(self) -> tuple[Pair, ...]:
        """The bridges that gossip uses, as they join sites that the overlay had joined."""
        parts = self.overlay.parts
        return tuple((a, b) for a, b in self.bridges if parts[a] == parts[b])

    def tree(self, sites: Collection[int]) -> dict[int, int]:
        """Return the parent of each of some sites, on the shortest paths to this one."""
        adjacent = _adjacent(self.overlay.n, [*self.links, *self.bridges])
        return shortest_paths(self._own, lambda a: [b for b in adjacent[a] if b in sites])

    @cached_property
    def _pairs(self) -> frozenset[Pair]:
        return frozenset(pair(a, b) for a in self.present for b in self._paired(a))

    def _linked(self, a: int) -> list[int]:
        records = self.records
        return [
            b
            for b in (*records[a].links, *records[a].relayed)
            if (it := records.get(b)) and (a in it.links or a in it.relayed)
        ]

    def _paired(self, a: int) -> list[int]:
        records, own = self.records, self.records[a]
        return [
            b
            for b in (*own.links, *own.relayed)
            if (it := records.get(b))
            and it.incarnation in own.paired
            and own.incarnation in it.paired
        ]


class Directory:
    """The latest record of each site.

    Attributes
    ----------
    news
        The records that are yet to be passed on, each with the site that it came from.
    duplicate
        The record of a living process that has this site's number, and the better claim to it.
    """

    def __init__(self, own: Record, overlay: Overlay) -> None:
        self.own, self.records = own, {own.site: own}
        self.news: dict[int, int] = {}
        self.duplicate: Record | None = None
        self.use_overlay(overlay)

    def use_overlay(self, overlay: Overlay) -> None:
        """Go by another overlay."""
        self.overlay, self.view = overlay, MembershipView(self.records, self.own.site, overlay)

    def change(self, **fields: Any) -> None:
        """Change this site's record."""
        if (changed := replace(self.own, **fields)) != self.own:
            self._keep(replace(changed, sequence=changed.sequence + 1), self.own.site)

    def learn(self, record: Record, source: int) -> None:
        """Take in a record, if it is later than the one that is known.

        A record that another process has left under this site's number is refuted by a later one,
        as in SWIM. If that process refutes this one's in turn, it is alive, and one of the two
        must stop. A process that is running already stays.
        """
        own, known = self.own, self.records.get(record.site)
        if record.site != own.site:
            if not known or (record.sequence, record.process) > (known.sequence, known.process):
                self._keep(record, source)
        elif record.process != own.process and not self.duplicate:
            stronger = (record.running, record.process) > (own.running, own.process)
            if stronger and record.replaces == own.process:
                self.duplicate = record
            elif record.sequence >= own.sequence or record.replaces == own.process:
                sequence = max(record.sequence, own.sequence) + 1
                self._keep(replace(own, sequence=sequence, replaces=record.process), own.site)

    def _keep(self, record: Record, source: int) -> None:
        old = self.records.get(record.site)
        self.records[record.site], self.news[record.site] = record, source
        self.own = self.records[self.own.site]
        if not old or _edges(old) != _edges(record):
            self.view = MembershipView(self.records, self.own.site, self.overlay)


def shortest_paths(root: int, onward: Callable[[int], Iterable[int]]) -> dict[int, int]:
    """Return each node that can be reached from a root, with the one before it."""
    parents, queue = {root: root}, [root]
    for near in queue:
        for far in onward(near):
            if far not in parents:
                parents[far] = near
                queue.append(far)
    del parents[root]
    return parents


def _adjacent(n: int, links: Iterable[Pair]) -> list[list[int]]:
    found: list[list[int]] = [[] for _ in range(n)]
    for a, b in sorted(links):
        found[a].append(b)
        found[b].append(a)
    return found


def _edges(record: Record) -> tuple[object, ...]:
    return record.incarnation, record.links, record.relayed, record.paired
