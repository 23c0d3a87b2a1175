"""The neighbouring sites, as seen from one rank of a site."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager
from copy import copy
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from eigengossip.core.tensors import on_host
from eigengossip.runtime.errors import described, revived
from eigengossip.runtime.membership.agreement import agreeing
from eigengossip.runtime.network.thread import NetworkThread
from eigengossip.runtime.protocol.directory import Overlay
from eigengossip.runtime.protocol.machine import Protocol
from eigengossip.runtime.protocol.roster import Roster
from eigengossip.runtime.protocol.state import Job
from eigengossip.runtime.sites.gateway import Gateway, forwarded, receive_outcome, send_outcome
from eigengossip.runtime.sites.tensors import payloads_of, received
from eigengossip.runtime.transport.collectives import share
from eigengossip.runtime.transport.peers import (
    LinkStats,
    Peers,
    TensorsByNode,
    Transfer,
    Tree,
    forms_of,
    in_thread,
)

T = TypeVar("T")
#: The timeout among the ranks of a site, where the first may wait for long.
FOREVER = 1e7


class _Transfer(Transfer):
    """Only a rank that sends has a ``gateway``. What arrives may be ``shared`` with all ranks."""

    wait: Callable[[], TensorsByNode]
    held: bool
    gateway: Any
    shared: bool


class SitePeers(Peers):
    """Transfers between sites, which raise `PeerError` if a site is lost.

    All of a site's ranks make the same calls. They pass the same message, and the first sends it.
    With a gateway from `forwarding`, each makes its own transfers instead.

    Attributes
    ----------
    lineage
        The run that the model descends from.
    senders_change
        Whether rounds differ in their senders. If so, a message is held until its receiver expects
        it, or it would crowd out an earlier one.
    """

    all_connected = senders_change = False

    def __init__(self, job: Job, ranks: Peers, network: NetworkThread | None) -> None:
        self.kind, self.rank, self.timeout = job.kind, job.site, job.timeout
        self._use_roster(job.roster)
        self.local = ranks if job.kind == "site" else None
        self.group, self.lost, self.lineage = ranks.group, set(), ""
        self._job, self._ranks, self._network = job, ranks, network
        self._epoch, self._loaded = 0, True
        self._sharing, self._closed = list[Future[TensorsByNode]](), False
        self.first = network is not None
        self._gateway = network and Gateway(network, lambda: self.timeout)

    @property
    def several(self) -> bool:
        """Whether the site has more ranks than one."""
        return self._ranks.size > 1

    @property
    def ranks(self) -> Peers:
        """The site's ranks, with a timeout that outlasts the first rank's wait for another site."""
        ranks = copy(self._ranks)
        ranks.timeout *= 2
        return ranks

    @property
    def leads(self) -> bool:
        """Whether this rank writes results: the first of each site, or the lowest that is left."""
        return self.first if self.local else super().leads

    @property
    def network(self) -> NetworkThread:
        """The network thread, which only the first rank has."""
        assert self._network
        return self._network

    def decided(self, decide: Callable[[], T], purpose: str = "a step") -> T:
        """Call a function on the first rank, and return its result or raise its error on all."""
        self._require_open()
        if not self.several:
            return decide()
        if self.first:
            return send_outcome(self._ranks, purpose, decide, self._ranks.others)
        return receive_outcome(self._ranks, purpose)

    def raise_on_all(self, fault: Exception | None, purpose: str) -> None:
        """Raise an error that any rank of this site has had."""
        said = share(self.ranks, f"the end of {purpose}", fault and described(fault))
        for theirs in filter(None, said.values()):
            raise fault or revived(theirs)

    def forwarding(self, purpose: str, service: Any = None) -> AbstractContextManager[Any]:
        """Yield the first rank's gateway, or some other service of that rank's."""
        return forwarded(self.ranks, service or self._gateway, purpose)

    def ask(self, question: Callable[[Protocol], T]) -> T:
        """Call a function on the first rank's protocol, and return its result on every rank."""
        return self.decided(partial(self.tell, question))

    def tell(self, change: Callable[[Protocol], Any]) -> Any:
        """Call a function on the first rank's protocol. The other ranks do nothing."""
        if not self.first:
            return None
        with self.network.using() as protocol:
            return change(protocol)

    def connect(self, limit: float) -> None:
        """Wait for all neighbours. The limit stays the timeout, for the rest of the start."""
        # The first rank knows better who is late, and the others hear from it.
        self._ranks.timeout, self.timeout = self.timeout if self.first else FOREVER, limit
        with self.closing_on_error():
            call: Any = self.tell(lambda it: it.connect(limit))
            self.decided(lambda: self.network.run(call), "the start")
            with agreeing(self, "the start"):
                pass
        self.lineage = f"{self._job.lineage_prefix}-{self.salt[:12]}"

    def expect(
        self,
        purpose: str,
        inboxes: TensorsByNode,
        key: Any = None,
        gateway: Any = None,
        *,
        held: bool = False,
    ) -> Transfer:
        """Start a transfer. If it is ``held``, its senders send only once this has been called."""
        self._require_open()
        epoch = None if key is None else self._epoch  # Collectives have no key, and no epoch.
        transfer = _Transfer(purpose, self.tag(purpose, key, epoch), inboxes)
        transfer.gateway = gateway or self._gateway
        transfer.shared = self.several and not gateway
        transfer.held = held or (self.senders_change and key is not None)
        if transfer.gateway and transfer.held:
            transfer.gateway.expect(transfer.tag, list(inboxes))
        return transfer

    def send(self, transfer: Transfer, outboxes: TensorsByNode) -> Transfer:
        """Add the sends. If the first rank has to pass on what arrives, a thread does that."""
        assert isinstance(transfer, _Transfer)
        if transfer.gateway:
            staged = {id(it): on_host(it) for it in outboxes.values()}
            payloads = payloads_of({site: staged[id(it)] for site, it in outboxes.items()})
            transfer.gateway.post(transfer.tag, payloads, transfer.held)
        transfer.wait = partial(self._receive, transfer)
        if transfer.shared:
            self._sharing = [it for it in self._sharing if not it.done()]
            self._sharing.append(future := in_thread(transfer.wait))
            transfer.wait = future.result
        return transfer

    def finish(self, transfer: Transfer) -> None:
        """Wait for a transfer, whose inboxes then leave out any sender that has dropped out."""
        assert isinstance(transfer, _Transfer)
        arrived, filled = transfer.wait(), {}
        del transfer.wait  # It refers to the transfer, which would outlive its use.
        for site, parts in arrived.items():
            pairs = zip(transfer.inboxes[site], parts, strict=True)
            filled[site] = [part if it.is_meta else it.copy_(part) for it, part in pairs]
        transfer.inboxes = filled

    def inbox(self, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
        """Return a tensor without memory, which is replaced by the one that arrives."""
        return torch.empty(shape, dtype=dtype, device="meta")

    def links(self) -> dict[int, LinkStats]:
        """Return what the first rank has measured of each link."""
        found = self.network.measured() if self.first else {}
        return {site: LinkStats(trip / 2, 8 * rate) for site, (trip, rate) in found.items()}

    def publish(self, subject: str, note: Sequence[float]) -> None:
        """Leave the first rank's numbers in this site's record."""
        self.ask(lambda it: it.state.publish(notes=it.state.own.notes | {subject: tuple(note)}))

    def published(self, subject: str) -> Sequence[float]:
        """Return what any reachable site has left on a subject, or nothing."""

        def find(protocol: Protocol) -> Sequence[float]:
            view = protocol.state.directory.view
            notes = (view.records[site].notes for site in view.reachable)
            return next((it[subject] for it in notes if subject in it), ())

        return self.ask(find)

    def stepping(self, t: int | None) -> None:
        """Note which round's step is under way, for neighbours that have run out of batches."""
        if not self.elastic:
            self.tell(lambda it: it.collectives.stepping(None if t is None else (self._epoch, t)))

    def held_up(self) -> int:
        """On the first rank, return the latest round whose step a neighbour has begun."""
        return self.tell(lambda it: it.collectives.held_up(self._epoch + self._loaded))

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
        wait(self._sharing, self.timeout)
        self._closed = True
        try:
            if self.first:
                self.network.leave(self.timeout)
        finally:
            super().close()

    def _use_roster(self, roster: Roster) -> None:
        overlay = Overlay(len(roster.addresses), roster.links)
        self.roster, self.size = roster, overlay.n
        self.tree, self.neighbours = Tree(overlay.tree), overlay.neighbours[self.rank]

    def _require_open(self) -> None:
        if self._closed:
            raise ValueError(
                f"{self.kind.title()} {self.rank} has been closed; do this before close()."
            )

    def _receive(self, transfer: _Transfer) -> TensorsByNode:
        """Return what each sender that is still there has sent."""
        purpose, tag, inboxes = transfer.purpose, transfer.tag, transfer.inboxes

        def fetch() -> Any:
            return transfer.gateway.fetch(tag, list(inboxes), purpose)

        payloads = self.decided(fetch, f"{purpose} ({tag})") if transfer.shared else fetch()
        return {
            site: received(it, forms_of(inboxes[site]), purpose, self.kind, site)
            for site, it in payloads.items()
        }
