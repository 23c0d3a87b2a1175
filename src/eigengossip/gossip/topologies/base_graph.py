"""The Base-(k+1) graph of Takezawa et al. (2023): exact averaging in few rounds, for any n.

A schedule is a list of rounds. A round is a list of patches, and a patch is an array of links with
the weight that they share. Self weights fill each row to 1.
"""

from itertools import count
from math import prod
from typing import TypeAlias

import numpy as np

from eigengossip.core.arrays import Indices
from eigengossip.gossip.mixing import Mixing

_Round: TypeAlias = list[tuple[Indices, float]]


def base_rounds(n: int, degree: int) -> list[Mixing]:
    """Return matrices, each of at most this degree, whose product averages exactly."""
    degree = min(degree, n - 1)
    groups = np.arange(n).reshape(prod(_factors(n, degree)), -1)
    rounds = _simple(groups, degree) + _hyper_hypercube(groups.T, degree)
    rounds = min(rounds, _simple(groups.reshape(1, n), degree), key=len)
    return [_mixing(n, patches) for patches in rounds or [[]]]


def _mixing(n: int, patches: _Round) -> Mixing:
    links = np.concatenate([np.empty((0, 2), int), *(links for links, _ in patches)])
    weights = np.repeat(
        [weight for _, weight in patches], [len(links) for links, _ in patches] or 0
    )
    return Mixing.from_links(n, links, weights)


def _factors(size: int, degree: int) -> list[int]:
    """Split off factors of at most ``degree + 1``, large ones first, and return them ascending."""
    factors = []
    for factor in range(degree + 1, 1, -1):
        while size % factor == 0:
            factors.append(factor)
            size //= factor
    return factors[::-1]


def _cliques(groups: Indices) -> tuple[Indices, float]:
    """Average uniformly along the last axis."""
    size = groups.shape[-1]
    return groups[..., np.column_stack(np.triu_indices(size, 1))].reshape(-1, 2), 1 / size


def _hyper_hypercube(groups: Indices, degree: int) -> list[_Round]:
    """Average each row, whose length has small factors only, one mixed-radix digit a round."""
    rounds, stride = [], 1
    for factor in _factors(groups.shape[1], degree):
        rounds.append([_cliques(groups.reshape(-1, factor, stride).swapaxes(1, 2))])
        stride *= factor
    return rounds


def _simple(groups: Indices, degree: int) -> list[_Round]:
    """Average each row, of any length, in blocks that follow its digits in base ``degree + 1``."""
    copies, size = groups.shape
    if prod(_factors(size, degree)) == size:
        return _hyper_hypercube(groups, degree)

    blocks, start = [], 0  # each of shape (copies, parts, nodes of a part)
    top = next(power for power in count() if (degree + 1) ** (power + 1) > size)
    for part in ((degree + 1) ** power for power in range(top, -1, -1)):
        if parts := (size - start) // part:
            blocks.append(groups[:, start : start + parts * part].reshape(copies, parts, part))
            start += parts * part

    of_blocks = [_hyper_hypercube(block.reshape(copies, -1), degree) for block in blocks]
    of_parts = [
        _hyper_hypercube(block.reshape(-1, block.shape[2]), degree) or own
        for block, own in zip(blocks, of_blocks, strict=True)
    ]
    rounds = [
        [patch for own in of_blocks if own for patch in own[t % len(own)]]
        for t in range(len(of_blocks[0]))
    ]
    last = len(blocks) - 1
    for j in range(top + 1):
        patches = _exchange(blocks[j], blocks[:j:-1], degree) if j < last else []
        for level, own in enumerate(of_parts):
            first_turn = min(level + 1, last)
            if own and j >= first_turn:
                patches += own[(j - first_turn) % len(own)]
        rounds.append(patches)
    return rounds


def _exchange(block: Indices, smaller: list[Indices], degree: int) -> _Round:
    """Link each node of the smaller blocks to every part of a block, to equalise their means."""
    copies, parts, part = block.shape
    outsiders = np.concatenate([other.reshape(copies, 1, -1) for other in smaller], axis=2)
    linked = outsiders.shape[2]
    pairs = np.stack(np.broadcast_arrays(outsiders, block[:, :, ::-1][:, :, :linked]), axis=-1)
    idle = block[:, :, : part - linked].reshape(copies, -1)
    full = idle.shape[1] // (degree + 1) * (degree + 1)
    patches = [
        (pairs.reshape(-1, 2), part / (parts * part + linked)),
        _cliques(idle[:, :full].reshape(-1, degree + 1)),
    ]
    return [*patches, _cliques(idle[:, full:])] if full < idle.shape[1] else patches
