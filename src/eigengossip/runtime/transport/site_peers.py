"""Tensors between sites: shared among each site's ranks, and striped over several streams."""

import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from datetime import timedelta
from time import monotonic
from typing import Any

import torch
from torch import Tensor

from eigengossip.core.striping import NEAR
from eigengossip.runtime.transport.peers import LinkStats, Parcels, Peers, Transfer
from eigengossip.runtime.transport.streams import Gauge, KeepAlive, spans, stripes, units
from eigengossip.runtime.transport.tree import Tree


@dataclass
class Link:
    """The way to a neighbouring site of so many ranks, with the streams to each that is needed."""

    ranks: int
    gauge: Gauge
    streams: dict[int, list[Any]]


class _Transfer(Transfer):
    """One that a thread carries out. ``landings`` are the inboxes, or pinned stand-ins for them."""

    landings: Parcels
    error: BaseException | None = None
    ended: threading.Event


class SitePeers(Peers):
    """The neighbouring sites, as seen from one rank of a site.

    All of a site's ranks pass the same message. Each sends and receives its own share of the bytes,
    and they then pass each other what they have received. If `sharded`, each has a message of its
    own instead, for the rank of its number. A thread does all this, so only `finish` ever waits.
    """

    kind, all_connected = "site", False

    def __init__(
        self, site: int, tree: Tree, local: Peers, links: dict[int, Link], device: torch.device
    ) -> None:
        self.rank, self.size, self.tree, self.group = site, len(tree.parents) + 1, tree, None
        self.backend, self.device, self.timeout, self.salt = "gloo", device, local.timeout, ""
        self.lost = set()
        self.local = self.replicas = self._ranks = local
        self._links, self._threads = links, list[threading.Thread]()
        far = [link for link in links.values() if 2 * link.gauge.latency > NEAR]
        self._keep_alive = KeepAlive(
            [it for link in far for own in link.streams.values() for it in own]
        )
        #: What must stay alive for as long as the links do.
        self.held: list[Any] = []

    @property
    def sharded(self) -> bool:
        """Whether each rank gossips its own shard, which needs sites of equally many ranks."""
        return self.replicas is None

    @property
    def leads(self) -> bool:
        """Whether this is the first rank of its site, which has a disk of its own."""
        return self._ranks.rank == 0

    def expect(self, purpose: str, inboxes: Parcels, key: Any = None) -> Transfer:
        """Start a transfer, and post its receives."""
        if self._ranks.group is None:
            raise ValueError(f"Site {self.rank} has been closed; do this before close().")
        transfer = _Transfer(purpose, self.tag(purpose, key) & ~1, inboxes)
        transfer.landings = {site: list(map(_on_host, own)) for site, own in inboxes.items()}
        for site, tensors in transfer.landings.items():
            try:
                for group, own in self._stripes(site, tensors):
                    other = 1 - group.rank()
                    transfer.works[site] += [group.recv([it], other, transfer.tag) for it in own]
            except RuntimeError as error:  # It is no fault unless the transfer is awaited.
                transfer.faults[site] = error
        return transfer

    def send(self, transfer: Transfer, outboxes: Parcels) -> Transfer:
        """Hand a transfer to a thread. The tensors must not change until it is finished."""
        assert isinstance(transfer, _Transfer)
        transfer.outboxes, transfer.ended, side = outboxes, threading.Event(), None
        if self.device.type == "cuda":
            side = torch.cuda.Stream(self.device)
            side.wait_stream(torch.cuda.current_stream(self.device))
        thread = threading.Thread(target=self._carry, args=(transfer, side), daemon=True)
        self._threads = [*(it for it in self._threads if it.is_alive()), thread]
        thread.start()
        return transfer

    def finish(self, transfer: Transfer) -> None:
        """Wait for a transfer, or raise `PeerError`."""
        assert isinstance(transfer, _Transfer)
        if not transfer.ended.wait(self.timeout + 1):  # The thread names the site, if it can.
            raise self.fault(transfer, sorted({*transfer.inboxes, *transfer.outboxes}), late=True)
        if transfer.error:
            raise transfer.error

    def own_bytes(self, tensors: Sequence[Tensor]) -> int:
        """Return how many bytes of a message this rank sends."""
        return sum(
            map(len, spans(tensors, *self._share(tensors, self._ranks.rank, self._ranks.size)))
        )

    def links(self) -> dict[int, LinkStats]:
        """Return what has been measured of the link to each neighbour."""
        return {site: link.gauge.stats for site, link in self._links.items()}

    def close(self) -> None:
        """Close the streams, once what was sent has arrived. Before that, it could be cut off."""
        deadline = monotonic() + self.timeout
        for thread in self._threads:
            thread.join(max(0, deadline - monotonic()))
        self._keep_alive.stop()
        for link in self._links.values():
            link.streams.clear()
        self.held.clear()
        self._ranks.group = None
        super().close()

    def _carry(self, transfer: _Transfer, side: Any) -> None:
        start, receipts = monotonic(), defaultdict[int, list[Any]](list)
        try:
            with torch.no_grad(), torch.cuda.stream(side) if side else nullcontext():
                self._exchange(transfer, receipts, side)
                self._pass_round(transfer)
                for site, tensors in transfer.inboxes.items():
                    for inbox, landed in zip(tensors, transfer.landings[site], strict=True):
                        inbox.copy_(landed, non_blocking=True)  # which is nothing on a CPU
                if side:
                    side.synchronize()
        except BaseException as error:
            transfer.error = error
        transfer.works.clear()  # They would keep the streams open.
        transfer.ended.set()
        with suppress(RuntimeError):
            for site, works in () if transfer.error else receipts.items():
                for work in works:
                    work.wait(timedelta(seconds=self.timeout))
                size = sum(it.nbytes for it in transfer.outboxes.get(site, ()))
                size *= self._ranks.size if self.sharded else 1
                self._links[site].gauge.add(size, monotonic() - start)

    def _exchange(self, transfer: _Transfer, receipts: dict[int, list[Any]], side: Any) -> None:
        """Send, and wait for all. Each receiver returns a byte as a receipt."""
        start, sends, tag = monotonic(), {}, transfer.tag
        deadline, site = start + self.timeout, -1

        def wait(works: list[Any]) -> None:
            for work in works:  # To PyTorch, a timeout of 0 ms means none at all.
                work.wait(timedelta(seconds=max(deadline - monotonic(), 0) + 0.002))

        try:
            for site in transfer.faults:
                raise transfer.faults[site]
            for site, tensors in transfer.outboxes.items():
                staged = [(it, list(map(_staged, own))) for it, own in self._stripes(site, tensors)]
                if side:
                    side.synchronize()
                receipts[site] += [it.recv([_byte()], 1 - it.rank(), tag + 1) for it, _ in staged]
                sends[site] = [
                    it.send([span], 1 - it.rank(), tag) for it, own in staged for span in own
                ]
            for site, tensors in transfer.landings.items():
                wait(transfer.works[site])
                groups = [group for group, _ in self._stripes(site, tensors)]
                receipts[site] += [it.send([_byte()], 1 - it.rank(), tag + 1) for it in groups]
            for site in sends:
                wait(sends[site])
        except RuntimeError as error:
            raise self.fault(transfer, [site], late=monotonic() >= deadline) from error

    def _pass_round(self, transfer: _Transfer) -> None:
        """Give each of the site's ranks the shares that the others have received."""
        if (ranks := self.replicas) and ranks.size > 1:
            shares = {
                rank: [
                    span
                    for tensors in transfer.landings.values()
                    for span in spans(tensors, *self._share(tensors, rank, ranks.size))
                ]
                for rank in range(ranks.size)
            }
            outboxes = dict.fromkeys(ranks.others, shares.pop(ranks.rank))
            ranks.finish(ranks.send(ranks.expect(transfer.purpose, shares, transfer.tag), outboxes))

    def _share(self, tensors: Sequence[Tensor], rank: int, ranks: int) -> tuple[int, int]:
        """Return the units of a message that one of a site's ranks carries."""
        total = units(tensors)
        return (0, total) if self.sharded else (total * rank // ranks, total * (rank + 1) // ranks)

    def _stripes(self, site: int, tensors: Sequence[Tensor]) -> Iterator[tuple[Any, list[Tensor]]]:
        """Yield each stream to a site that has a part of a message, with the bytes of that part."""
        link, own = self._links[site], self._share(tensors, self._ranks.rank, self._ranks.size)
        for rank, groups in link.streams.items():
            theirs = self._share(tensors, rank, link.ranks)
            start = max(own[0], theirs[0])
            length = min(own[1], theirs[1]) - start
            yield from zip(groups, stripes(tensors, start, length, len(groups)), strict=False)


def _on_host(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_cpu else torch.empty_like(tensor, device="cpu", pin_memory=True)


def _staged(span: Tensor) -> Tensor:
    return _on_host(span).copy_(span, non_blocking=True)


def _byte() -> Tensor:
    return torch.zeros(1, dtype=torch.uint8)
