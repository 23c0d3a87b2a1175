"""The transfers of one rank's rounds. Receives are posted ahead, which saves Gloo a round trip."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache, partial
from math import prod
from time import perf_counter
from typing import Any, TypeVar

import torch
from torch import Tensor

from eigengossip.algorithms.layout import Layout
from eigengossip.algorithms.traffic import Route, Traffic
from eigengossip.runtime.errors import PeerError
from eigengossip.runtime.transport.peers import (
    PARTING_SECONDS,
    Forms,
    Peers,
    TensorsByNode,
    Transfer,
    forms_of,
    in_thread,
)

T = TypeVar("T")


@dataclass
class Slot:
    """One of a round's messages, or a chunk of it. It may be sent while later rounds run.

    Attributes
    ----------
    turn, route
        The round's matrix if it has one, and this rank's part in that.
    idle, own, background
        Whether nothing is sent, whether the site's other ranks have other messages, and whether the
        training thread goes on meanwhile.
    early
        Whether its receive is worth posting before its round.
    gateway
        Through which this rank reaches other sites, if it has a message of its own.
    uncounted
        If it is sent ahead of its round, its bytes, which are counted once it is used.
    second_step
        What an all-reduce does between its start and its end: average a slice, and send that.
    layout
        The tensors in a chunk's columns.
    """

    round: int
    turn: int | None
    route: Route
    fragment: int | None
    message: int
    idle: bool
    own: bool = False
    background: bool = False
    chunk: int = 0
    early: bool = False
    transfers: int = 0
    gateway: Any = None
    uncounted: list[int] | None = None
    second_step: list[Callable[[], None]] = field(default_factory=list)
    layout: Layout = field(default_factory=Layout)

    @property
    def name(self) -> str:
        """What messages call it."""
        return f"round {self.round}" + (f", message {self.message}" if self.message else "")

    @property
    def key(self) -> tuple[int, int]:
        """What it has in common with the same message of other rounds."""
        return self.fragment or 0, self.message

    def of_chunk(self, number: int | None, layout: Layout, *, first: bool) -> "Slot":
        """Return the slot of a chunk, which may be among the ``first`` to be under way."""
        early, idle = first and not (self.own or self.background), self.idle or number is None
        return replace(
            self, chunk=number or 0, idle=idle, early=early, second_step=[], layout=layout
        )

    def run_second_step(self) -> None:
        """Take the second step of an all-reduce, if that is still due."""
        while self.second_step:
            self.second_step.pop()()


class Messenger:
    """Posts what the `Traffic` says that this rank sends and receives.

    Attributes
    ----------
    round, turn, route
        The number of the round that is under way, or is next, its matrix if it has one, and this
        rank's part in that.
    sent, waited
        The bytes of all its messages, and the seconds for which it has waited for transfers.
    early
        Gives the correction that has been sent ahead for this round, if one has.
    shard
        If its chunks go to the rank of its own number at other sites, that number.
    """

    shard = 0

    def __init__(self, peers: Peers, traffic: Traffic) -> None:
        self.peers, self.sent, self.waited, self.round = peers, 0, 0.0, 0
        self._spare: dict[Forms, list[list[Tensor]]] = defaultdict(list)  # inboxes to reuse
        self._usual: dict[int | None, dict[tuple[int, int], Forms]] = defaultdict(dict)
        self._expected: dict[tuple[int, int, int, Forms], Transfer] = {}  # by round, message, chunk
        self._regular = True  # Whether every receive that was posted ahead has been used.
        self._under_way: set[Transfer] = set()  # the first of each exchange that holds inboxes
        self._waits: dict[int, Callable[[], object]] = {}
        self._latest: Future[Any] | None = None  # of those in the background
        self.early: Callable[[], Tensor] | None = None
        self.failed = False  # Whether a wait has raised.
        self._route(traffic)

    @property
    def idle(self) -> bool:
        """Whether this rank has no neighbour in this round."""
        return not (self.route.senders or self.route.receivers)

    @property
    def busy(self) -> bool:
        """Whether an exchange is under way in the background."""
        return bool(self._latest and not self._latest.done())

    @property
    def starting(self) -> int | None:
        """The fragment whose exchange starts in this round, if there is one."""
        return self.traffic.timing.starting(self.round)

    def arrived(self, fragment: int) -> bool:
        """Return whether a fragment's delayed exchange takes effect by this round."""
        return self.traffic.timing.arrived(fragment, self.round)

    def begin(self) -> None:
        """Decide what this round does. In step with the others, its number says so."""

    def next_message(self, *, own: bool, background: bool) -> Slot:
        """Return the slot of the round's next message."""
        self._count += 1
        place = self.round, self.turn, self.route, self.starting, self._count - 1
        return Slot(*place, self.idle, own, background)

    @contextmanager
    def with_gateway(self, slot: Slot) -> Iterator[None]:
        """Give a message its gateway, for as long as it is under way."""
        forwarding = self.peers.forwarding(slot.name) if slot.own else nullcontext()
        with forwarding as slot.gateway:
            yield

    def concluded(self, slot: Slot) -> None:
        """Note that all chunks of a message have been exchanged."""

    def expect(self, slot: Slot, like: Sequence[Tensor]) -> Transfer:
        """Return a chunk's next transfer, which receives such tensors from each sender."""
        forms, transfer = forms_of(like), None
        if first := slot.early and not slot.transfers:
            self._usual[slot.fragment][slot.message, slot.chunk] = forms
            transfer = self._expected.pop((slot.round, slot.message, slot.chunk, forms), None)
        transfer = transfer or self._receive(slot, forms)
        if first and not (slot.message or slot.chunk):
            self._under_way.add(transfer)
        slot.transfers += 1
        return transfer

    def expect_in(self, slot: Slot, inboxes: TensorsByNode, forms: Forms | None = None) -> Transfer:
        """Return a transfer of a chunk into given inboxes."""
        key = slot.message, slot.chunk, slot.transfers, self.shard, forms
        # Where no message comes back, nothing else keeps a sender from running far ahead.
        held = bool(slot.chunk) and not self.traffic.gossip.symmetric
        return self.peers.expect(f"round {slot.round}", inboxes, key, slot.gateway, held=held)

    def send(self, slot: Slot, transfer: Transfer, outboxes: TensorsByNode) -> Transfer:
        """Add the sends to a transfer, and count them."""
        self.count(slot, outboxes)
        return self.peers.send(transfer, outboxes)

    def finish(self, slot: Slot, transfer: Transfer, device: torch.device) -> TensorsByNode:
        """Wait for a transfer, and return what each sender has sent."""
        with self.waiting(slot):
            self.peers.finish(transfer)
        self._under_way.discard(transfer)
        return {rank: [part.to(device) for part in own] for rank, own in transfer.inboxes.items()}

    @contextmanager
    def received(
        self, slot: Slot, transfer: Transfer, device: torch.device
    ) -> Iterator[TensorsByNode]:
        """Yield what `finish` returns, and then reuse the inboxes. New memory is slow to fill."""
        yield self.finish(slot, transfer, device)
        for inbox in transfer.inboxes.values() if self.peers.all_connected else ():
            self._spare[forms_of(inbox)].append(list(inbox))

    def waiting(self, slot: Slot) -> AbstractContextManager[None]:
        """Count a block's time as a wait, if it holds the training up."""
        return self._timed(counts=not slot.background)

    def tracked(self, transfer: Transfer, outboxes: TensorsByNode) -> Callable[[], Transfer]:
        """Add the sends to a transfer that is no part of an exchange, and return its wait."""
        self.peers.send(transfer, outboxes)

        def finish() -> Transfer:
            with self._timed(counts=True):
                self.peers.finish(transfer)
            return transfer

        return self.awaited(finish)

    def in_background(self, work: Callable[[], T], device: torch.device) -> Callable[[], T]:
        """Do some work after any earlier, in a thread and on a stream, and return its wait."""
        earlier, side = self._latest, None
        if device.type == "cuda":
            side = _side_stream(device)
            side.wait_stream(torch.cuda.current_stream(device))

        def run() -> T:
            nonlocal earlier
            if earlier and (error := earlier.exception()):
                raise error
            earlier = None
            with torch.cuda.stream(side) if side else nullcontext():
                result = work()
            if side:
                side.synchronize()
            return result

        self._latest = in_thread(run)
        return self.awaited(self._timed(counts=True)(self._latest.result))

    def awaited(self, finish: Callable[[], T]) -> Callable[[], T]:
        """Return a wait that happens once, even if it fails, and at the latest in `settle`."""
        outcome, calls = Future[T](), [finish]

        def once() -> T:
            if calls:
                try:
                    outcome.set_result(calls[0]())
                except Exception as error:
                    outcome.set_exception(error)
                    self.failed = True
                calls.clear()
                self._waits.pop(id(outcome), None)
            return outcome.result()

        self._waits[id(outcome)] = once
        return once

    def count(self, slot: Slot, outboxes: TensorsByNode) -> None:
        """Add a chunk's messages to `sent`, if they come from this rank."""
        if slot.own or self.peers.first:
            size = sum(part.nbytes for parts in outboxes.values() for part in parts)
            if slot.uncounted is None:
                self.sent += size
            else:
                slot.uncounted.append(size)

    def advance(self) -> None:
        """Enter the next round, and post the receives for messages like the earlier ones."""
        self._enter(t := self.round + 1)
        for missed in [key for key in self._expected if key[0] < t]:
            self._regular &= not self._expected.pop(missed).inboxes
        timing, opened = self.traffic.timing, 0
        while self._regular and (
            usual := self._usual.get(timing.starting(t := timing.next_start(t)))
        ):
            size = sum(kind.itemsize * prod(it) for own in usual.values() for kind, it in own)
            if opened >= self.traffic.inboxes(size, len(self._under_way)):
                break
            turn = self.traffic.turn(t)
            for (message, chunk), forms in usual.items():
                if (key := (t, message, chunk, forms)) not in self._expected:
                    slot = Slot(t, turn, self._routes(turn), None, message, False, chunk=chunk)
                    self._expected[key] = self._receive(slot, forms)
            t, opened = t + 1, opened + 1

    def restart(self, rounds: int, sent: int) -> None:
        """Take up a saved position."""
        self._enter(rounds)
        self.sent, self._expected, self.early, self._latest = sent, {}, None, None
        self._under_way.clear()
        self._spare.clear()

    def settle(self) -> None:
        """Let all that is under way arrive. To abandon a message would block its connection."""
        for finish in list(self._waits.values()):
            finish()

    def leave(self) -> None:
        """Disconnect, in a process that is ending or has dropped its optimiser."""
        self.peers.timeout = min(self.peers.timeout, PARTING_SECONDS)
        self._await_background()
        if not self.busy:
            with suppress(PeerError):
                self.settle()
        self.restart(self.round, self.sent)  # Posted receives hold on to Gloo's connections.
        self.peers.close()

    def _await_background(self) -> None:
        wait(filter(None, [self._latest]), PARTING_SECONDS)

    @contextmanager
    def _timed(self, *, counts: bool) -> Iterator[None]:
        start = perf_counter()
        try:
            yield
        except Exception:
            self.failed = True
            raise
        finally:
            if counts:
                self.waited += perf_counter() - start

    def _route(self, traffic: Traffic) -> None:
        self.traffic, turns = traffic, (traffic.gossip.schedule.period or 2) + 1
        self._routes = lru_cache(turns)(partial(traffic.route, node=self.peers.rank))
        self._enter(self.round)

    def _enter(self, t: int) -> None:
        self.round, self.turn, self._count = t, self.traffic.turn(t), 0
        self.route = self._routes(self.turn)

    def _receive(self, slot: Slot, forms: Forms) -> Transfer:
        peers, spare = self.peers, self._spare[forms]
        inboxes = {
            rank: spare.pop() if spare else [peers.inbox(*form) for form in forms]
            for rank in slot.route.senders
        }
        # Gloo needs another tag for another size. But the slices of an all-reduce differ by rank.
        sized = peers.all_connected and not self.traffic.reduces
        return self.expect_in(slot, inboxes, forms if sized else None)


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the same one each time, as PyTorch keeps free memory apart for each."""
    return torch.cuda.Stream(device)
