"""What a framework's loop needs in order to follow the job's step, and to resume after a stop."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from eigengossip.runtime.checkpoints.file import Stateful, generators, restore_generators
from eigengossip.runtime.checkpoints.job import load_checkpoint, save_checkpoint
from eigengossip.runtime.data.sampler import GossipSampler
from eigengossip.runtime.network.thread import logger
from eigengossip.runtime.optimizer import GossipOptimizer, leave_on_sigterm
from eigengossip.runtime.stopping import Stopping

_EXAMPLES = "the examples of a step of the job"


class Timetable:
    """A scheduler that steps once in ``frequency`` of the job's steps, or of its epochs."""

    def __init__(self, scheduler: Any, frequency: int = 1, *, by_epoch: bool = False) -> None:
        self.scheduler, self._frequency, self._by_epoch = scheduler, frequency, by_epoch
        plateau = isinstance(scheduler, ReduceLROnPlateau)
        #: Whether its place follows from the job's step. If not, its state is saved.
        self.counts = isinstance(scheduler, LRScheduler) and not plateau
        if self.counts:
            rates = [deepcopy(group["lr"]) for group in scheduler.optimizer.param_groups]
            self._first = deepcopy(scheduler.state_dict()), rates

    def rewind(self) -> None:
        """Put the scheduler and the learning rates back at the start."""
        state, rates = deepcopy(self._first)
        self.scheduler.load_state_dict(state)
        for group, rate in zip(self.scheduler.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate

    def seek(self, steps: int, epochs: int, *, anew: bool) -> None:
        """Step the scheduler to the job's place. After a load, it must start ``anew`` from 0."""
        scheduler, due = self.scheduler, (epochs if self._by_epoch else steps) // self._frequency
        if not self.counts or not (anew or due != scheduler.last_epoch):
            return
        if anew or due < scheduler.last_epoch:
            self.rewind()
        # PyTorch would warn that the optimiser has not been stepped first.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            for _ in range(due - scheduler.last_epoch):
                scheduler.step()


class Driver:
    """Resumes, feeds, saves and ends a site's training, on behalf of a framework.

    Parameters
    ----------
    others
        What else of the framework's is to be saved.
    export
        Writes the framework's own kind of checkpoint, after each of the job's.

    Attributes
    ----------
    steps_per_epoch
        The steps in which the sites that started the job read all the data. A stream has None.
    """

    def __init__(
        self,
        optimizer: GossipOptimizer,
        folder: str | Path,
        others: Mapping[str, Stateful],
        export: Callable[[], None] = lambda: None,
    ) -> None:
        self.optimizer, self._folder, self._others = optimizer, folder, others
        self._export = optimizer.peers.termination.after_save = export
        self._timetables: Sequence[Timetable] = ()
        self._saved: dict[str, Any] = {"examples": 0, "schedulers": {}}
        self._stopping: Stopping | None = None
        self.steps_per_epoch: int | None = None
        if (rounds := load_checkpoint(folder, optimizer, framework=self)) and optimizer.peers.first:
            logger.warning("Site %d goes on from step %d.", optimizer.peers.rank, rounds)

    @property
    def epoch(self) -> float:
        """How many epochs the job has completed."""
        return self.optimizer.rounds / (self.steps_per_epoch or math.inf)

    def batches(
        self, data: Any, loading: Mapping[str, Any], *, split: bool, **sampling: Any
    ) -> Iterator[Any]:
        """Return this rank's batches, given options of a ``DataLoader`` and a `GossipSampler`."""
        optimizer, peers = self.optimizer, self.optimizer.peers
        if self._saved["examples"]:
            peers.publish(_EXAMPLES, [self._saved["examples"]])
        sampler = GossipSampler(data, optimizer, name="" if split else f"{peers.rank}", **sampling)
        own = sampler.examples_per_step.values()
        found = peers.published(_EXAMPLES) or [sum(own) / len(own) * peers.size]
        peers.publish(_EXAMPLES, found)
        self._saved["examples"] = found[0]
        if sampler.length:
            self.steps_per_epoch = math.ceil(sampler.length / (found[0] if split else sum(own)))
        seed = hash((peers.rank, sampling.get("rank") or 0, optimizer.rounds)) % 2**63
        resumed = optimizer.rounds and generators()

        def endless() -> Iterator[Any]:
            if resumed:  # An evaluation at the start has drawn on them, as would any loader.
                restore_generators(resumed)
            yield from sampler.loader(**loading, generator=torch.Generator().manual_seed(seed))

        return endless()

    def start(self, timetables: Sequence[Timetable]) -> None:
        """Keep some schedulers at the job's step from now on. None has been stepped yet."""
        self._timetables = timetables
        for k, state in self._saved["schedulers"].items():
            if k < len(timetables) and not timetables[k].counts:
                timetables[k].scheduler.load_state_dict(state)
        self.follow(anew=True)

    def listen(self) -> None:
        """From now on, save and end the program on SIGTERM."""
        if self.optimizer.peers.elastic:
            leave_on_sigterm(self.optimizer)
        else:
            self._stopping = Stopping(self.optimizer)

    def follow(self, *, anew: bool = False) -> None:
        """After a step, which may have taken the site to any round, bring the schedules there."""
        for timetable in self._timetables:
            timetable.seek(self.optimizer.rounds, int(self.epoch), anew=anew)
        self.optimizer.schedule.caught_up(self.optimizer.rounds)

    def look(self) -> None:
        """Between two steps, stop with the other sites if any has had SIGTERM."""
        if self._stopping:
            self._stopping.look()

    def save(self) -> None:
        """Write a checkpoint."""
        save_checkpoint(self._folder, self.optimizer, framework=self)
        self._export()

    def state_dict(self) -> dict[str, Any]:
        """Return all that the optimiser's state does not hold."""
        timetables = enumerate(self._timetables)
        return self._saved | {
            "schedulers": {k: it.scheduler.state_dict() for k, it in timetables if not it.counts},
            "others": {name: it.state_dict() for name, it in self._others.items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Undo `state_dict`."""
        self._saved = state
        for name in self._others.keys() & state["others"].keys():
            self._others[name].load_state_dict(state["others"][name])


def crossed(before: int, after: int, period: float | None) -> bool:
    """Return whether a step that may have skipped some has reached a multiple of a period.

    >>> crossed(99, 100, 50), crossed(90, 104, 50), crossed(100, 101, 50)
    (True, True, False)
    """
    return bool(period and period > 0 and after // period > before // period)
