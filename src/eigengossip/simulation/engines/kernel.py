"""Rounds on linear models, in one pass over the parameters for each round.

Mixing treats every feature alike, and a gradient is an outer product of features and residuals. So
once the residuals are known, each tile of features can be stepped, mixed and scored against the
next minibatch on its own, while it is in the cache. Threads take whole tiles, and the tiles' parts
of the outputs are added in a fixed order, so the thread count cannot change a single bit.
"""

from typing import NamedTuple

import numba
import numpy as np

from eigengossip.core.arrays import Array, Indices
from eigengossip.core.simd import (
    STRIP_BYTES,
    add_scaled,
    call,
    dot,
    load,
    load_like,
    load_raw,
    prefetch,
    scale,
    store,
)
from eigengossip.simulation.engines.program import HUBS, MIX, STEP, THROUGH_HUBS, UNROLLED_TERMS

_AHEAD = 4  # examples between asking for one and reading it


class Work(NamedTuple):
    """Everything that some rounds need. All floats are in the precision of the run."""

    tiles: Array  # (tiles, nodes, outputs * strip): the parameters
    parts: Array  # (tiles, nodes, batch, outputs): each tile's part of the next outputs
    residuals: Array  # (nodes, batch, outputs): times the features, the local update
    batches: Array  # (2, tiles, nodes, batch * strip): the features of this round and the next
    scratch: Array  # (threads, slots, outputs * strip)
    table: Array  # (examples, tiles * strip)
    examples: Indices  # (rounds + 1, nodes, batch)
    targets: Array  # (rounds, nodes, batch, outputs)
    spans: Indices  # (rounds, 2): each round's range of operations
    operations: Array
    slots: Indices
    weights: Array
    softmax: bool
    unit: float  # the feature value of a 1 in the table
    rates: Array  # (rounds,): -step_size * unit / batch
    scales: Array  # (nodes,): the factor on each one's loss
    decays: Array  # (rounds,): 1 - step_size * (l2 + weight_decay)
    functions: Indices  # (rounds,): if they are traced, what takes the place of `_advance_tile`
    starts: Indices  # (rounds, 2): where its blocks and its numbers begin
    blocks: Indices
    numbers: Array


@numba.njit(cache=True, nogil=True)
def run(work: Work) -> None:
    """Run the rounds on this thread, given one block of scratch memory."""
    thread = np.int64(0)
    _gather(work, np.int64(0), thread)
    for t in range(len(work.spans)):
        _prepare(work, t, thread)
        _advance(work, t, thread)


# Fusing the two parallel loops would remove the barrier between them.
@numba.njit(cache=True, nogil=True, parallel={"fusion": False})
def run_threaded(work: Work) -> None:
    """Run the rounds on as many threads as there are blocks of scratch memory."""
    shared = [work]  # A parallel loop can capture a list, but not a tuple that holds arrays.
    for thread in range(len(work.scratch)):
        _gather(work, np.int64(0), thread)
    for t in range(len(work.spans)):
        for thread in numba.prange(len(work.scratch)):
            _prepare(shared[0], t, np.int64(thread))
        for thread in numba.prange(len(work.scratch)):
            _advance(shared[0], t, np.int64(thread))


@numba.njit(cache=True, nogil=True)
def _share(count: int, thread: int, threads: int) -> tuple[int, int]:
    return thread * count // threads, (thread + 1) * count // threads


@numba.njit(cache=True, nogil=True)
def _gather(work: Work, t: int, thread: int) -> None:
    """Copy the examples of round t next to each other, tile by tile."""
    table, batches, examples = work.table, work.batches[t % 2], work.examples[t].ravel()
    (n, batch, _), strip = work.residuals.shape, STRIP_BYTES // work.tiles.itemsize
    for node in range(*_share(n, thread, len(work.scratch))):
        for s in range(batch):
            at = node * batch + s
            example, ahead = examples[at], examples[min(at + _AHEAD, len(examples) - 1)]
            for tile in range(len(batches)):
                prefetch(table, (ahead, tile * strip), work.tiles)
                store(
                    batches,
                    (tile, node, s * strip),
                    load_raw(table, (example, tile * strip), work.tiles),
                )


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _prepare(work: Work, t: int, thread: int) -> None:
    """Add up the outputs, turn them into scaled residuals, and fetch the next minibatch."""
    (n, _, outputs), rate = work.residuals.shape, work.rates[t]
    first, last = _share(n, thread, len(work.scratch))
    values, targets = work.residuals[first:last].ravel(), work.targets[t, first:last].ravel()
    for i in range(len(values)):
        values[i] = 0
    for tile in range(len(work.parts)):
        part = work.parts[tile, first:last].ravel()
        for i in range(len(values)):
            values[i] += work.unit * part[i]
    for start in range(0, len(values) if work.softmax else 0, outputs):
        row = values[start : start + outputs]
        top, total = row[0], 0.0
        for k in range(outputs):
            top = max(top, row[k])
        for k in range(outputs):
            row[k] = np.exp(row[k] - top)
            total += row[k]
        for k in range(outputs):
            row[k] *= 1 / total
    each = len(values) // max(1, last - first)
    for node in range(last - first):
        scaled = rate * work.scales[first + node]
        for i in range(node * each, (node + 1) * each):
            values[i] = scaled * (values[i] - targets[i])
    _gather(work, t + 1, thread)


@numba.njit(cache=True, nogil=True)
def _advance(work: Work, t: int, thread: int) -> None:
    for tile in range(*_share(len(work.parts), thread, len(work.scratch))):
        if not len(work.functions):
            _advance_tile(work, t, tile, work.scratch[thread])
            continue
        visits = work.operations[work.spans[t, 0] : work.spans[t, 1]]
        arguments = (  # `codegen.Arguments`
            tile,
            len(visits),
            visits.ctypes.data,
            work.slots.ctypes.data,
            work.weights.ctypes.data,
            work.blocks[work.starts[t, 0] :].ctypes.data,
            work.numbers[work.starts[t, 1] :].ctypes.data,
            work.scratch[thread].ctypes.data,
            work.batches[t % 2, tile].ctypes.data,
            work.batches[1 - t % 2, tile].ctypes.data,
            work.residuals.ctypes.data,
            work.parts[tile].ctypes.data,
        )
        call(work.functions[t], arguments)


@numba.njit(cache=True, nogil=True)
def _advance_tile(work: Work, t: int, tile: int, scratch: Array) -> None:
    """Step, mix and score one tile of every node."""
    x, parts, residuals = work.tiles[tile], work.parts[tile], work.residuals
    now, then = work.batches[t % 2, tile], work.batches[1 - t % 2, tile]
    slots, weights, operations = work.slots, work.weights, work.operations
    (n, batch, outputs), strip = residuals.shape, STRIP_BYTES // x.itemsize
    one, zero, shrink = x.dtype.type(1), x.dtype.type(0), work.decays[t]
    decay = shrink if batch == 1 else one

    # The inner functions are inlined, so each call of `operate` compiles to a loop of its own.
    def operate(op: Array, steps: bool, sums: bool, long: bool) -> None:
        """Do an operation, with the first example of each minibatch."""
        source, slot, target, first = op["stepped"], op["slot"], op["target"], op["first"]
        second, third, last = first + np.uint64(1), first + np.uint64(2), op["last"]
        a, b, c = slots[first], slots[second], slots[third]
        weight_a, weight_b, weight_c = weights[first], weights[second], weights[third]
        features = load_like(now, (source, 0), x)
        next_features = load_like(then, (target, 0), x)
        for k in range(outputs):
            at = k * strip
            if steps:
                value = scale(decay, load(x, (source, at)))
                value = add_scaled(value, residuals[source, 0, k], features)
                store(scratch, (slot, at), value)
            else:
                value = load(scratch, (a, at))
            if not sums:
                continue
            total = scale(weight_b, load(scratch, (b, at)))
            total = add_scaled(total, weight_c, load(scratch, (c, at)))
            if long:
                for term in range(first + np.uint64(UNROLLED_TERMS), last):
                    total = add_scaled(total, weights[term], load(scratch, (slots[term], at)))
            total = add_scaled(total, weight_a, value)
            store(x, (target, at), total)
            parts[target, 0, k] = dot(total, next_features)

    def to_hubs(node: int, row: int, factors: Array) -> None:
        """Add two nodes at a time, which halves the writes. The second may be the blank."""
        a, b, c, d = factors[node, 0], factors[row, 0], factors[node, 1], factors[row, 1]
        other = min(row, n - 1)
        features, more = load_like(now, (node, 0), x), load_like(now, (other, 0), x)
        for k in range(outputs):
            at = k * strip
            u = add_scaled(scale(decay, load(x, (node, at))), residuals[node, 0, k], features)
            v = add_scaled(scale(decay, load(x, (other, at))), residuals[other, 0, k], more)
            prefetch(x, (node + 1, at), x)
            prefetch(x, (other + 1, at), x)
            store(scratch, (0, at), add_scaled(add_scaled(load(scratch, (0, at)), a, u), b, v))
            store(scratch, (1, at), add_scaled(add_scaled(load(scratch, (1, at)), c, u), d, v))

    def from_hubs(node: int, factors: Array) -> None:
        """Take the step again, which costs less than having written it."""
        a, b, own = factors[node, 2], factors[node, 3], factors[node, 4]
        features, next_features = load_like(now, (node, 0), x), load_like(then, (node, 0), x)
        for k in range(outputs):
            at = k * strip
            total = scale(own * decay, load(x, (node, at)))
            total = add_scaled(total, own * residuals[node, 0, k], features)
            total = add_scaled(total, a, load(scratch, (0, at)))
            total = add_scaled(total, b, load(scratch, (1, at)))
            store(x, (node, at), total)
            parts[node, 0, k] = dot(total, next_features)

    def step_on_the_rest(node: int) -> None:
        """Apply the decay and the other examples in place, two at a time."""
        for s in range(1, batch, 2):
            other = min(s + 1, batch - 1)
            features, more = (
                load_like(now, (node, s * strip), x),
                load_like(now, (node, other * strip), x),
            )
            for k in range(outputs):
                value = load(x, (node, k * strip))
                value = scale(shrink, value) if s == 1 else value
                value = add_scaled(value, residuals[node, s, k], features)
                value = add_scaled(value, residuals[node, other, k] if other > s else zero, more)
                store(x, (node, k * strip), value)

    def score_the_rest(node: int) -> None:
        for s in range(1, batch):
            features = load_like(then, (node, s * strip), x)
            for k in range(outputs):
                parts[node, s, k] = dot(load(x, (node, k * strip)), features)

    def through_hubs(factors: Array) -> None:
        scratch[:HUBS] = 0
        for node in range(n):
            step_on_the_rest(node)
        half = (n + 1) // 2
        for node in range(half):  # Far apart, they read as two plain streams.
            to_hubs(node, node + half, factors)
        for node in range(n):
            from_hubs(node, factors)
            score_the_rest(node)

    for index in range(np.uint64(work.spans[t, 0]), np.uint64(work.spans[t, 1])):
        op = operations[index]
        kind = op["kind"]
        if kind == THROUGH_HUBS:
            through_hubs(weights[op["first"] : op["last"]].reshape(n + 1, -1))
            continue
        if kind != MIX:
            step_on_the_rest(op["stepped"])
        if kind == MIX:
            operate(op, False, True, True)
        elif kind == STEP:
            operate(op, True, False, False)
        elif op["last"] - op["first"] == UNROLLED_TERMS:
            operate(op, True, True, False)
        else:
            operate(op, True, True, True)
        if kind != STEP:
            score_the_rest(op["target"])
