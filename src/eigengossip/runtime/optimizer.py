"""Gossip in place of ``DistributedDataParallel``, between ranks or between whole sites."""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, SupportsFloat

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from eigengossip.algorithms.base import Algorithm
from eigengossip.algorithms.exchanges import settled
from eigengossip.core.limits import number, whole
from eigengossip.gossip.building.build import Topology
from eigengossip.gossip.core import Gossip
from eigengossip.runtime import averaging
from eigengossip.runtime.checkpoints import snapshot
from eigengossip.runtime.membership import admission
from eigengossip.runtime.membership.agreement import agreeing
from eigengossip.runtime.membership.launch import START_TIMEOUT
from eigengossip.runtime.membership.start import start_node
from eigengossip.runtime.monitor import Stats
from eigengossip.runtime.network.addresses import sites_of
from eigengossip.runtime.protocol.facts import Facts
from eigengossip.runtime.row import in_memory
from eigengossip.runtime.sites.peers import SitePeers
from eigengossip.runtime.stepping.rounds import Rounds
from eigengossip.runtime.wrapped import optimizers
from eigengossip.runtime.wrapped.wrapper import Wrapper


class GossipOptimizer(Wrapper):
    """Wraps an optimiser so that each step is a round of gossip: by default, descend and average.

    A node is a rank, or with ``sites`` a whole job. All ranks build this, step it and call its
    methods together. Construction checks that the nodes mean the same job, and gives all the model
    of node 0. The optimiser's trainable parameters are gossiped, and buffers stay on their rank.

    Parameters
    ----------
    model
        On its device. DDP and FSDP2 may span the ranks of one node, and no more.
    optimizer
        Any PyTorch optimiser, or a list of them, such as Muon and AdamW. It makes the local update,
        and shares its groups with this one.
    gossip
        Anything that `eigengossip.topology` accepts, with a node for each rank or site.
    algorithm
        As for `eigengossip.simulate`. The default is a plan's own, and otherwise ``dsgd``.
        The wrapped optimiser takes the place of any that it names.
    seed
        As in the simulator, it selects the draws of random gossip and of compressors.
    timeout
        The seconds for which a node waits for another: by default 300, and an hour for sites to
        start. With ``survive``, or a time for ``every``, it is the wait for a heartbeat, and 15.
    survive
        Go on without nodes that die, freeze or leave, and take in those that come back or are new.
        It needs symmetric gossip.
    min_sites
        With ``survive``, how many sites must have come before a job starts. The default is all.
    group
        The ranks that gossip, or with ``sites`` those of the site. Without sites, the default group
        is started with `join` if there is none.
    site, sites
        The number of this site, and the ``HOST:PORT`` at which the others reach each, or ``-`` for
        one that only dials out. The defaults are ``EIGENGOSSIP_SITE`` and ``EIGENGOSSIP_SITES``.
        All need the same key, which ``eigengossip key`` prints and ``EIGENGOSSIP_KEY`` sets.
    listen
        Where this site listens, or ``EIGENGOSSIP_LISTEN``. The default is its own address if that
        is on an interface and the others can use it, and otherwise that port on all interfaces.
    job
        A name that all sites must share, or ``EIGENGOSSIP_JOB``. It tells like jobs apart.
    offload
        Keep the state of the outer step and of the codec in pinned memory on the host.
    local
        Parameters that each node trains for itself: those, their modules, or the names of either,
        which may hold ``*``. To train any other without gossiping it is an error.
    same_batches
        Let nodes take the same batches, which is otherwise an error.
    by_speed
        With a time for ``every``, let this site's data count by its speed, even if they are unlike
        the others'. The job then advances sooner, to an optimum that leans towards quick sites.
    settings
        Further values that must be the same on all nodes, by the names that an error would use.

    Raises
    ------
    ValueError
        On every rank, if the nodes differ or one has bad input.
    PeerError
        From any call that waits, if another node is dead or late.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        gossip: Topology,
        *,
        algorithm: Algorithm | str | None = None,
        seed: int = 0,
        timeout: float | None = None,
        survive: bool = False,
        group: dist.ProcessGroup | None = None,
        site: int | None = None,
        sites: str | Sequence[str] | None = None,
        listen: str | None = None,
        job: str | None = None,
        offload: bool = False,
        min_sites: int | None = None,
        local: admission.Local = (),
        same_batches: bool = False,
        by_speed: bool = False,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        given = optimizer if isinstance(optimizer, list) else [optimizer]
        admission.require_supported(model, *given)
        super().__init__(optimizers.as_one(optimizer if isinstance(model, nn.Module) else None))
        self.model = model
        places, inner = sites_of(site, sites, listen, job), getattr(model, "_orig_mod", model)
        if min_sites is not None and not (survive and places):
            raise ValueError("min_sites is for sites that survive; give sites and survive=True.")
        if min_sites is not None and places:
            whole("min_sites", min_sites, 1, len(places.addresses))
        if timeout is not None:
            timeout = number("timeout", timeout, positive=True, most=1e7)
        self.node = node = start_node(
            # Sites must agree on the names of parameters, whether or not they use DDP.
            inner.module if places and isinstance(inner, DistributedDataParallel) else model,
            self.optimizer,
            gossip,
            algorithm=algorithm,
            seed=seed,
            timeout=timeout,
            survive=bool(survive),
            group=group,
            sites=places,
            offload=bool(offload),
            local_parameters=local,
            settings=Facts.of(settings or {}),
        )
        self.peers, self._elastic, listed = node.peers, node.elastic, node.gossip.n
        with self.peers.closing_on_error():
            self._rounds = Rounds(node, seed, same_batches=same_batches, by_speed=by_speed)
        self._exchange, self._averaging = self._rounds.exchange, False
        self.monitor, self.schedule = self._rounds.monitor, self._rounds.schedule
        self._leave = weakref.finalize(self, self._exchange.leave)
        if self._elastic:
            self._elastic.replica = node
            self._elastic.giving_up = partial(_on_giving_up, weakref.ref(self))
            with self.peers.closing_on_error():
                self._elastic.rendezvous(min_sites or listed, START_TIMEOUT)
            if survive:
                leave_on_sigterm(self)

    @property
    def gossip(self) -> Gossip:
        """What it trains on. A site that joins with a longer list of sites replaces it."""
        return self.node.gossip

    @property
    def algorithm(self) -> Algorithm:
        """What it trains with."""
        return self.node.algorithm

    @property
    def rounds(self) -> int:
        """How many steps the job has taken. A node that joins or lags takes over the count."""
        return self._exchange.round

    @property
    def bytes_sent(self) -> int:
        """What this rank has sent in its steps, without the headers of Gloo, NCCL or TCP."""
        return self._exchange.sent

    @property
    def lost(self) -> tuple[int, ...]:
        """The nodes that this one has had to go on without, and that are not back."""
        return tuple(sorted(self.peers.lost))

    @property
    def closed(self) -> bool:
        """Whether `close` has been called."""
        return not self._leave.alive

    @property
    def stats(self) -> Stats:
        """The time that this rank has computed and waited, its bytes, and its links."""
        return self.monitor.stats

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one round: the wrapped optimiser's update, and the exchange with the neighbours."""
        self._require_own_model("step")
        self._require_open()
        if self._only_fills_state():
            return self.optimizer.step()
        loss = self._rounds.step(closure, descend=not self._overflowed())
        if self._elastic and self._elastic.leaving:
            self._elastic.termination.leave(self)
        return loss

    def log(self, **metrics: SupportsFloat) -> None:
        """Keep some numbers for ``eigengossip status`` to show, as in ``log(loss=2.31)``."""
        self.monitor.log(metrics)

    @torch.no_grad()
    def close(self, *, average: bool = False) -> None:
        """Let delayed exchanges take effect, and disconnect. No other node has to wait for this.

        With ``average``, all nodes call it, and each is left with the model of `averaged`.
        """
        if self.closed:
            return
        with self.peers.closing_on_error():
            self._leave.detach()
            if average:
                with self._rounds.collective() as present:
                    averaging.all_reduce(self.node, present, "mean")
            self._rounds.finish(own_model=not (average or self._averaging))
        self.peers.close()

    @contextmanager
    def averaged(self) -> Iterator[nn.Module]:
        """Yield the model with the mean of all nodes' parameters and buffers, and then undo that.

        All ranks enter, though one alone may evaluate or save. Integer buffers stay as they are.
        """
        self._require_open()
        with ExitStack() as stack:
            with self._rounds.collective() as present:
                stack.enter_context(self._undoing(averaging.backup(self.node)))
                averaging.all_reduce(self.node, present, "mean")
            stack.callback(setattr, self, "_averaging", self._averaging)
            self._averaging = True
            yield self.model

    def consensus_error(self) -> float:
        """Return ``(1/n) sum_i ||x_i - mean||^2``, exactly. It costs an all-reduce.

        Without sites, a sharded model gives that of this rank's shard.
        """
        self._require_open()
        with self._rounds.collective() as present:
            return averaging.all_reduce(self.node, present, "error")

    @torch.no_grad()
    def state_dict(self) -> dict[str, Any]:
        """Return all that this rank needs to go on: the optimiser's state, and its own model too.

        Each node's is different, and one rank of a DDP site can save it for all. Frozen parameters
        are left out. As in PyTorch, the tensors are not copies. A delayed exchange is waited for,
        and still takes effect when it is due.
        """
        self._require_own_model("take its state")
        self._rounds.refresh()
        self.node.state = settled(self.node.state)
        own = snapshot.snapshot(self.node, self.rounds, self.bytes_sent)
        if (ranks := self.peers.local) and ranks.size > 1 and optimizers.has_zero(self.optimizer):
            optimizers.require_all_ranks(ranks.group)
        plain = optimizers.state_dict_of(self.optimizer)
        return self._packed(plain, own | {"schedule": self.schedule.state_dict()})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load this node's own state. If any rank's does not fit, all raise and none changes.

        Sites load on their own, and compare their rounds before the next exchange ends. With
        ``survive``, all go on from the state that has had the most work. If the job was built
        with other rates, another timing, codec or outer step than the saved one, it keeps those.
        """
        self._require_own_model("load a state")
        self._exchange.settle()
        self._rounds.refresh()
        # The model, and what goes with the optimiser, may be from the files of two nodes.
        node, elastic, (plain, saved, own) = self.node, self._elastic, self._unpacked(state_dict)
        if self.peers.local:
            snapshot.check(node, saved, plain["param_groups"])
        else:
            with agreeing(self.peers, "the loading of a state") as facts:
                snapshot.check(node, saved, plain["param_groups"])
                if not elastic:
                    facts.state("the round of the saved state", saved["rounds"])
        version = snapshot.version(saved, self.gossip.n)
        outdated = elastic and elastic.outdates(version)
        snapshot.restore_shared(node, saved, own)
        schedule = own.get("schedule", {"steps": own["rounds"]})
        groups = self.schedule.resumed(in_memory(plain["param_groups"]), schedule)
        state = dict(plain["state"])  # which ZeRO changes
        self.optimizer.load_state_dict(plain | {"state": state, "param_groups": groups})
        for each in optimizers.stepping(self.optimizer):
            for held in each.state.values():
                held.update(in_memory(held))
        snapshot.restore_untrained(node, own, node.view.local)
        if outdated:
            node.row.restart()
        else:
            one_file = all(saved[key] == own[key] for key in ("rank", "rounds"))
            snapshot.restore(node, saved, self._rounds.parts, with_optimizer=one_file)
            self._exchange.restart(saved["rounds"], saved["bytes_sent"])
        self._rounds.restart()
        if elastic:
            elastic.resume(None if outdated else version)
            elastic.keep_count(version.rounds if saved["rank"] == elastic.rank else 0)
        elif isinstance(self.peers, SitePeers):
            self.peers.loaded(version.lineage)

    def __repr__(self) -> str:
        kinds = " and ".join(type(each).__name__ for each in optimizers.each_of(self.optimizer))
        parts = kinds, self.gossip.name, self.algorithm.name
        return "GossipOptimizer({}, {!r}, algorithm={!r})".format(*parts)

    @property
    def _key(self) -> str:
        return snapshot.key(self.node)

    def _require_open(self) -> None:
        if self.closed:
            raise ValueError("This GossipOptimizer has been closed; build a new one to go on.")

    def _require_own_model(self, action: str) -> None:
        if self._averaging:
            raise ValueError(f"The optimiser cannot {action} inside averaged(); leave that first.")


def leave_on_sigterm(optimizer: GossipOptimizer) -> None:
    """Have a node that others can do without save and leave on SIGTERM."""
    optimizer.peers.termination.listen(partial(_on_sigterm, weakref.ref(optimizer)))


def _on_giving_up(alive: Callable[[], GossipOptimizer | None]) -> None:
    if (self := alive()) is not None and (save := self.peers.termination.save):
        save(self, given_up=True)


def _on_sigterm(alive: Callable[[], GossipOptimizer | None], busy: bool) -> bool:
    """Leave at once if that is safe. The ranks of a site do so together, after their next step."""
    if (self := alive()) is None or not self._elastic:
        return True
    self._elastic.begin_shutdown()
    if not (busy or self._averaging or self._elastic.several):
        self.peers.termination.leave(self)
    return self._elastic.several
