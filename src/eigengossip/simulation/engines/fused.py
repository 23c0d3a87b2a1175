"""Driving the fused kernel."""

import threading

import numba
import numpy as np

from eigengossip.core.arrays import Array, aligned_zeros
from eigengossip.gossip.mixing import Mixing
from eigengossip.problems.linear import LinearTask
from eigengossip.problems.metrics import Metrics
from eigengossip.simulation.engines import kernel
from eigengossip.simulation.engines.program import Program, compile_mixing, concatenate
from eigengossip.simulation.recipe import Recipe

_CHUNK_NUMBERS = 2**18  # drawn or gathered ahead of one call of the kernel
# Numba's fallback thread pool aborts the process if two threads enter it at once.
_POOL = threading.Lock()


class FusedEngine:
    """D-SGD on a linear model, to the same trajectory as `StepwiseEngine` but for rounding."""

    name = "fused"

    def __init__(self, task: LinearTask, recipe: Recipe, threads: int = 1) -> None:
        self._task, self._recipe, self._gossip = task, recipe, recipe.gossip
        design, outputs = task.train, task.problem.shape[0]
        self._threads = min(threads, design.tiles)
        self._tiles = aligned_zeros((design.tiles, task.n, outputs * design.strip), design.dtype)
        self._parts = np.zeros((design.tiles, task.n, task.batch_size, outputs), design.dtype)
        self._residuals = np.zeros_like(self._parts[0])
        self._batches = aligned_zeros(
            (2, design.tiles, task.n, task.batch_size * design.strip), design.table.dtype
        )
        self._scratch = self._tiles[:0, :0]
        self._programs: dict[Mixing, Program] = {}
        self._round, self._model_bytes = 0, float(outputs * design.features * design.dtype.itemsize)

    def advance(self, rounds: int) -> float:
        """Run some more rounds."""
        each = self._residuals.size + (4 * self._task.n if self._gossip.period is None else 0)
        start, stop = self._round, self._round + rounds
        while self._round < stop:
            work = self._work(self._round, min(stop, self._round + max(1, _CHUNK_NUMBERS // each)))
            if self._threads > 1 and _POOL.acquire(blocking=False):
                try:
                    numba.set_num_threads(min(self._threads, numba.config.NUMBA_NUM_THREADS))
                    kernel.run_threaded(work)
                finally:
                    _POOL.release()
            else:
                kernel.run(work._replace(scratch=work.scratch[:1]))
            self._round += len(work.spans)
        # One model travels in the last round of each gap, as `Recipe.counts` has it.
        gap = self._recipe.traffic.gap if self._recipe.rounds >= self._gossip.local_steps else 1
        return (stop // gap - start // gap) * self._model_bytes

    def parameters(self) -> Array:
        """Return a copy of the parameters, in the shape ``(n, d)``."""
        return self._task.train.untiled(self._tiles).copy()

    def evaluate(self) -> Metrics:
        """Measure the parameters."""
        return self._task.evaluate_tiles(self._tiles)

    def state(self) -> dict[str, Array]:
        """Return the parameters, and their outputs on the next minibatch."""
        return {"x": self.parameters(), "parts": self._parts}

    def restore(self, state: dict[str, Array], rounds: int) -> None:
        """Take up a saved state."""
        self._tiles, self._round = self._task.train.tiled(state["x"]), rounds
        self._parts[:] = state["parts"]

    def _work(self, start: int, stop: int) -> kernel.Work:
        task, design = self._task, self._task.train
        mixings = list(map(self._recipe.traffic.mixing, range(start, stop)))
        position = {mixing: index for index, mixing in enumerate(dict.fromkeys(mixings))}
        if self._gossip.period is None:
            self._programs.clear()
        for mixing in position.keys() - self._programs.keys():
            self._programs[mixing] = compile_mixing(mixing)
        program, spans = concatenate([self._programs[mixing] for mixing in position])
        if self._scratch.shape[1] < program.slot_count:
            shape = self._threads, program.slot_count, self._tiles.shape[2]
            self._scratch = aligned_zeros(shape, design.dtype)
        examples, steps = task.minibatches(start, stop + 1), self._recipe.step_sizes(start, stop)
        return kernel.Work(
            tiles=self._tiles,
            parts=self._parts,
            residuals=self._residuals,
            batches=self._batches,
            scratch=self._scratch,
            table=design.table,
            examples=examples,
            targets=task.problem.targets(examples[:-1], design.dtype),
            spans=spans[[position[mixing] for mixing in mixings]],
            operations=program.operations,
            slots=program.slots,
            weights=program.weights.astype(design.dtype),
            softmax=task.problem.model == "logistic",
            unit=design.dtype.type(design.unit),
            rates=(-steps * design.unit / task.batch_size).astype(design.dtype),
            decays=(1 - steps * (task.problem.l2 + self._recipe.weight_decay)).astype(design.dtype),
        )
