"""A mixing matrix as a program that the fused kernel can run in place.

A node's parameters cannot be overwritten while a neighbour still needs them. So the program first
copies them, with the gradient step applied, into a slot of scratch memory, as late as it can, and
reuses the slot once its last reader is done. A ring needs five slots, which stay in the fastest
cache. A low-rank term becomes a hub: a slot that sums many nodes and is then read like one.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numba
import numpy as np
from scipy import sparse

from eigengossip.arrays import Array, Indices
from eigengossip.gossip.mixing import Mixing

#: Steps a node into a slot; or sums slots into a hub's slot; or sums them into a node; or does a
#: step and then a mix whose first term it is.
STEP, HUB, MIX, STEP_AND_MIX = range(4)
OPERATION = np.dtype(
    [(name, np.uint32) for name in ("kind", "stepped", "slot", "target")]
    + [(name, np.uint64) for name in ("first", "last")]
)
#: Sums are padded to this many terms, whose weights the kernel holds in registers.
HELD_TERMS = 3


class Program(NamedTuple):
    """Operations, with the slots and weights of terms ``first`` to ``last - 1`` of their sums."""

    operations: Array
    slots: Indices
    weights: Array
    slot_count: int


def compile_mixing(mixing: Mixing) -> Program:
    """Return the program for one matrix."""
    rows = mixing.direct
    if mixing.rank:
        blocks = [[sparse.csr_array(mixing.right.T), None], [rows, sparse.csr_array(mixing.left)]]
        rows = sparse.block_array(blocks, format="csr")
    starts, sources = rows.indptr.astype(np.int64), rows.indices.astype(np.int64)
    return Program(*_allocate(mixing.n, starts, sources, rows.data))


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
    n: int, starts: Indices, sources: Indices, values: Array
) -> tuple[Array, Indices, Array, int]:
    """Schedule the rows in order: the hubs, which are sources ``n`` and up, and then the nodes."""
    rows = len(starts) - 1
    hubs = rows - n
    last_use = np.arange(rows) + hubs
    for row in range(rows):
        for source in sources[starts[row] : starts[row + 1]]:
            last_use[source] = max(last_use[source], row)

    operations = np.zeros(rows + n, OPERATION)
    slots = np.zeros(len(sources) + HELD_TERMS * rows, np.uint32)
    weights = np.zeros(len(slots))
    slot_of, free = np.full(rows, -1), np.arange(rows)  # `free[busy:]` is a stack.
    done = first = busy = slot_count = 0
    for row in range(rows):
        own, start, count = (
            n + row if row < hubs else row - hubs,
            starts[row],
            starts[row + 1] - starts[row],
        )
        fresh = -1  # the term that was stepped last
        for term in range(-1, count):  # Term -1 is the row's own value, which it overwrites.
            source = own if term < 0 else sources[start + term]
            if slot_of[source] < 0:
                slot_of[source], fresh, busy = free[busy], term, busy + 1
                if source < n:
                    operations[done]["stepped"], operations[done]["slot"] = source, slot_of[source]
                    done += 1
        slot_count = max(slot_count, busy)

        fused = fresh >= 0 and row >= hubs
        last = first + max(count, HELD_TERMS)
        for term in range(last - first):
            entry = start + (term + max(fresh, 0)) % max(count, 1)
            slots[first + term] = slot_of[sources[entry] if count else own]
            weights[first + term] = values[entry] if term < count else 0.0
        done += not fused
        operation = operations[done - 1]
        operation["kind"] = HUB if row < hubs else STEP_AND_MIX if fused else MIX
        operation["target"] = slot_of[own] if row < hubs else own
        operation["first"], operation["last"], first = first, last, last

        for term in range(-1, count):
            source = own if term < 0 else sources[start + term]
            if source < n and last_use[source] == row:
                busy -= 1
                free[busy], last_use[source] = slot_of[source], -1
    return operations[:done], slots[:first], weights[:first], slot_count
