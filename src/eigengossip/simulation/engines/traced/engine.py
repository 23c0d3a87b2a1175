"""The engine that traces each round, and runs any that it cannot as `StepwiseEngine` does."""

from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from eigengossip.algorithms.rows import State
from eigengossip.core.arrays import Array, aligned_zeros
from eigengossip.gossip.mixing import Mixing
from eigengossip.problems.linear.problem import LinearTask
from eigengossip.problems.metrics import Metrics
from eigengossip.simulation.engines.launcher import Call, Launcher
from eigengossip.simulation.engines.program import Program
from eigengossip.simulation.engines.stepwise import StepwiseEngine
from eigengossip.simulation.engines.traced.codegen import Compiled, Shape, compiled
from eigengossip.simulation.engines.traced.layout import Layout
from eigengossip.simulation.engines.traced.tape import Tape, Traced, TracedRound
from eigengossip.simulation.recipe import Recipe

_UNROLLED_TERMS = 8  # the most of a sum that are written out
_layout = lru_cache(256)(Layout)


class _Block(NamedTuple):
    """Rows in the layout of `Design.tiled`."""

    tiles: Array
    address: int


class TracedEngine(StepwiseEngine):
    """Between traced rounds, all that is as wide as the parameters is held in blocks.

    Whether a round is traced depends on that round alone, and the two forms hold the same numbers.
    """

    _task: LinearTask

    def __init__(self, task: LinearTask, recipe: Recipe, threads: int = 1) -> None:
        super().__init__(task, recipe)
        self._launcher, self._width = Launcher(task, recipe, threads), self._x.shape[1]
        in_bytes = task.train.table.dtype == np.uint8
        self._shape = Shape(self._dtype, *task.problem.shape, task.batch_size, in_bytes)
        self._programs: dict[tuple[Any, ...], tuple[Program, Compiled]] = {}
        self._calls: list[tuple[Program, Call]] = []  # of the last rounds, which have yet to run
        self._spare: list[_Block] = []
        self._names: set[str] = set()

    @property
    def name(self) -> str:  # type: ignore[override]
        """``traced``, ``stepwise``, or both if it has run rounds of both kinds."""
        return "+".join(sorted(self._names, reverse=True)) or "traced"

    def advance(self, rounds: int) -> float:
        """Run some more rounds."""
        sent = super().advance(rounds)
        self._run_calls()
        return sent

    def parameters(self) -> Array:
        """Return a copy of the parameters, in the shape ``(n, d)``."""
        return self._plain(self._x).copy()

    def evaluate(self) -> Metrics:
        """Measure the parameters."""
        x: Any = self._x
        return self._task.evaluate_tiles(x.tiles) if type(x) is _Block else self._task.evaluate(x)

    def state(self) -> dict[str, Array]:
        """Return the parameters and the algorithm's state."""
        return {key: self._plain(rows) for key, rows in super().state().items()}

    def _step(self, step_size: float, mixing: Mixing) -> float:
        tape = Tape(self._width, self._dtype)
        now = TracedRound(self._now(step_size, mixing), mixing)
        held, results = [self._x, *self._state.values()], None
        wide = {id(rows): rows for rows in held if self._is_wide(rows)}
        inputs = {key: tape.record("input", _count(rows)) for key, rows in wide.items()}
        # Any error will be raised again below, unless it comes from the tracers.
        with suppress(Exception):
            x, *values = (inputs[id(rows)].copy() if id(rows) in wide else rows for rows in held)
            gradient, l2 = tape.record("gradient", self._task.n), self._task.problem.l2
            state = dict(zip(self._state, values, strict=True))
            x, state = self._recipe.parts.step(x, gradient + l2 * x if l2 else gradient, state, now)
            results = _results(tape, x, state, self._task.n)
        self._names.add("traced" if results else "stepwise")
        if results is None:
            self._run_calls()
            self._x, self._spare = self._plain(self._x), []
            self._state = {key: self._plain(rows) for key, rows in self._state.items()}
            return super()._step(step_size, mixing)

        blocks = list(map(self._block, wide.values()))
        if type(self._x) is not _Block:
            self._score(blocks[0])
        found = self._call(tape, tuple(results), blocks)
        self._x = found[results[0]]
        self._state = {k: found[v.position] if type(v) is Traced else v for k, v in state.items()}
        return now.sent

    def _call(self, tape: Tape, results: tuple[int, ...], inputs: list[_Block]) -> dict[int, Any]:
        """Queue a tape, and return the block that each result will be in."""
        layout, found = _layout(tuple(tape.operations), results), dict(enumerate(inputs))
        if len(self._calls) >= self._launcher.most_rounds:
            self._run_calls()
        if (key := (layout, *tape.matrices)) not in self._programs:
            self._programs[key] = self._compiled(layout, layout.program(list(tape.matrices)))
        for value, reused in layout.stored.items():
            found[value] = (
                self._new(tape.operations[value][1]) if reused is None else inputs[reused]
            )
        kept = {*results, *layout.stored.values()}
        self._spare += [block for value, block in enumerate(inputs) if value not in kept]
        program, function = self._programs[key]
        addresses = [block.address for block in found.values()]
        self._calls.append((program, Call(function.address, addresses, tape.numbers)))
        return found

    def _compiled(self, layout: Layout, program: Program) -> tuple[Program, Compiled]:
        visits, shape = program.operations, self._shape
        mixing = np.array([phase.matrix is not None for phase in layout.phases])[visits["kind"]]
        if len(counts := (visits["last"] - visits["first"])[mixing]):
            terms = min(int(counts.min()), _UNROLLED_TERMS)
            shape = shape._replace(terms=terms, more=bool(counts.max() > terms))
        slots = program.slot_count * len(layout.scratch)
        return program._replace(slot_count=slots), compiled(layout, shape)

    def _run_calls(self) -> None:
        if self._calls:
            examples = self._task.minibatches(self._round - len(self._calls), self._round + 1)
            self._launch(examples)

    def _score(self, x: _Block) -> None:
        """Find the outputs on this round's minibatch, to the bits that a traced round leaves."""
        tape = Tape(self._width, self._dtype)
        self._call(tape, tuple(_results(tape, tape.record("input", _count(x)), {}, _count(x))), [x])
        self._launch(self._task.minibatches(self._round, self._round + 1)[[0, 0]])

    def _launch(self, examples: Array) -> None:
        programs, calls = zip(*self._calls, strict=True)
        no_tiles, ones = np.empty((0, 0, 0), self._dtype), np.ones(len(calls))
        self._launcher.run(examples, programs, no_tiles, ones, ones, calls)
        self._calls = []
        if self._recipe.gossip.period is None:
            self._programs.clear()

    def _is_wide(self, rows: Any) -> bool:
        form = getattr(rows, "shape", ())[1:], getattr(rows, "dtype", None)
        return type(rows) is _Block or form == ((self._width,), self._dtype)

    def _new(self, rows: int) -> _Block:
        for place, block in enumerate(self._spare):
            if _count(block) == rows:
                return self._spare.pop(place)
        design = self._task.train
        tiles = aligned_zeros((design.tiles, rows, self._shape.outputs * design.strip), self._dtype)
        return _Block(tiles, tiles.ctypes.data)

    def _block(self, rows: Any) -> _Block:
        if type(rows) is _Block:
            return rows
        return _Block(tiles := self._task.train.tiled(rows), tiles.ctypes.data)

    def _plain(self, rows: Any) -> Array:
        return self._task.train.untiled(rows.tiles) if type(rows) is _Block else rows


def _count(rows: Any) -> int:
    return rows.tiles.shape[1] if type(rows) is _Block else len(rows)


def _results(tape: Tape, x: Traced, state: State, n: int) -> list[int]:
    """Return the positions of x and of the traced state, if all the rest of that is plain."""
    traced = [rows for rows in state.values() if not isinstance(rows, np.ndarray)]
    if x.rows != n or any(rows.tape is not tape for rows in (x, *traced)):
        raise NotImplementedError
    return [tape.record("copy", n, x.position).position, *(rows.position for rows in traced)]
