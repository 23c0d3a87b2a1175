"""The transfers of one rank's rounds, into inboxes that are reused and are opened early."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from time import perf_counter
from typing import TypeAlias, TypeVar

import torch
from torch import Tensor

from eigengossip.algorithms.traffic import Traffic
from eigengossip.core.tensors import zeros
from eigengossip.runtime.errors import PeerError
from eigengossip.runtime.transport.peers import PARTING_SECONDS, Parcels, Peers, Transfer

Forms: TypeAlias = tuple[tuple[torch.Size, torch.dtype], ...]
T = TypeVar("T")


class Messenger:
    """Posts what the `Traffic` says that this rank sends and receives.

    Attributes
    ----------
    round, turn, route
        The number of the round that is under way, or is next, its matrix if it has one, and this
        rank's part in that.
    sent, waited
        The bytes of all its messages, and the seconds for which it has waited for transfers.
    """

    def __init__(self, peers: Peers, traffic: Traffic) -> None:
        self.peers, self.traffic, self.sent, self.waited = peers, traffic, 0, 0.0
        turns = (traffic.gossip.schedule.period or 2) + 1
        self._routes = lru_cache(turns)(partial(traffic.route, node=peers.rank))
        self._spare: dict[Forms, list[list[Tensor]]] = defaultdict(list)
        self._usual: dict[int | None, Forms] = {}  # of the first transfer for each fragment
        self._expected: dict[tuple[int, Forms], Transfer] = {}  # by round
        self._regular = True  # Whether every inbox that was opened early has been used.
        self._waits: dict[int, Callable[[], object]] = {}
        self._count = 0  # of this round's transfers
        self._under_way = 0  # transfers that hold inboxes
        self.failed = False  # Whether a wait has raised.
        self._enter(0)

    @property
    def idle(self) -> bool:
        """Whether this rank has no neighbour in this round."""
        return not (self.route.senders or self.route.receivers)

    @property
    def starting(self) -> int | None:
        """The fragment whose exchange starts in this round, if there is one."""
        return self.traffic.timing.starting(self.round)

    def arrived(self, fragment: int) -> bool:
        """Return whether a fragment's delayed exchange takes effect by this round."""
        return self.traffic.timing.arrived(fragment, self.round)

    def begin(self) -> None:
        """Decide what this round does. In step with the others, its number says so."""

    def expect(self, like: Sequence[Tensor]) -> Transfer:
        """Return the round's next transfer, which receives such tensors from each sender."""
        forms, count = _forms(like), self._count
        self._count, self._under_way = count + 1, self._under_way + 1
        if count == 0:
            self._usual[self.starting] = forms
            if waiting := self._expected.pop((self.round, forms), None):
                return waiting
        return self._receive(self.round, count, forms)

    def start(self, outboxes: Parcels, like: Sequence[Tensor]) -> Callable[[], Transfer]:
        """Start the round's next transfer, and return what waits for it."""
        return self.tracked(self.expect(like), outboxes)

    def tracked(self, transfer: Transfer, outboxes: Parcels) -> Callable[[], Transfer]:
        """Add the sends to a transfer, and return what waits for it."""
        self.peers.send(transfer, outboxes)

        def wait() -> Transfer:
            self.peers.finish(transfer)
            return transfer

        return self.awaited(wait)

    def awaited(self, wait: Callable[[], T]) -> Callable[[], T]:
        """Return a wait that happens once, even if it fails, and at the latest in `settle`."""
        outcome = Future[T]()

        def once() -> T:
            if not outcome.done():
                start = perf_counter()
                try:
                    outcome.set_result(wait())
                except Exception as error:
                    outcome.set_exception(error)
                    self.failed = True
                self.waited += perf_counter() - start
                del self._waits[id(outcome)]
            return outcome.result()

        self._waits[id(outcome)] = once
        return once

    @contextmanager
    def opened(self, transfer: Transfer, device: torch.device) -> Iterator[dict[int, list[Tensor]]]:
        """Yield what each sender has sent. Its inbox is reused afterwards."""
        yield {rank: [part.to(device) for part in own] for rank, own in transfer.inboxes.items()}
        self.recycle(transfer)

    def recycle(self, transfer: Transfer) -> None:
        """Keep a finished transfer's inboxes."""
        self._under_way -= 1
        for inbox in transfer.inboxes.values():
            self._spare[_forms(inbox)].append(list(inbox))

    def count(self, outboxes: Parcels) -> None:
        """Add messages to `sent`."""
        self.sent += sum(map(self.peers.own_bytes, outboxes.values()))

    def advance(self) -> None:
        """Enter the next round, and be ready for messages like those that have come before."""
        self._enter(t := self.round + 1)
        for missed in [key for key in self._expected if key[0] < t]:
            self._regular &= not self._expected.pop(missed).inboxes
        timing, opened = self.traffic.timing, 0
        while self._regular and (
            forms := self._usual.get(timing.starting(t := self.traffic.next_exchange(t)))
        ):
            size = sum(shape.numel() * dtype.itemsize for shape, dtype in forms)
            if opened >= self.traffic.inboxes(size, self._under_way):
                break
            if (t, forms) not in self._expected:
                self._expected[t, forms] = self._receive(t, 0, forms)
            t, opened = t + 1, opened + 1

    def restart(self, rounds: int, sent: int) -> None:
        """Take up a saved position."""
        self._enter(rounds)
        self.sent, self._expected, self._under_way = sent, {}, 0
        self._spare.clear()

    def settle(self) -> None:
        """Let all that is under way arrive. To abandon a message would block its connection."""
        for wait in list(self._waits.values()):
            wait()

    def leave(self) -> None:
        """Disconnect, in a process that is ending or has dropped its optimiser."""
        self.peers.timeout = min(self.peers.timeout, PARTING_SECONDS)
        with suppress(PeerError):
            self.settle()
        self.restart(self.round, self.sent)  # Open inboxes hold on to Gloo's connections.
        self.peers.close()

    def _enter(self, t: int) -> None:
        self.round, self.turn, self._count = t, self.traffic.turn(t), 0
        self.route = self._routes(self.turn)

    def _receive(self, t: int, count: int, forms: Forms) -> Transfer:
        peers, spare = self.peers, self._spare[forms]
        inboxes = {
            rank: spare.pop() if spare else [zeros(*form, peers.device) for form in forms]
            for rank in self._routes(self.traffic.turn(t)).senders
        }
        # Gloo needs another tag for another size. But slices, and a site's shards, differ by rank.
        sized = peers.all_connected and not self.traffic.reduces
        return peers.expect(f"round {t}", inboxes, (count, forms if sized else None))


def _forms(tensors: Sequence[Tensor]) -> Forms:
    return tuple((tensor.shape, tensor.dtype) for tensor in tensors)
