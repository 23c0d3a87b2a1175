"""Sites that come, go and lag: those with ``survive``, or with a time for ``every``."""

import typing
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
import torch
from torch import Tensor

from eigengossip.gossip.core import Gossip
from eigengossip.runtime.network.thread import NetworkThread
from eigengossip.runtime.protocol.events import Call, Task
from eigengossip.runtime.protocol.machine import Protocol
from eigengossip.runtime.protocol.messages import READY, Rates
from eigengossip.runtime.protocol.roster import Roster
from eigengossip.runtime.protocol.state import STALL_TIMEOUTS, Job
from eigengossip.runtime.protocol.version import ModelVersion
from eigengossip.runtime.sites.peers import FOREVER, SitePeers
from eigengossip.runtime.sites.tensors import payload_of, tensors_of
from eigengossip.runtime.transport import collectives
from eigengossip.runtime.transport.peers import Peers, TensorsByNode, Tree


class Replica(typing.Protocol):
    """What a site that joins takes from a neighbour."""

    def export(self) -> dict[str, Tensor]:
        """Return copies of the state, on the host of the first rank."""

    def health(self) -> tuple[bool, bool]:
        """Return whether the model is finite, and whether it has not blown up either."""

    def adopt(self, tensors: dict[str, Tensor], *, spoiled: bool) -> None:
        """Replace the model by another site's, whose values only the first rank has."""


class ElasticPeers(SitePeers):
    """The sites that are present. If one is lost, they repair the job and do not raise.

    Attributes
    ----------
    version
        The version of the site's model.
    moved
        Called when the round has jumped or the model has been replaced, with the round and whether
        the model has.
    regroup
        Called with the new gossip when a site has joined.
    settle, giving_up
        Called before any model is replaced, and before one that has been trained here is.
    heard
        The learning rates of the neighbour whose schedule is nearest the job's.
    running, leaving
        Whether the start is over, and whether the first rank has had SIGTERM.
    """

    elastic = True
    replica: Replica
    moved: Callable[[int, bool], None]
    regroup: Callable[[Gossip], None]
    settle: Callable[[], None]
    giving_up: Callable[[], None]

    def __init__(self, job: Job, ranks: Peers, network: NetworkThread | None) -> None:
        super().__init__(job, ranks, network)
        ranks.timeout, self.timeout = FOREVER, STALL_TIMEOUTS * job.timeout
        self.version, self._stage = job.untrained, 0
        self.heard: Rates | None = None
        self.running = self.leaving = self._trained = False

    def rendezvous(self, least: int = 1, timeout: float = 0.0, *, ready: bool = False) -> None:
        """Agree with the others on the model to start from, after one more stage of the start."""
        self._stage = READY if ready else self._stage % READY + 1
        self.call(lambda it: it.agree(self._stage, least, timeout))
        self.running = ready

    def outdates(self, saved: ModelVersion) -> bool:
        """Return whether a model that was taken at this start prevails over a saved one."""
        return self.ask(lambda it: it.membership.outdates(saved))

    def restore_roster(self, saved: Roster) -> None:
        """Take up a saved roster, if the job that this site was started for has grown into it."""
        if self.roster.digest in {saved.digest, *saved.earlier}:
            self.ask(lambda it: it.state.grow(saved))
            self._grow(self.ask(self._later_roster))

    def resume(self, loaded: ModelVersion | None) -> None:
        """Go on after all have had the chance to load a state, as this site may have done.

        In a running job they first stop together, or each would take back what the others hold.
        """
        self._trained = False
        if self.running:
            self.ask(lambda it: it.state.publish(stage=0))
            with self.collective("the loading of a state") as present:
                self.ask(lambda it: it.state.publish(running=False))
                collectives.share(present, "the loading of a state")
            self.running, self._stage = False, 1
        if loaded:
            self.ask(lambda it: it.membership.replace_model(loaded))
            self.version = loaded
        self.rendezvous()

    def stepped(self, rounds: int, rates: Rates) -> None:
        """Count a step's work, and send or take a model if that is due."""

        def call(protocol: Protocol) -> Call[None]:
            protocol.membership.advertise(rates=rates)
            protocol.membership.stepped(rounds)
            yield from protocol.membership.sync_models()

        self.version, self._trained = msgspec.structs.replace(self.version, rounds=rounds), True
        self.call(call)

    def skip_to(self, rounds: int) -> None:
        """Go on at a later round, with the same model."""
        self.ask(lambda it: it.membership.set_version(rounds=rounds))
        self._set_version(msgspec.structs.replace(self.version, rounds=rounds), replaced=False)

    def keep_count(self, rounds: int) -> None:
        """By the clock, skip to a round that this site had reached before."""
        if self._job.by_clock and rounds > self.version.rounds:
            self.skip_to(rounds)

    def replace_invalid_model(self, *, finite: bool) -> None:
        """Take a neighbour's model in place of one that is not finite, or has blown up."""
        self.ask(lambda it: it.membership.invalidate(finite=finite))
        self.call(lambda it: it.membership.sync_models())

    def drawn(self, data: str, lanes: dict[int, int]) -> None:
        """Tell the other sites how far this one has read in some lanes of a data set."""
        self.tell(lambda it: it.positions.advance(data, lanes))

    def begin_shutdown(self) -> None:
        """Stop waiting for other sites soon."""
        if self.first:
            self.network.protocol.begin_shutdown()

    @contextmanager
    def collective(self, purpose: str) -> Iterator[Peers]:
        """Yield the sites that are present, once all of them have made this call."""
        try:
            number, tree = self.call(lambda it: it.collectives.enter_collective(purpose))
            paired = self.ask(lambda it: list(it.state.paired))
            yield _Participants(self, number, Tree(dict(tree)), paired)
        finally:
            self.tell(lambda it: it.collectives.leave_collective())

    def call(self, start: Callable[[Protocol], Call[Any]]) -> Any:
        """Make a call of the protocol on all ranks, and do the state transfers that it asks for."""
        call: Any = self.first and start(self.network.protocol)

        def advance() -> list[Any]:
            found = self.network.run(call)
            task, result = (found.value, None) if isinstance(found, Task) else (None, found)
            with self.network.using() as protocol:
                own = protocol.membership
                leaving = self.termination.requested
                news = own.version, sorted(own.lost), own.rates(), self._later_roster(protocol)
                return [task, result, *news, leaving]

        while True:
            task, result, version, lost, rates, roster, self.leaving = self.decided(advance)
            self._grow(roster)
            self._set_version(msgspec.convert(version, ModelVersion), replaced=False)
            self.lost, self.heard = set(lost), rates and msgspec.convert(rates, Rates)
            if task is None:
                return result
            (self._send_state if Task(task) is Task.SEND_STATE else self._take_state)()

    def _later_roster(self, protocol: Protocol) -> Roster | None:
        roster = protocol.state.job.roster
        return None if roster is self.roster or roster == self.roster else roster

    def _grow(self, later: Any) -> None:
        if later is None:
            return
        roster = msgspec.convert(later, Roster)
        if other := roster.digest != self.roster.digest:
            self.settle()
        self._use_roster(roster)
        if other:
            self.regroup(roster.gossip())

    def _set_version(self, version: ModelVersion, *, replaced: bool) -> None:
        moved, self.version = version.rounds != self.version.rounds, version
        if moved or replaced:
            self.moved(version.rounds, replaced)

    def _send_state(self) -> None:
        named, (finite, sound) = self.replica.export(), self.replica.health()

        def give(protocol: Protocol) -> None:
            if not sound:
                protocol.membership.invalidate(finite=finite)
            forms = (
                (k, str(it.dtype).removeprefix("torch."), (*it.shape,)) for k, it in named.items()
            )
            protocol.membership.send_state(tuple(forms), payload_of(named.values()))

        self.ask(give)

    def _take_state(self) -> None:
        self.settle()
        spoiled = not self.ask(lambda it: it.state.heartbeat.finite)
        if self._trained and not spoiled:
            self.giving_up()
        payload: list[Any] = []

        def take(protocol: Protocol) -> list[Any]:
            message, parts = protocol.membership.take_state()
            payload.extend(parts)
            return [message.tensors, protocol.membership.version]

        named, version = self.ask(take)
        forms = [(getattr(torch, dtype), shape) for _, dtype, shape in named]
        if self.first:
            tensors = tensors_of(payload, forms)
        else:
            tensors = [torch.empty((), dtype=dtype).expand(shape) for dtype, shape in forms]
        by_name = {name: it for (name, *_), it in zip(named, tensors, strict=True)}
        self.replica.adopt(by_name, spoiled=spoiled)
        self._trained, rounds = False, self.version.rounds
        self._set_version(msgspec.convert(version, ModelVersion), replaced=True)
        self.keep_count(rounds)


class _Participants(Peers):
    """The sites of one collective call. One that fails joins `lost`, and fills no inbox."""

    all_connected, elastic = False, True

    def __init__(self, peers: ElasticPeers, number: int, tree: Tree, paired: list[int]) -> None:
        self.kind, self.local = peers.kind, peers.local
        self.rank, self.size = peers.rank, peers.size
        self.neighbours = sorted({*paired, *tree.above(peers.rank), *tree.children(peers.rank)})
        self._peers, self.tree, self.lost = peers, tree, set()
        self._key = number, sorted(tree.parents.items())

    def swap(self, purpose: str, outboxes: TensorsByNode, inboxes: TensorsByNode) -> None:
        """Send, receive and wait."""
        outboxes, inboxes = (
            {site: own for site, own in it.items() if site not in self.lost}
            for it in (outboxes, inboxes)
        )
        if outboxes or inboxes:
            transfer = self._peers.expect(purpose, inboxes, self._key)
            self._peers.finish(self._peers.send(transfer, outboxes))
            self.lost |= inboxes.keys() - transfer.inboxes.keys()
