"""Collective calls among whichever nodes are present.

Each node says in its record that it waits. When all do, the lowest names the tree along which they
will talk. A running node whose model is yet to be accepted, as after taking a neighbour's, is
awaited too. A node that finds the call under way without it, or over, makes it alone.
"""

from typing import TYPE_CHECKING

from eigengossip.runtime.elastic.neighbour import Neighbour
from eigengossip.runtime.elastic.overlay import Overlay
from eigengossip.runtime.transport.peers import Parcels, Peers
from eigengossip.runtime.transport.tree import Tree

if TYPE_CHECKING:
    from eigengossip.runtime.elastic.peers import ElasticPeers


def convened(overlay: Overlay, purpose: str, *, alone: bool) -> bool:
    """Wait in this node's record, and return whether that names a tree now."""
    view, own = overlay.roster.view, overlay.roster.own
    others = [] if alone else [view.records[node] for node in view.present - {own.node}]
    unaccepted = () if alone or not own.running else view.reachable - view.present
    rejoining = any(view.records[node].running for node in unaccepted)
    number = max([own.meeting + (not own.waits), *(it.meeting for it in others if it.waits)])
    tree = None
    if begun := [it for it in others if it.meeting >= number and not it.waits]:
        trees = (it.tree for it in begun if it.meeting == number and it.tree)
        tree = next((it for it in trees if any(own.node in link for link in it)), [])
        number = number if tree else max(it.meeting for it in begun)
    elif not rejoining and all(it.node > own.node and it.meeting == number for it in others):
        attending = {it.node for it in others if it.purpose == purpose}
        tree = [list(link) for link in view.tree(attending).parents.items()]
    overlay.publish(meeting=number, purpose=purpose, tree=tree)
    return tree is not None


class Attendees(Peers):
    """The nodes of one meeting. One that fails joins `lost`, and its inboxes stay unchanged."""

    all_connected = False

    def __init__(self, peers: "ElasticPeers", tree: Tree) -> None:
        self.kind, self.local, self.replicas = peers.kind, peers.local, peers.replicas
        self.rank, self.size, self.device = peers.rank, peers.size, peers.device
        self._peers, self.tree, self.lost = peers, tree, set()

    def swap(self, purpose: str, outboxes: Parcels, inboxes: Parcels) -> None:
        """Send, receive and wait."""
        if outboxes or inboxes:
            self.lost |= set(self._peers.decided(lambda: self._swap(outboxes, inboxes)))
            self._peers.spread([part for own in inboxes.values() for part in own])

    def _swap(self, outboxes: Parcels, inboxes: Parcels) -> list[int]:
        overlay = self._peers.membership.overlay
        mark = [overlay.roster.own.meeting, overlay.roster.own.tree]
        partners = {
            node: overlay.neighbours[node]
            for node in {*outboxes, *inboxes} & overlay.neighbours.keys() - self.lost
        }

        def arrived(it: Neighbour) -> bool:
            while it.parcels and it.parcels[0][0]["meeting"] != mark:
                it.parcels.popleft()
            return bool(it.parcels)

        def attends(it: Neighbour) -> bool:
            if not (it.accepted and it.record and it.record.purpose):
                return False
            return it.record.waits or [it.record.meeting, it.record.tree] == mark

        for node in partners.keys() & outboxes.keys():
            partners[node].channel.post({"kind": "parcel", "meeting": mark}, outboxes[node])
        while awaited := [
            it
            for node, it in partners.items()
            if not it.channel.delivered or (node in inboxes and not arrived(it) and attends(it))
        ]:
            overlay.wait(awaited)
        received = {node for node in partners.keys() & inboxes.keys() if arrived(partners[node])}
        for node in received:
            for inbox, part in zip(inboxes[node], partners[node].parcels.popleft()[1], strict=True):
                inbox.copy_(part)
        return sorted(inboxes.keys() - received)
