"""When each value of a tape is computed, and where it is kept.

A phase visits rows and does everything that needs no later product. Values stay in registers within
it, and pass to later phases through scratch memory. A result overwrites an input if it can.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from eigengossip.gossip.mixing import Mixing
from eigengossip.simulation.engines.program import MIX, OPERATION, STEP, Program, compile_mixing
from eigengossip.simulation.engines.traced.tape import Operation

PRODUCTS = "product", "correction"


class Phase(NamedTuple):
    """A visit to some rows, with the number of the matrix of its products if it has any."""

    rows: int
    matrix: int | None


class Layout:
    """The plan for some operations, whose first come from the inputs and whose first result is x.

    Attributes
    ----------
    phase_of
        For each value that is computed. The others are read wherever they are needed.
    scratch
        The values that a later phase reads, each with its place in a slot.
    stored
        The results that are computed, each with the input whose memory it takes, if there is one.
    interleaves, streamed
        Whether it has just two phases around one square matrix, and if so the inputs that they
        read. Each phase fetches half of those ahead, so that memory is kept busy in both.
    """

    def __init__(self, operations: Sequence[Operation], results: Sequence[int]) -> None:
        self.operations, self.x = operations, results[0]
        self.inputs = sum(name == "input" for name, *_ in operations)
        self.phases, self.phase_of = [Phase(operations[self.x][1], None)], dict[int, int]()
        needed = set(results)
        for value in reversed(range(len(operations))):
            needed.update(operations[value][2] if value in needed else ())
        last_read, carried = dict.fromkeys(range(self.inputs), 0), set[int]()
        for value in sorted(needed):
            name, _, operands, _ = operations[value]
            if operands or (value in results and name != "input"):
                self.phase_of[value] = phase = self._earliest(*operations[value])
                for operand in operands:
                    last_read[operand] = max(phase, last_read.get(operand, 0))
                    if self.phase_of.get(operand, phase) < phase:
                        carried.add(operand)
        self.scratch = {value: place for place, value in enumerate(sorted(carried))}
        first, *later = self.phases
        once = len(later) == 1 and later[0].rows == first.rows and later[0].matrix is not None
        self.streamed = [it for it in range(self.inputs) if it in needed - set(results)] * once
        self.interleaves = once
        self.stored: dict[int, int | None] = {}
        spare = sorted(set(range(self.inputs)) - set(results), key=lambda it: -last_read[it])
        for value in sorted(self.phase_of.keys() & results, key=lambda it: (self.phase_of[it], it)):
            fitting = (
                it
                for it in spare
                if last_read[it] <= self.phase_of[value]
                and operations[it][1] == operations[value][1]
                and it not in self.stored.values()
            )
            self.stored[value] = next(fitting, None)

    def program(self, matrices: Sequence[Mixing]) -> Program:
        """Return the visits of one tile. The ``kind`` of each is its phase."""
        if self.interleaves:
            return _interleaved(matrices[self.phases[1].matrix or 0])
        visits, used, terms = [], [], 0
        for kind, (rows, matrix) in enumerate(self.phases):
            visits.append(own := np.zeros(rows, OPERATION))
            own["kind"], own["target"], own["slot"] = kind, range(rows), range(rows)
            if matrix is not None:
                used.append(entries := matrices[matrix].direct)
                own["first"], own["last"] = terms + entries.indptr[:-1], terms + entries.indptr[1:]
                terms += entries.nnz
        slots = np.concatenate([[], *(it.indices for it in used)]).astype(np.uint32)
        weights = np.concatenate([[], *(it.data for it in used)])
        return Program(np.concatenate(visits), slots, weights, max(it.rows for it in self.phases))

    def _earliest(self, name: str, rows: int, operands: Sequence[int], which: int) -> int:
        """Return the first phase in which an operation can be done, which may be a new one."""
        start = max((self.phase_of.get(it, 0) for it in operands), default=0) + (name in PRODUCTS)
        for number, phase in enumerate(self.phases[start:], start):
            if phase.rows == rows and (name not in PRODUCTS or phase.matrix == which):
                return number
        self.phases.append(Phase(rows, which if name in PRODUCTS else None))
        return len(self.phases) - 1


def _interleaved(mixing: Mixing) -> Program:
    """Return D-SGD's order, in which a row is sent just before it is needed, as two phases."""
    given = (program := compile_mixing(mixing)).operations
    given["last"] = (
        given["first"] + np.diff(mixing.direct.indptr).astype(np.uint64)[given["target"]]
    )
    sends, slot_of = given["kind"] != MIX, np.zeros(len(given), np.uint32)
    slot_of[given["stepped"][sends]] = given["slot"][sends]
    visits = np.repeat(given, 2).reshape(-1, 2)
    visits["kind"], visits["target"][:, 0] = (0, 1), given["stepped"]
    visits["slot"][:, 1] = slot_of[given["target"]]
    return program._replace(operations=visits[np.column_stack([sends, given["kind"] != STEP])])
