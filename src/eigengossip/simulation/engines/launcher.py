"""Calling the kernel: its minibatches, its scratch memory and its threads."""

import threading
from collections.abc import Sequence
from itertools import chain
from time import perf_counter
from typing import NamedTuple

import numba
import numpy as np

from eigengossip.core.arrays import Array, Indices, aligned_zeros
from eigengossip.problems.linear.problem import LinearTask
from eigengossip.simulation.engines import kernel
from eigengossip.simulation.engines.program import Program, concatenate
from eigengossip.simulation.recipe import Recipe

_CHUNK_NUMBERS = 2**18  # drawn or gathered ahead of one call of the kernel
_RETRY = 64  # calls, after which the slower number of threads is timed again
# Numba's fallback thread pool aborts the process if two threads enter it at once.
_POOL = threading.Lock()


class Call(NamedTuple):
    """A traced round: the addresses of its function and of its blocks, and its numbers."""

    function: int
    blocks: list[int]
    numbers: list[float]


class Launcher:
    """Runs rounds on one thread or on all that it may use, whichever it finds to be quicker.

    Attributes
    ----------
    parts
        Each tile's part of the outputs on the next minibatch.
    most_rounds
        How many are worth one call.
    """

    def __init__(self, task: LinearTask, recipe: Recipe, threads: int) -> None:
        self._task, design, outputs = task, task.train, task.problem.shape[0]
        self.parts = np.zeros((design.tiles, task.n, task.batch_size, outputs), design.dtype)
        self._residuals = np.zeros_like(self.parts[0])
        scales = task.shares.scales
        self._scales = (np.ones(task.n) if scales is None else scales).astype(design.dtype)
        self._batches = aligned_zeros(
            (2, design.tiles, task.n, task.batch_size * design.strip), design.table.dtype
        )
        threads = min(threads, design.tiles, numba.config.NUMBA_NUM_THREADS)
        self._scratch = aligned_zeros((threads, 0, outputs * design.strip), design.dtype)
        self._paces, self._launches = dict.fromkeys((1, threads), 0.0), 0
        each = self._residuals.size + (4 * task.n if recipe.gossip.period is None else 0)
        self.most_rounds = max(1, _CHUNK_NUMBERS // each)

    def run(
        self,
        examples: Indices,
        programs: Sequence[Program],
        tiles: Array,
        rates: Array,
        decays: Array,
        calls: Sequence[Call] = (),
    ) -> None:
        """Run a round for each program, given the examples of one round more.

        Without ``calls``, a node of ``tiles`` sends ``decay x + rate gradient``. With them, each
        round is a traced one, which gets ``rate gradient`` and has the addresses of its own blocks.
        """
        task, design, dtype = self._task, self._task.train, self._task.train.dtype
        distinct = {id(it): it for it in programs}
        position = {key: index for index, key in enumerate(distinct)}
        program, spans = concatenate(list(distinct.values()))
        if (shape := self._scratch.shape)[1] < program.slot_count:
            self._scratch = aligned_zeros((shape[0], program.slot_count, shape[2]), dtype)
        sizes = np.array([(0, 0), *((len(it.blocks), len(it.numbers)) for it in calls)])
        work = kernel.Work(
            tiles=tiles,
            parts=self.parts,
            residuals=self._residuals,
            batches=self._batches,
            scratch=self._scratch,
            table=design.table,
            examples=examples,
            targets=task.problem.targets(examples[:-1], dtype),
            spans=spans[[position[id(it)] for it in programs]],
            operations=program.operations,
            slots=program.slots,
            weights=program.weights.astype(dtype),
            softmax=task.problem.model == "logistic",
            unit=dtype.type(design.unit),
            rates=(rates * design.unit / task.batch_size).astype(dtype),
            scales=self._scales,
            decays=decays.astype(dtype),
            functions=np.array([it.function for it in calls], np.int64),
            starts=sizes.cumsum(axis=0),
            blocks=np.fromiter(chain.from_iterable(it.blocks for it in calls), np.int64),
            numbers=np.fromiter(chain.from_iterable(it.numbers for it in calls), dtype),
        )
        self._launch(work)

    def _launch(self, work: kernel.Work) -> None:
        """Use the quicker number of threads, but time the slower one again now and then."""
        self._launches += 1
        due = self._launches.bit_count() == 1 or self._launches % _RETRY == 0
        pick = max if due and all(self._paces.values()) else min
        threads, start = pick(self._paces, key=self._paces.__getitem__), perf_counter()
        if threads > 1 and _POOL.acquire(blocking=False):
            try:
                numba.set_num_threads(threads)
                kernel.run_threaded(work)
            finally:
                _POOL.release()
        else:
            kernel.run(work._replace(scratch=work.scratch[:1]))
        self._paces[threads] = (perf_counter() - start) / len(work.spans)
