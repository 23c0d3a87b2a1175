"""Splitting links into matchings."""

from itertools import count, pairwise

import numpy as np

from eigengossip.core.arrays import Indices


def matchings_of(n: int, links: Indices) -> Indices:
    """Give each link a colour from 0, so that no two at a node share one (Misra and Gries, 1992).

    There are at most one more colours than the largest degree.

    >>> matchings_of(3, np.array([[0, 1], [0, 2], [1, 2]]))
    array([0, 1, 2])
    """
    through: list[dict[int, int]] = [{} for _ in range(n)]  # a node's neighbours, by colour

    def free(*nodes: int) -> int:
        return next(c for c in count() if all(c not in through[node] for node in nodes))

    def paint(a: int, b: int, colour: int) -> None:
        through[a][colour], through[b][colour] = b, a

    def swap_along_path(node: int, first: int, second: int) -> None:
        path = []
        while first in through[node]:
            path.append((node, through[node][first], second))
            other = through[node].pop(first)
            del through[other][first]
            node, first, second = other, second, first
        for step in path:
            paint(*step)

    degrees = np.bincount(links.ravel())
    busiest_first = np.argsort(-degrees[links].max(axis=1), kind="stable")
    for centre, end in links[busiest_first].tolist():
        if (common := free(centre, end)) < degrees.max():
            paint(centre, end, common)
            continue
        # A fan: the colour of each link from the centre is free at the neighbour before.
        fan = [end]
        while (wanted := free(fan[-1])) in through[centre] and through[centre][wanted] not in fan:
            fan.append(through[centre][wanted])
        swap_along_path(centre, wanted, free(centre))
        colour_of = {other: colour for colour, other in through[centre].items()}
        last = next(k for k, node in enumerate(fan) if wanted not in through[node])
        for node, after in pairwise(fan[: last + 1]):
            del through[after][colour_of[after]]
            paint(centre, node, colour_of[after])
        paint(centre, fan[last], wanted)

    colours = {(a, b): colour for a in range(n) for colour, b in through[a].items()}
    return np.unique([colours[a, b] for a, b in links.tolist()], return_inverse=True)[1]
