"""The neighbouring sites, as seen from one rank of a site."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager
from copy import copy
from functools import partial
from typing import Any, TypeVar

import msgspec
import torch
from torch import Tensor

from eigengossip.core.tensors import CPU, empty, on_host
from eigengossip.runtime.errors import described, revived
from eigengossip.runtime.network.thread import NetworkThread
from eigengossip.runtime.protocol.directory import Layout
from eigengossip.runtime.protocol.machine import Protocol
from eigengossip.runtime.protocol.roster import Roster
from eigengossip.runtime.protocol.state import Job
from eigengossip.runtime.sites.courier import Courier
from eigengossip.runtime.sites.tensors import payloads_of, tensors_of
from eigengossip.runtime.transport.collectives import from_first, share
from eigengossip.runtime.transport.forwarding import forwarded
from eigengossip.runtime.transport.peers import (
    LinkStats,
    Parcels,
    Peers,
    Transfer,
    in_thread,
)
from eigengossip.runtime.transport.tree import Tree

T = TypeVar("T")


class _Transfer(Transfer):
    """It has a ``courier`` where a message travels, and is ``shared`` if other ranks get that."""

    wait: Callable[[], Parcels]
    held: bool
    courier: Any
    shared: bool


class SitePeers(Peers):
    """Transfers between sites, which raise `PeerError` if a site is lost.

    All of a site's ranks make the same calls. They pass the same message, and the first sends it.
    With a courier from `forwarding`, each makes its own transfers instead.

    Attributes
    ----------
    lineage
        The run that the model descends from.
    senders_change
        If so, a round's message is held until it is expected, or it would crowd out an earlier one.
    """

    all_connected = senders_change = False

    def __init__(
        self,
        job: Job,
        ranks: Peers,
        network: NetworkThread | None,
        device: torch.device,
    ) -> None:
        self.kind, self.rank = job.kind, job.site
        self._enrol(job.roster)
        self.backend, self.device, self.timeout, self.salt = "gloo", device, job.timeout, ""
        self.local = ranks if job.kind == "site" else None
        self.group, self.lost, self.lineage = ranks.group, set(), ""
        self._ranks, self._network = ranks, network
        self._epoch, self._loaded = 0, True
        self._carried, self._closed = list[Future[Parcels]](), False
        self.first = network is not None
        self._courier = network and Courier(network, lambda: self.timeout)

    @property
    def several(self) -> bool:
        """Whether the site has more ranks than one."""
        return bool(self.local and self.local.size > 1)

    @property
    def patient(self) -> Peers:
        """The site's ranks, for waits that last while one of them waits for another site."""
        ranks = copy(self._ranks)
        ranks.timeout *= 2
        return ranks

    @property
    def leads(self) -> bool:
        """Whether this rank writes results: the first of each site, or the lowest that is left."""
        return self.first if self.local else super().leads

    @property
    def network(self) -> NetworkThread:
        """That of the first rank."""
        assert self._network
        return self._network

    def decided(self, decide: Callable[[], T], purpose: str = "a step") -> T:
        """Return on every rank what a function gives on the first, as plain data, or raise it."""
        self._require_open()
        if not self.several:
            return decide()
        found, fault = None, None
        try:
            found = msgspec.to_builtins(decide()) if self.first else None
        except Exception as error:
            fault = error
        found, said = share(self._ranks, purpose, [found, fault and described(fault)])[0]
        if said:
            raise fault or revived(said)
        return found

    def raise_on_all(self, fault: Exception | None, purpose: str) -> None:
        """Raise an error that any rank of this site has had."""
        said = share(self.patient, f"the end of {purpose}", fault and described(fault))
        for theirs in filter(None, said.values()):
            raise fault or revived(theirs)

    def forwarding(self, purpose: str, service: Any = None) -> AbstractContextManager[Any]:
        """Yield the first rank's courier, or some other service of that rank's."""
        return forwarded(self.patient, service or self._courier, purpose)

    def ask(self, question: Callable[[Protocol], T]) -> T:
        """Return on every rank what a function makes of the protocol."""

        def decide() -> T:
            with self.network.using() as protocol:
                return question(protocol)

        return self.decided(decide)

    def connect(self, limit: float) -> None:
        """Wait for all neighbours."""
        self.decided(lambda: self.network.run(self.network.protocol.connect(limit)), "the start")

    def expect(
        self,
        purpose: str,
        inboxes: Parcels,
        key: Any = None,
        courier: Any = None,
        *,
        held: bool = False,
    ) -> Transfer:
        """Start a transfer. If it is ``held``, its senders wait to hear of that."""
        self._require_open()
        epoch = None if key is None else self._epoch  # Collectives have no key, and no epoch.
        transfer = _Transfer(purpose, self.tag(purpose, key, epoch), inboxes)
        transfer.courier = courier or self._courier
        transfer.shared = self.several and not courier
        transfer.held = held or (self.senders_change and key is not None)
        if transfer.courier and transfer.held:
            transfer.courier.expect(transfer.tag, list(inboxes))
        return transfer

    def send(self, transfer: Transfer, outboxes: Parcels) -> Transfer:
        """Add the sends. If the first rank has to pass on what comes, a thread does that."""
        assert isinstance(transfer, _Transfer)
        if transfer.courier:
            staged = {id(it): on_host(it) for it in outboxes.values()}
            payloads = payloads_of({site: staged[id(it)] for site, it in outboxes.items()})
            transfer.courier.post(transfer.tag, payloads, transfer.held)
        transfer.wait = partial(self._receive, transfer)
        if transfer.shared:
            self._carried = [it for it in self._carried if not it.done()]
            self._carried.append(carried := in_thread(transfer.wait))
            transfer.wait = carried.result
        return transfer

    def finish(self, transfer: Transfer) -> set[int]:  # type: ignore[override]
        """Wait for a transfer. In a meeting, return the senders that have dropped out."""
        assert isinstance(transfer, _Transfer)
        arrived = transfer.wait()
        del transfer.wait  # It refers to the transfer, which would outlive its use.
        absent, filled = transfer.inboxes.keys() - arrived.keys(), dict(transfer.inboxes)
        for site, parts in arrived.items():
            pairs = zip(filled[site], parts, strict=True)
            filled[site] = [part if it.is_meta else it.copy_(part) for it, part in pairs]
        transfer.inboxes = filled
        return absent

    def inbox(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Return a tensor without memory, which gives way to the one that arrives."""
        return torch.empty(shape, dtype=dtype, device="meta")

    def links(self) -> dict[int, LinkStats]:
        """Return what the first rank has measured of each link."""
        found = self.network.measured() if self.first else {}
        return {site: LinkStats(trip / 2, 8 * rate) for site, (trip, rate) in found.items()}

    def publish(self, subject: str, note: Sequence[float]) -> None:
        """Leave the first rank's numbers in this site's record."""
        self.ask(lambda it: it.state.publish(notes=it.state.own.notes | {subject: tuple(note)}))

    def published(self, subject: str) -> Sequence[float]:
        """Return what a site that is there has left on a subject, or nothing."""

        def find(protocol: Protocol) -> Sequence[float]:
            view = protocol.state.directory.view
            notes = (view.records[site].notes for site in view.reachable)
            return next((it[subject] for it in notes if subject in it), ())

        return self.ask(find)

    def stepping(self, t: int | None) -> None:
        """Note which round's step is under way, for neighbours that have run out of batches."""
        if self.first and not self.elastic:
            with self.network.using() as protocol:
                protocol.collectives.stepping(None if t is None else (self._epoch, t))

    def held_up(self) -> int:
        """Return the latest round whose step a neighbour has begun. The first rank knows that."""
        with self.network.using() as protocol:
            return protocol.collectives.held_up(self._epoch + self._loaded)

    def loaded(self, lineage: str) -> None:
        """Note that a state has been loaded, after which earlier rounds say nothing."""
        self.lineage, self._loaded = lineage or self.lineage, True

    def begin_epoch(self) -> None:
        """Note the first step from a state. Inboxes from before that must get no message."""
        self._epoch, self._loaded = self._epoch + 1, False

    def close(self) -> None:
        """Leave, once what was sent has arrived."""
        if self._closed:
            return
        wait(self._carried, self.timeout)
        self._closed = True
        try:
            if self.first:
                self.network.leave(self.timeout)
        finally:
            super().close()

    def _enrol(self, roster: Roster) -> None:
        layout = Layout(len(roster.addresses), roster.links)
        self.roster, self.size = roster, layout.n
        self.tree, self.neighbours = Tree(layout.tree), layout.neighbours[self.rank]

    def _require_open(self) -> None:
        if self._closed:
            raise ValueError(
                f"{self.kind.title()} {self.rank} has been closed; do this before close()."
            )

    def _receive(self, transfer: _Transfer) -> Parcels:
        """Return what each sender that is still there has sent."""
        purpose, arrived = f"{transfer.purpose} ({transfer.tag})", dict[int, list[Tensor]]()
        forms = {k: [(it.dtype, it.shape) for it in own] for k, own in transfer.inboxes.items()}

        def fetch() -> list[int]:
            sizes = {site: [it.nbytes for it in own] for site, own in transfer.inboxes.items()}
            payloads = transfer.courier.fetch(transfer.tag, sizes, transfer.purpose)
            arrived.update({site: tensors_of(it, forms[site]) for site, it in payloads.items()})
            return list(arrived)

        if not transfer.shared:
            fetch()
            return arrived
        for site in [it for it in self.decided(fetch, purpose) if it not in arrived]:
            arrived[site] = [empty(shape, dtype, CPU) for dtype, shape in forms[site]]
        parts = [part for inbox in arrived.values() for part in inbox]
        self._ranks.swap(purpose, *from_first(self._ranks, parts))
        return arrived
