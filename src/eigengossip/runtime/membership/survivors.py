"""Ranks that give up a dead or frozen peer, and go on."""

import threading
import warnings
from contextlib import suppress
from datetime import timedelta
from time import monotonic
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from eigengossip.gossip.network import Network
from eigengossip.runtime.transport.peers import Parcels, Peers, Transfer

_NEVER = timedelta(days=365)
_LOOKS = 20  # at the peers, in one timeout
_MOST_TIMEOUTS = 10  # for a peer that says that it is held up


class PeerWarning(UserWarning):
    """A rank was lost, or the survivors can no longer all reach each other."""


class Survivors(Peers):
    """Peers on Gloo, among whom a fault ends one connection and no more.

    A wait that times out in Gloo closes all of a rank's connections. So threads wait without a
    limit, and are left behind when time is up. Before that, a late peer is asked whether it is
    itself waiting for someone, so that one frozen rank does not take its neighbours with it.
    Each message carries the ranks that its sender knows to be lost, by which all notice a split.
    """

    def __init__(self, peers: Peers, network: Network) -> None:
        super().__init__(peers.group, peers.device, peers.timeout)
        self.salt, self._network = peers.salt, network
        self._gone = torch.zeros(self.size, dtype=torch.bool)
        self._whole = network.connected
        self._questions = _Bells(self, self.tag("are you held up?"))
        self._answers = _Bells(self, self.tag("yes"))

    def expect(self, purpose: str, inboxes: Parcels, key: Any = None) -> Transfer:
        """Start a transfer that also receives the senders' news."""
        more = {rank: [*own, torch.zeros_like(self._gone)] for rank, own in inboxes.items()}
        return super().expect(purpose, more, key)

    def send(self, transfer: Transfer, outboxes: Parcels) -> Transfer:
        """Add the sends, with this rank's news."""
        news = self._gone.clone()
        return super().send(transfer, {rank: [*own, news] for rank, own in outboxes.items()})

    def finish(self, transfer: Transfer) -> None:
        """Wait for a transfer. The ranks that fail it join `lost`."""
        for rank in transfer.faults.keys() - self.lost:
            self._drop(transfer, rank, late=False)
        waiters = {
            rank: _Waiter(transfer.works[rank]) for rank in transfer.works.keys() - self.lost
        }
        began = monotonic()
        heard = dict.fromkeys(waiters, began)
        while waiters:
            next(iter(waiters.values())).join(self.timeout / _LOOKS)
            slow = monotonic() - began >= self.timeout / _LOOKS
            if slow:
                for rank in self._questions.rung():
                    self._answers.ring(rank)
                heard |= dict.fromkeys(self._answers.rung(), monotonic())
            for rank, waiter in list(waiters.items()):
                if not waiter.is_alive():
                    if not waiter.succeeded:
                        self._drop(transfer, rank, late=False)
                elif monotonic() - heard[rank] > self.timeout:
                    self._drop(transfer, rank, late=True)
                # Gloo does not wake a wait whose message was cut off midway, but this fails.
                elif slow and not self._questions.ring(rank) and not waiter.ends_soon():
                    self._drop(transfer, rank, late=False)
                elif monotonic() - began > _MOST_TIMEOUTS * self.timeout:
                    raise self.fault(transfer, [rank], late=True)
                else:
                    continue
                del waiters[rank]
        for rank in transfer.inboxes.keys() - self.lost:
            self._learn(transfer.inboxes[rank][-1])
        transfer.inboxes = {rank: own[:-1] for rank, own in transfer.inboxes.items()}

    def _drop(self, transfer: Transfer, rank: int, *, late: bool) -> None:
        self.lost.add(rank)
        cause = f"was silent for {self.timeout:g} s" if late else "closed its connection"
        text = f"Rank {self.rank} goes on without rank {rank}, which {cause} in {transfer.purpose}."
        warnings.warn(text, PeerWarning, stacklevel=2)
        self._learn(torch.arange(self.size) == rank)

    def _learn(self, gone: torch.Tensor) -> None:
        """Note lost ranks. Hearsay drops no one, as a rank that thaws would accuse the living."""
        if not (gone & ~self._gone).any():
            return
        self._gone |= gone
        self._gone[self.rank] = False
        left = self._network.restricted(~self._gone.numpy())
        if self._whole and (not left.connected or left.n == 1):
            self._whole = False
            ranks = ", ".join(map(str, np.flatnonzero(self._gone.numpy())))
            warnings.warn(
                f"The network has split without rank {ranks}: rank {self.rank} no longer reaches "
                "all others, so the parts will drift apart.",
                PeerWarning,
                stacklevel=2,
            )


class _Waiter(threading.Thread):
    def __init__(self, works: list[dist.Work]) -> None:
        super().__init__(daemon=True)
        self._works, self.succeeded = works, False
        self.start()

    def run(self) -> None:
        with suppress(RuntimeError):
            for work in self._works:
                work.wait(_NEVER)
            self.succeeded = True

    def ends_soon(self) -> bool:
        """Return whether the peer had done its part, as when it has just ended normally."""
        self.join(0.1)
        return self.succeeded


class _Bells:
    """Signals of one byte. Gloo cannot test a receive without waiting, but its byte can be read."""

    def __init__(self, peers: Peers, tag: int) -> None:
        self._peers, self._tag = peers, tag
        self._bytes = torch.zeros(peers.size, dtype=torch.uint8)
        self._listening: dict[int, dist.Work] = {}
        self._ringing: list[dist.Work] = []  # A send is forgotten with its handle.
        for rank in peers.others:
            self._listen(rank)

    def ring(self, rank: int) -> bool:
        """Signal a rank, and return whether the connection to it is open."""
        try:
            work = self._peers.start(
                torch.ones(1, dtype=torch.uint8), rank, self._tag, sending=True
            )
        except RuntimeError:
            return False
        self._ringing.append(work)
        return True

    def rung(self) -> list[int]:
        """Return the living ranks that have signalled since the last call."""
        ranks = [rank for rank in self._peers.others if self._bytes[rank]]
        for rank in ranks:
            self._listen(rank)
        return ranks

    def _listen(self, rank: int) -> None:
        place = self._bytes[rank : rank + 1].zero_()
        with suppress(RuntimeError):
            self._listening[rank] = self._peers.start(place, rank, self._tag, sending=False)
