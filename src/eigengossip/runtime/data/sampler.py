"""Batches for one rank, from a data set that every site has in full."""

import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import count, islice
from typing import Any

import numpy as np
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

from eigengossip.core.draws import Purpose, shuffled
from eigengossip.core.limits import MAX_SEED, whole
from eigengossip.runtime.data.lanes import Lanes
from eigengossip.runtime.optimizer import GossipOptimizer


class GossipSampler(Sampler[list[Any]]):
    """Splits a data set among the sites that are present, and among each site's ranks.

    It yields batches without end, epoch after epoch. Shares are disjoint, and follow the sites'
    batch sizes and speeds. The job's place in the data is saved with the optimiser, and passes to
    sites that join. All ranks build it together, and take equally many batches from it.

    Parameters
    ----------
    data
        The same on all sites. If it has a length and an index, a batch is a list of indices. Any
        other iterable is a stream: each rank reads all of it, and a batch is a list of examples.
    batch_size, accumulation
        The examples in this rank's batch, and the batches in each of its steps.
    shuffle, seed
        Whether each epoch of indexed data has a new order, and which. A stream keeps its own.
    rank, ranks
        Which of how many parts of its node's share this rank takes. By default, each rank of a
        site has its own part. Ranks that are tensor-parallel should take the same one.
    name
        Tells it from other data sets of the same length. Sites share those of one name.

    Attributes
    ----------
    length
        The number of examples in indexed data, and 0 for a stream.

    Examples
    --------
    .. code-block:: python

        for batch in GossipSampler(data, optimizer, batch_size=8).loader(num_workers=2):
            ...
            optimizer.step()
            if optimizer.rounds >= STEPS:
                break
    """

    def __init__(
        self,
        data: Any,
        optimizer: GossipOptimizer,
        batch_size: int,
        *,
        accumulation: int = 1,
        shuffle: bool = True,
        seed: int = 0,
        rank: int | None = None,
        ranks: int | None = None,
        name: str = "",
    ) -> None:
        if not isinstance(optimizer, GossipOptimizer):
            raise ValueError("GossipSampler takes the data, and then the GossipOptimizer.")
        if is_stream(data) and not isinstance(data, Iterable):
            raise ValueError(f"A {type(data).__name__} has no length and is no stream of examples.")
        self._data, self._seed = data, whole("seed", seed, 0, MAX_SEED) if shuffle else None
        self._stream = _Stream(data) if is_stream(data) else None
        self.length = 0 if self._stream else whole("the length of the data", len(data), most=2**60)
        self._rank, self._ranks = _part(optimizer, rank, ranks)
        self._count = whole("batch_size", batch_size) * self._ranks
        self._skips = bool(self._stream) and optimizer.peers.elastic
        examples = self._count * whole("accumulation", accumulation)
        about = "a stream" if self._stream else f"{self.length} examples, seed {self._seed}"
        self._lanes = Lanes(optimizer.node, optimizer.monitor, f"{name[:99]} {about}", examples)
        self._earliest = 0

    @property
    def epoch(self) -> float:
        """How often the job has been through indexed data, going by this site's next example."""
        return self._lanes.position / self.length if self.length else 0.0

    @property
    def examples_per_step(self) -> dict[int, int]:
        """How many examples each site takes in a step, of the sites that now share the data."""
        return self._lanes.examples

    def loader(self, **options: Any) -> DataLoader[Any]:
        """Return a ``DataLoader`` of its batches, with any further options of that.

        Its workers only collate a stream, which is read in this process.
        """
        if hasattr(signal, "sigwaitinfo"):
            then = options.get("worker_init_fn")
            options["worker_init_fn"] = partial(_outlast_sigterm, os.getpid(), then)
        return DataLoader(
            _Identity() if self._stream else self._data, batch_sampler=self, **options
        )

    def __iter__(self) -> Iterator[list[Any]]:
        self._lanes.refresh()
        while True:
            positions = self._lanes.draw(self._count, self._earliest)
            self._earliest = (positions[-1] + 1) * self._skips  # A stream cannot go back.
            if not (batch := self._batch(positions)):
                return
            yield batch

    def _batch(self, positions: list[int]) -> list[Any]:
        if self._stream:  # If it ends within a batch, it does so for all ranks.
            return self._stream.at(positions)[self._rank :: self._ranks]
        epochs, places = np.divmod(positions[self._rank :: self._ranks], self.length)
        if self._seed is not None:
            places = shuffled(places, self.length, self._seed, Purpose.MINIBATCH, epochs)
        return places.tolist()


def is_stream(data: Any) -> bool:
    """Return whether data can only be read in order."""
    indexed = hasattr(data, "__getitem__") and hasattr(data, "__len__")
    return isinstance(data, IterableDataset) or not indexed


class _Stream:
    """An iterable that is read again and again, for as long as it gives anything."""

    def __init__(self, data: Any) -> None:
        self._data = data
        self._examples, self._read = self._epochs(), 0

    def at(self, positions: list[int]) -> list[Any]:
        """Return the examples at some rising positions, or none if it ends before the last."""
        if positions[0] < self._read:  # An earlier state has been loaded.
            self._examples, self._read = self._epochs(), 0
        found: list[Any] = []
        for position in positions:
            found += islice(self._examples, position - self._read, position - self._read + 1)
            self._read = position + 1
        return found if len(found) == len(positions) else []

    def _epochs(self) -> Iterator[Any]:
        for epoch in count():
            if hasattr(self._data, "set_epoch"):
                self._data.set_epoch(epoch)
            if not (first := list(islice(examples := iter(self._data), 1))):
                return
            yield from first
            yield from examples


class _Identity(Dataset[Any]):
    def __getitem__(self, example: Any) -> Any:
        return example


def _outlast_sigterm(owner: int, then: Callable[[int], None] | None, worker: int) -> None:
    """Let only its owner end a worker. Slurm signals all, and the owner needs batches to save."""

    def wait() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != owner:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    threading.Thread(target=wait, daemon=True).start()
    if then:
        then(worker)


def _part(optimizer: GossipOptimizer, rank: int | None, ranks: int | None) -> tuple[int, int]:
    """Return a rank's place among those that split a node's share."""
    if (rank, ranks) != (None, None):
        ranks = whole("ranks", ranks)
        return whole("rank", rank, 0, ranks - 1), ranks
    if site := optimizer.peers.local:
        return site.rank, site.size
    if dist.is_initialized() and dist.get_world_size() > optimizer.peers.size:
        raise ValueError("Each node has several ranks; say which this is by rank and ranks.")
    return 0, 1
