"""Point-to-point transfers. Every wait has a timeout, and every error names a rank."""

import json
import threading
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from time import monotonic
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.distributed_c10d import _get_process_group_store

from eigengossip.core.tensors import CPU, empty
from eigengossip.runtime.errors import PeerError
from eigengossip.runtime.protocol.collectives import peer_error
from eigengossip.runtime.termination import Termination

T = TypeVar("T")
#: For how long a node that has failed, or whose process ends, waits for what is under way.
PARTING_SECONDS = 10.0
#: Contiguous tensors on `Peers.device`, for or from each of some ranks.
TensorsByNode: TypeAlias = Mapping[int, Sequence[Tensor]]
#: The type and the shape of each of some tensors.
Forms: TypeAlias = Sequence[tuple[torch.dtype, Sequence[int]]]


class LinkStats(NamedTuple):
    """Estimates for the link to a neighbour: one-way seconds, and bit/s.

    The latency is half a round trip at the start. The rate is the best of the latest messages, each
    timed until its receipt, less a round trip. It is NaN at first, and low if messages are small.
    """

    latency: float
    rate: float


@dataclass(frozen=True)
class Tree:
    """A spanning tree of the nodes, as the parent of each but the root."""

    parents: dict[int, int]

    @classmethod
    def binomial(cls, n: int) -> "Tree":
        """Return the tree in which the nodes that have a value double at each step."""
        return cls({node: node - 2 ** (node.bit_length() - 1) for node in range(1, n)})

    def above(self, node: int) -> list[int]:
        """Return a node's parent in a list, which is empty for the root."""
        return [self.parents[node]] if node in self.parents else []

    def children(self, node: int) -> list[int]:
        """Return the nodes whose parent it is."""
        return sorted(child for child, parent in self.parents.items() if parent == node)

    def below(self, node: int) -> list[int]:
        """Return a node and all its descendants."""
        return [node, *(each for child in self.children(node) for each in self.below(child))]


class Transfer:
    """Sends and receives that are awaited together. `Peers.expect` starts one.

    Attributes
    ----------
    purpose
        What it is for, in words for error messages.
    works, faults
        For each rank, the operations that are under way, and the error if one could not start.
    """

    def __init__(self, purpose: str, tag: int, inboxes: TensorsByNode) -> None:
        self.purpose, self.tag, self.inboxes = purpose, tag, inboxes
        self.outboxes: TensorsByNode = {}
        self.works: dict[int, list[dist.Work]] = defaultdict(list)
        self.faults: dict[int, Exception] = {}


class Peers:
    """The ranks of a process group, as seen from one of them. Each is a node.

    Attributes
    ----------
    device
        Where tensors must be to travel: Gloo sends from the host, and NCCL from a GPU.
    lost
        The nodes that this one goes on without, which only those of an elastic job do.
    salt
        Goes into each tag, to keep transfers apart from those of other users of the group.
    tree
        The tree along which node 0 broadcasts.
    """

    #: What messages call a node.
    kind = "rank"
    #: Whether every node can send to every other, and whether nodes may come, go and lag.
    all_connected, elastic = True, False
    #: The ranks of this node if it is a site, and whether this is the first of those.
    local: "Peers | None" = None
    first = True
    #: The nodes to which it can send, unless all are connected.
    neighbours: Sequence[int] = ()
    step_under_way: int | None = None
    backend, device, timeout, salt = "gloo", CPU, 0.0, ""

    def __init__(self, group: Any, device: torch.device, timeout: float) -> None:
        ranks: Any = group or dist.group.WORLD
        self.group, self.rank, self.size = ranks, ranks.rank(), ranks.size()
        self.tree, self.timeout, self.lost = Tree.binomial(self.size), timeout, set[int]()
        backends, on_gpu = dist.get_backend_config(group), device.type == "cuda"
        if "nccl" in backends and (on_gpu or "gloo" not in backends):
            self.backend, self.device = "nccl", device if on_gpu else torch.device("cuda")

    @property
    def others(self) -> list[int]:
        """The other ranks that are not known to be lost."""
        return [rank for rank in range(self.size) if rank != self.rank and rank not in self.lost]

    @property
    def leads(self) -> bool:
        """Whether this is the lowest rank that is left."""
        return all(rank > self.rank for rank in self.others)

    def tag(self, *keys: Any) -> int:
        """Return the tag for these keys. Gloo aborts if messages of unequal sizes share one."""
        return zlib.crc32(repr((self.salt, keys)).encode()) >> 1

    def expect(
        self,
        purpose: str,
        inboxes: TensorsByNode,
        key: Any = None,
        gateway: Any = None,
        *,
        held: bool = False,
    ) -> Transfer:
        """Start a transfer with its receives. It matches those of the same purpose and key.

        A Gloo sender holds its data until it hears of the receive. So receives go out before the
        sends that they would queue behind, and the earlier they do, the less latency is paid.
        The last two arguments are for sites.
        """
        transfer = Transfer(purpose, self.tag(purpose, key), inboxes)
        if self.backend == "gloo":
            self._post(transfer, inboxes, sending=False)
        return transfer

    def send(self, transfer: Transfer, outboxes: TensorsByNode) -> Transfer:
        """Add the sends to a transfer. Their tensors must not change until it is finished."""
        transfer.outboxes = outboxes
        if self.backend == "gloo":
            self._post(transfer, outboxes, sending=True)
        # Outside one batch, NCCL's sends would wait for each other. It refuses an empty one.
        elif batch := [
            dist.P2POp(operation, as_bytes(tensor), group=self.group, group_peer=rank)
            for operation, by_rank in ((dist.irecv, transfer.inboxes), (dist.isend, outboxes))
            for rank, tensors in by_rank.items()
            for tensor in tensors
            if tensor.numel()
        ]:
            transfer.works[batch[0].group_peer] = dist.batch_isend_irecv(batch)
        return transfer

    def finish(self, transfer: Transfer) -> None:
        """Wait for a transfer, or raise `PeerError`."""
        deadline = monotonic() + self.timeout
        for rank, error in transfer.faults.items():
            raise self.fault(transfer, [rank], late=False) from error
        for rank, works in transfer.works.items():
            try:
                for work in works:  # To PyTorch, a timeout of 0 ms means none at all.
                    work.wait(timedelta(seconds=max(deadline - monotonic(), 0) + 0.002))
            except RuntimeError as error:
                batch = sorted({*transfer.inboxes, *transfer.outboxes})
                suspects = [rank] if self.backend == "gloo" else batch
                raise self.fault(transfer, suspects, late=monotonic() >= deadline) from error

    def inbox(self, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
        """Return a tensor to `expect` a message in. The transfer's ``inboxes`` then hold that."""
        return empty(shape, dtype, self.device)

    def forwarding(self, purpose: str, service: Any = None) -> AbstractContextManager[Any]:
        """Yield a service of this node's first rank, which any of its ranks can call."""
        return nullcontext(service)

    def raise_on_all(self, fault: Exception | None, purpose: str) -> None:
        """Raise an error that any rank of this node has had."""
        if fault:
            raise fault

    def links(self) -> dict[int, LinkStats]:
        """Return what has been measured of the links to other nodes."""
        return {}

    def publish(self, subject: str, note: Sequence[float]) -> None:
        """Leave a few numbers for other nodes to read, without waiting for them."""
        with suppress(RuntimeError):  # If the store's host has died, a transfer will say so.
            store = _get_process_group_store(self.group)
            store.set(f"eigengossip/{self.salt}/{subject}", json.dumps(note))

    def published(self, subject: str) -> Sequence[float]:
        """Return what a node has last left on a subject, or nothing."""
        with suppress(RuntimeError):
            store, key = _get_process_group_store(self.group), f"eigengossip/{self.salt}/{subject}"
            return json.loads(store.get(key)) if store.check([key]) else ()
        return ()

    def decided(self, decide: Callable[[], T], purpose: str = "") -> T:
        """Return what a function gives. Where a node has several ranks, its first decides."""
        return decide()

    def stepping(self, t: int | None) -> None:
        """Note which round's step is under way, if one is."""
        self.step_under_way = t

    @cached_property
    def on_close(self) -> list[Callable[[], None]]:
        """What `close` is to call."""
        return []

    @cached_property
    def termination(self) -> Termination:
        """What SIGTERM has asked of this rank."""
        self.on_close.append((termination := Termination()).close)
        return termination

    def close(self) -> None:
        """Close its own connections. A process group is the user's, and stays open."""
        while self.on_close:
            self.on_close.pop()()

    @contextmanager
    def collective(self, purpose: str) -> Iterator["Peers"]:
        """Yield the nodes among which collectives run. Here those are always all."""
        yield self

    @contextmanager
    def closing_on_error(self) -> Iterator[None]:
        """Close if a block fails, so that no neighbour waits for this node in vain."""
        try:
            yield
        except BaseException:
            self.timeout = min(self.timeout, PARTING_SECONDS)
            self.close()
            raise

    def swap(self, purpose: str, outboxes: TensorsByNode, inboxes: TensorsByNode) -> None:
        """Send, receive and wait."""
        if outboxes or inboxes:
            self.finish(self.send(self.expect(purpose, inboxes), outboxes))

    def fault(self, transfer: Transfer, ranks: list[int], *, late: bool) -> PeerError:
        """Return the error that blames some ranks for a transfer."""
        return peer_error(self.kind, self.rank, ranks, transfer.purpose, self.timeout * late)

    def start(self, tensor: Tensor, rank: int, tag: int, *, sending: bool) -> dist.Work:
        """Start one operation on Gloo. It raises RuntimeError if the connection has closed."""
        return (self.group.send if sending else self.group.recv)([as_bytes(tensor)], rank, tag)

    def _post(self, transfer: Transfer, by_rank: TensorsByNode, *, sending: bool) -> None:
        for rank, tensors in by_rank.items():
            try:
                for tensor in filter(torch.numel, tensors):
                    work = self.start(tensor, rank, transfer.tag, sending=sending)
                    transfer.works[rank].append(work)
            except RuntimeError as error:  # It is no fault unless the transfer is awaited.
                transfer.faults[rank] = error


class Alone(Peers):
    """The one rank of a site that has no others, and needs no process group."""

    def __init__(self, group: Any = None) -> None:
        self.group, self.rank, self.size, self.tree, self.lost = group, 0, 1, Tree({}), set()


def in_thread(function: Callable[[], T]) -> Future[T]:
    """Call a function in a new thread, on the caller's GPU. A thread would begin on the first."""
    outcome = Future[T]()
    gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None

    def run() -> None:
        try:
            if gpu is not None:
                torch.cuda.set_device(gpu)
            with torch.no_grad():
                outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome


def forms_of(tensors: Sequence[Tensor]) -> Forms:
    """Return the types and shapes of some tensors, as a value that can be hashed."""
    return tuple((tensor.dtype, tensor.shape) for tensor in tensors)


def as_bytes(tensor: Tensor) -> Tensor:
    """Return a flat view of a contiguous tensor's memory."""
    return tensor.view(-1).view(torch.uint8)
