"""A mixing matrix as a program that the fused kernel can run in place.

A node's parameters cannot be overwritten while a neighbour still needs them. So the program first
copies them, with the gradient step applied, into a slot of scratch memory, as late as it can, and
reuses the slot once its last reader is done. A ring needs five slots, which stay in the fastest
cache.

A diagonal plus rank two, such as a complete graph, is dense but needs only two slots, the hubs.
Every node is added to them, and then every node reads them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numba
import numpy as np

from eigengossip.core.arrays import Array, Indices
from eigengossip.gossip.mixing import Mixing

#: Steps a node into a slot; or sums slots into a node; or does a step and then a mix whose first
#: term it is; or does a whole round through the hubs.
STEP, MIX, STEP_AND_MIX, THROUGH_HUBS = range(4)
HUBS = 2
OPERATION = np.dtype(
    [(name, np.uint32) for name in ("kind", "stepped", "slot", "target")]
    + [(name, np.uint64) for name in ("first", "last")]
)
#: Sums are padded to this many terms, whose weights the kernel holds in registers.
UNROLLED_TERMS = 3


class Program(NamedTuple):
    """Operations, with the slots and weights of terms ``first`` to ``last - 1`` of their sums."""

    operations: Array
    slots: Indices
    weights: Array
    slot_count: int


def compile_mixing(mixing: Mixing) -> Program:
    """Return the program for one matrix."""
    if 0 < mixing.rank <= HUBS and np.array_equal(*mixing.direct.nonzero()):
        return _through_hubs(mixing)
    rows = mixing.matrix() if mixing.rank else mixing.direct
    starts, sources = rows.indptr.astype(np.int64), rows.indices.astype(np.int64)
    return Program(*_allocate(starts, sources, rows.data))


def _through_hubs(mixing: Mixing) -> Program:
    """List for each node, and for one blank, two weights into the hubs, two out, and its own."""
    factors = np.zeros((mixing.n + 1, 2 * HUBS + 1))
    factors[:-1, : mixing.rank] = mixing.right
    factors[:-1, HUBS : HUBS + mixing.rank] = mixing.left
    factors[:-1, -1] = mixing.direct.diagonal()
    operations = np.zeros(1, OPERATION)
    operations["kind"], operations["last"] = THROUGH_HUBS, factors.size
    return Program(operations, np.zeros(factors.size, np.uint32), factors.ravel(), HUBS)


def concatenate(programs: Sequence[Program]) -> tuple[Program, Indices]:
    """Join programs, and return where the operations of each start and end."""
    operations, slots, weights, slot_counts = zip(*programs, strict=True)
    counts, joined = [len(part) for part in operations], np.concatenate(operations, dtype=OPERATION)
    earlier_terms = np.cumsum([0, *map(len, slots[:-1])], dtype=np.uint64)
    for end in ("first", "last"):
        joined[end] += np.repeat(earlier_terms, counts)
    ends = np.cumsum(counts)
    program = Program(joined, np.concatenate(slots), np.concatenate(weights), max(slot_counts))
    return program, np.column_stack([ends - counts, ends])


@numba.njit(cache=True, nogil=True)
def _allocate(
    starts: Indices, sources: Indices, values: Array
) -> tuple[Array, Indices, Array, int]:
    """Schedule the rows of a CSR matrix in order."""
    n = len(starts) - 1
    last_use = np.arange(n)
    for row in range(n):
        for source in sources[starts[row] : starts[row + 1]]:
            last_use[source] = max(last_use[source], row)

    operations = np.zeros(2 * n, OPERATION)
    slots = np.zeros(len(sources) + UNROLLED_TERMS * n, np.uint32)
    weights = np.zeros(len(slots))
    slot_of, free = np.full(n, -1), np.arange(n)  # `free[busy:]` is a stack.
    done = first = busy = slot_count = 0
    for row in range(n):
        start, count = starts[row], starts[row + 1] - starts[row]
        fresh = -1  # the term that was stepped last
        for term in range(-1, count):  # Term -1 is the row's own value, which it overwrites.
            source = row if term < 0 else sources[start + term]
            if slot_of[source] < 0:
                slot_of[source], fresh, busy = free[busy], term, busy + 1
                operations[done]["stepped"], operations[done]["slot"] = source, slot_of[source]
                done += 1
        slot_count = max(slot_count, busy)

        last = first + max(count, UNROLLED_TERMS)
        for term in range(last - first):
            entry = start + (term + max(fresh, 0)) % max(count, 1)
            slots[first + term] = slot_of[sources[entry] if count else row]
            weights[first + term] = values[entry] if term < count else 0.0
        done += fresh < 0
        operation = operations[done - 1]
        operation["kind"], operation["target"] = MIX if fresh < 0 else STEP_AND_MIX, row
        operation["first"], operation["last"], first = first, last, last

        for term in range(-1, count):
            source = row if term < 0 else sources[start + term]
            if last_use[source] == row:
                busy -= 1
                free[busy], last_use[source] = slot_of[source], -1
    return operations[:done], slots[:first], weights[:first], slot_count
