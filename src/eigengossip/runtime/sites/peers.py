"""The neighbouring sites, as seen from one rank of a site."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import nullcontext
from typing import Any, NamedTuple, TypeVar

import msgspec
import torch
from torch import Tensor

from eigengossip.runtime.errors import PeerError
from eigengossip.runtime.network.payloads import Payload
from eigengossip.runtime.network.thread import NetworkThread
from eigengossip.runtime.protocol.machine import Protocol
from eigengossip.runtime.protocol.state import Job
from eigengossip.runtime.sites.inboxes import Inboxes, payload_of
from eigengossip.runtime.transport.collectives import share
from eigengossip.runtime.transport.peers import (
    LinkStats,
    Parcels,
    Peers,
    Transfer,
    as_bytes,
    in_thread,
)
from eigengossip.runtime.transport.tree import Tree

T = TypeVar("T")
_ERRORS = {kind.__name__: kind for kind in (PeerError, ValueError, FloatingPointError, OSError)}


class _Transfer(Transfer):
    """Its inboxes are on the host, and ``targets`` are those that it was given."""

    targets: Parcels
    wait: Callable[[], Any]
    absent: set[int]
    held: bool


class _Part(NamedTuple):
    """One rank's part of a transfer: what it sends, and the sizes of what it expects."""

    sent: dict[int, Payload]
    expected: dict[int, list[int]]


class SitePeers(Peers):
    """Transfers between sites, which raise `PeerError` if a site is lost.

    All of a site's ranks make the same calls. They pass the same message, and the first sends it.
    If `sharded`, each has a message of its own instead, for the rank of its number.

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
        inboxes: Inboxes,
        device: torch.device,
    ) -> None:
        self.kind, self.rank, self.size = job.kind, job.site, job.layout.n
        self.tree, self.neighbours = Tree(job.layout.tree), job.layout.neighbours[job.site]
        self.backend, self.device, self.timeout, self.salt = "gloo", device, job.timeout, ""
        self.local = self.replicas = ranks if job.kind == "site" else None
        self.group, self.lost, self.lineage = ranks.group, set(), ""
        self._ranks, self._network, self._inboxes = ranks, network, inboxes
        self._epoch, self._loaded = 0, True
        self._carried, self._closed = list[Future[None]](), False

    @property
    def first(self) -> bool:
        """Whether this is the first rank of its site."""
        return self._network is not None

    @property
    def several(self) -> bool:
        """Whether the site has more ranks than one."""
        return bool(self.local and self.local.size > 1)

    @property
    def sharded(self) -> bool:
        """Whether each rank gossips its own shard, which needs sites of equally many ranks."""
        return self.several and self.replicas is None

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
        except tuple(_ERRORS.values()) as error:
            fault = error
        name = next((name for name, kind in _ERRORS.items() if isinstance(fault, kind)), None)
        found, name, text = share(self._ranks, purpose, [found, name, str(fault)])[0]
        if name:
            raise fault or _ERRORS[name](text)
        return found

    def ask(self, question: Callable[[Protocol], T]) -> T:
        """Return on every rank what a function makes of the protocol."""

        def decide() -> T:
            with self.network.using() as protocol:
                return question(protocol)

        return self.decided(decide)

    def connect(self, limit: float) -> None:
        """Wait for all neighbours."""
        self.decided(lambda: self.network.run(self.network.protocol.connect(limit)), "the start")

    def expect(self, purpose: str, inboxes: Parcels, key: Any = None) -> Transfer:
        """Start a transfer."""
        self._require_open()
        landings = {site: list(map(_on_host, own)) for site, own in inboxes.items()}
        epoch = None if key is None else self._epoch  # Collectives have no key, and no epoch.
        transfer = _Transfer(purpose, self.tag(purpose, key, epoch), landings)
        transfer.targets = inboxes
        if self.first and not self.elastic:
            self._inboxes.expect(transfer)
        transfer.held = self.senders_change and key is not None
        if self.first and transfer.held:
            with self.network.using() as protocol:
                protocol.collectives.expect(transfer.tag, inboxes)
        return transfer

    def send(self, transfer: Transfer, outboxes: Parcels) -> Transfer:
        """Add the sends. Where tensors must pass between ranks or devices, a thread does that."""
        assert isinstance(transfer, _Transfer)
        transfer.outboxes, side = outboxes, None
        if self.device.type == "cuda":
            side = torch.cuda.Stream(self.device)
            side.wait_stream(torch.cuda.current_stream(self.device))
        steps = self._carry(transfer, side)
        if not (side or self.several):
            next(steps)
            transfer.wait = lambda: list(steps)
            return transfer

        def carry() -> None:
            with torch.cuda.stream(side) if side else nullcontext():
                list(steps)

        self._carried = [*(it for it in self._carried if not it.done()), in_thread(carry)]
        transfer.wait = self._carried[-1].result
        return transfer

    def finish(self, transfer: Transfer) -> set[int]:  # type: ignore[override]
        """Wait for a transfer. In a meeting, return the senders that have dropped out."""
        assert isinstance(transfer, _Transfer)
        transfer.wait()
        transfer.wait = lambda: None  # It refers to the transfer, which would outlive its use.
        return transfer.absent

    def own_bytes(self, tensors: Sequence[Tensor]) -> int:
        """Return how many bytes of a message come from this rank."""
        return super().own_bytes(tensors) if self.first or self.sharded else 0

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

    def other_sizes(self, purpose: str, site: int) -> PeerError:
        """Return the error for a message that does not fit."""
        return PeerError(
            f"In {purpose}, {self.kind} {site} has sent tensors of other sizes than this one "
            "expects; check that both run the same program, and cast and tie their models alike.",
            [site],
        )

    def _require_open(self) -> None:
        if self._closed:
            raise ValueError(
                f"{self.kind.title()} {self.rank} has been closed; do this before close()."
            )

    def _carry(self, transfer: _Transfer, side: Any) -> Iterator[None]:
        """Carry a transfer out. It yields once all is on its way."""
        purpose, own = f"{transfer.purpose} ({transfer.tag})", _Part({}, {})
        if self.first or self.sharded:
            staged = {site: list(map(_staged, it)) for site, it in transfer.outboxes.items()}
            if side:
                side.synchronize()
            sizes = {site: [it.nbytes for it in inbox] for site, inbox in transfer.inboxes.items()}
            own = _Part({site: payload_of(it) for site, it in staged.items()}, sizes)
        parts = self._gathered(purpose, own) if self.sharded else [own]
        if self.first:
            with self.network.using() as protocol:
                parcels = {_tag(transfer, rank): part.sent for rank, part in enumerate(parts)}
                protocol.collectives.post(parcels, transfer.tag if transfer.held else None)
        yield
        arrived: list[dict[int, Payload]] = []

        def fetch() -> list[int]:
            arrived.extend(self._fetched(transfer, rank, it) for rank, it in enumerate(parts))
            return sorted(transfer.inboxes.keys() - arrived[0].keys())

        transfer.absent = set(self.decided(fetch, purpose))
        inboxes = {site: it for site, it in transfer.inboxes.items() if site not in transfer.absent}
        for site, inbox in inboxes.items() if self.first else ():
            for tensor, part in zip(inbox, arrived[0][site], strict=True):
                if part.ctypes.data != tensor.data_ptr():  # It came before it was expected.
                    as_bytes(tensor).copy_(torch.from_numpy(part))
        if self.several:
            self._hand_out(purpose, arrived, inboxes)
        for site, inbox in inboxes.items():
            for target, landed in zip(transfer.targets[site], inbox, strict=True):
                target.copy_(landed, non_blocking=True)  # which is nothing on a CPU
        if side:
            side.synchronize()

    def _fetched(self, transfer: Transfer, rank: int, part: _Part) -> dict[int, Payload]:
        tag, collectives = _tag(transfer, rank), self.network.protocol.collectives
        call = collectives.fetch(tag, part.sent, part.expected, transfer.purpose, self.timeout)
        arrived: Any = self.network.run(call)
        for site, payload in arrived.items():
            self._inboxes.read(site, tag)
            if list(map(len, payload)) != part.expected[site]:
                raise self.other_sizes(transfer.purpose, site)
        return arrived

    def _gathered(self, purpose: str, own: _Part) -> list[_Part]:
        """Return each rank's part on the first."""
        ranks, sizes = self._ranks, [(site, list(map(len, it))) for site, it in own.sent.items()]
        plans = share(ranks, purpose, [sizes, list(own.expected.items())])
        if not self.first:
            ranks.swap(purpose, {0: _flat(own.sent)}, {})
            return []
        parts = [own]
        for sizes, expected in list(plans.values())[1:]:
            empty = {
                site: (torch.empty(size, dtype=torch.uint8) for size in it) for site, it in sizes
            }
            parts.append(
                _Part({site: payload_of(it) for site, it in empty.items()}, dict(expected))
            )
        ranks.swap(purpose, {}, {rank: _flat(parts[rank].sent) for rank in ranks.others})
        return parts

    def _hand_out(self, purpose: str, arrived: list[dict[int, Payload]], inboxes: Parcels) -> None:
        ranks = self._ranks
        if self.first:
            ranks.swap(purpose, {k: _flat(arrived[k * self.sharded]) for k in ranks.others}, {})
        else:
            ranks.swap(purpose, {}, {0: [it for inbox in inboxes.values() for it in inbox]})


def _tag(transfer: Transfer, rank: int) -> int:
    """Return the tag of one rank's part."""
    return transfer.tag + (rank << 32)


def _flat(payloads: dict[int, Payload]) -> list[Tensor]:
    return [torch.from_numpy(part) for payload in payloads.values() for part in payload]


def _on_host(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_cpu else torch.empty_like(tensor, device="cpu", pin_memory=True)


def _staged(tensor: Tensor) -> Tensor:
    return _on_host(tensor).copy_(tensor, non_blocking=True)
