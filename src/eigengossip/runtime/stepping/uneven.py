"""Nodes in step that have unequal numbers of batches, as in PyTorch's ``Join``.

One that has run out, and waits to average, goes on gossiping without a gradient for as long as any
other steps. A site hears of that in its neighbours' heartbeats. A rank hears of it through the
group's store, which is used only while a rank is held up.
"""

import threading
from collections.abc import Callable
from concurrent.futures import wait
from functools import partial

from eigengossip.runtime.sites.peers import SitePeers
from eigengossip.runtime.transport.collectives import share
from eigengossip.runtime.transport.messenger import Messenger
from eigengossip.runtime.transport.peers import in_thread

_POLL_SECONDS = 0.1


class Uneven:
    """Publishes the round in which this rank waits, and gossips for others that wait for it."""

    def __init__(self, messenger: Messenger) -> None:
        self._messenger, peers = messenger, messenger.peers
        self._closed, self._thread = threading.Event(), None
        self._held_up = peers.held_up if isinstance(peers, SitePeers) else self._held_up_in_store
        if peers.all_connected and peers.backend == "gloo" and peers.size > 1:
            self._thread = threading.Thread(target=self._watch, daemon=True)
            self._thread.start()
            peers.on_close.append(self._closed.set)

    def catch_up(self, purpose: str, gossip: Callable[[], None]) -> None:
        """Take rounds of gossip until all nodes have made this call, and taken equally many."""
        messenger, peers = self._messenger, self._messenger.peers

        def reach(rounds: int) -> None:
            while messenger.round < rounds:
                gossip()

        if peers.all_connected and self._thread is None:
            if len(set((rounds := share(peers, purpose, messenger.round)).values())) > 1:
                raise ValueError(
                    f"The {peers.kind}s have taken different numbers of steps: {rounds}; give all "
                    "as many batches, or let them differ by survive=True."
                )
            return
        sharing = in_thread(partial(share, peers, purpose, messenger.round))

        def news() -> int | None:
            return None if wait([sharing], _POLL_SECONDS).done else self._held_up()

        while (held_up := peers.decided(news)) is not None:
            reach(held_up + 1)
        reach(max(sharing.result().values()))

    def _held_up_in_store(self) -> int:
        return int(max(self._messenger.peers.published("held up"), default=-1))

    def _watch(self) -> None:
        before, peers = None, self._messenger.peers
        while not self._closed.wait(_POLL_SECONDS):
            if (now := peers.step_under_way) is not None and now == before:
                peers.publish("held up", [now])
            before = now
