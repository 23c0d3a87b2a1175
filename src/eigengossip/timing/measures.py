"""Which numbers are the latencies, bandwidths and prices, and what they are in known units.

Each comes as a matrix from row to column, with NaN where nothing was said.
"""

import re
from collections.abc import Sequence
from itertools import combinations
from pathlib import PurePath
from typing import NamedTuple

import numpy as np

from eigengossip.core.arrays import Array
from eigengossip.core.limits import choice
from eigengossip.gossip.listings.columns import Column, best
from eigengossip.io.quantities import TIMES, unit_of
from eigengossip.io.tables import folded
from eigengossip.timing import units
from eigengossip.timing.joining import Source

#: Marfoq et al.'s (2020) fit of latency to the length of a path.
SECONDS_A_KM, SECONDS_A_PATH = 8.5e-6, 0.004
DISTANCE_RULE = "a path as 4 ms plus 8.5 ms for each 1,000 km, one way"


class Measure(NamedTuple):
    """A column, and the source that it is in."""

    source: Source
    column: Column

    def ways(self, values: Array) -> Array:
        """Return the mean of the rows for each way, given a value for each row."""
        n, known = len(self.source.listing.names), ~np.isnan(values)
        keys = self.source.listing.pairs[known] @ [n, 1]
        with np.errstate(invalid="ignore"):
            means = np.bincount(keys, values[known], n * n) / np.bincount(keys, minlength=n * n)
        return means.reshape(n, n)

    def refuse(self, bad: Array, remedy: str) -> None:
        """Raise ValueError about the first bad row, or if no row has a number."""
        listing, amounts = self.source.listing, self.column.amounts
        if (bad := bad | np.isnan(amounts).all()).any():
            ends = " and ".join(listing.names[node] for node in listing.pairs[bad][0])
            value = amounts[bad][0]
            found = "is missing or not a number" if np.isnan(value) else f"is {value:g}"
            raise ValueError(
                f"The {self.column.name} of the link between {ends} {found}; {remedy}."
            )

    def subject(self, plural: str) -> str:
        """Return how a note calls the numbers."""
        if self.column.name == "cost":
            return f"The {plural} in {self.source.name}"
        return f"The links' {self.column.name!r} values"

    @property
    def has_units(self) -> bool:
        """Whether every number but 0 came with a unit."""
        sizes, amounts = self.column.sizes, self.column.amounts
        return sizes is not None and not (np.isnan(sizes) & (amounts > 0)).any()


def named(sources: Sequence[Source], name: str | None) -> list[Measure]:
    """Return the columns of this name, or else the one column of the file of this name."""
    if name is None:
        return []
    every = all_of(sources)
    found = [
        it for it in every if folded(name) in (folded(it.column.name), folded(it.column.caption))
    ]
    found = found or [it for it in every if it.source.name == PurePath(name).name]
    if not found or len({id(it.source) for it in found}) < len(found):
        listed = (
            f"are called {_names(every)}; name one of them" if every else "are none; leave it out"
        )
        raise ValueError(f"No one column is called {name!r}. The links' numbers {listed}.")
    return found


def all_of(sources: Sequence[Source]) -> list[Measure]:
    """Return every column."""
    return [Measure(it, column) for it in sources for column in it.listing.columns.values()]


def picked(
    sources: Sequence[Source], chosen: list[Measure], taken: list[Measure], *roles: str | None
) -> list[Measure]:
    """Return each source's column for a role: the one that was chosen, or else its best."""
    found = list(chosen)
    for source in sources:
        if any(it.source is source for it in chosen):
            continue
        free = (
            it.column for it in all_of([source]) if all(it.column is not x.column for x in taken)
        )
        own = [Measure(source, column) for column in best(free, *roles)]
        if len(own) > 1:
            flags = {
                "latency": "cost (--cost)",
                "bandwidth": "bandwidth_column (--bandwidth-column)",
            }
            remedy = f"pick one with {flags[roles[0]]}" if roles[0] in flags else "keep one"
            raise ValueError(
                f"The {roles[0]} in {source.name} could be {_names(own, ' or ')}; {remedy}."
            )
        found += own
    return found


def refuse_unused_columns(sources: Sequence[Source], taken: list[Measure]) -> None:
    """Raise ValueError if links without a latency have numbers that nothing explains."""
    left = [it for it in all_of(sources) if it.column.role == "other"]
    if left := [it for it in left if all(it.column is not other.column for other in taken)]:
        caption = f" ({left[0].column.caption})" * bool(left[0].column.caption)
        raise ValueError(
            f"{left[0].source.name} has no latency, and {_names(left)}{caption} is not taken for "
            "one. If it is the latency, name it as cost (--cost), or if it is the bandwidth, as "
            "bandwidth_column (--bandwidth-column); or give all links one, as in --latency 20ms."
        )


def latencies(
    measures: list[Measure], unit: str | None, round_trip: bool | None, n: int
) -> tuple[Array, Array, list[str]]:
    """Return one-way seconds, the kilometres of links that have only those, and notes."""
    _refuse_unnamed_duplicates(measures)
    times: dict[tuple[int, bool, bool], list[Array]] = {}
    distances, notes = [], []
    for measure in measures:
        column, subject = measure.column, measure.subject("latencies")
        measure.refuse(
            (column.amounts < 0) | np.isinf(column.amounts),
            "give a number of at least 0, or write 'no route'",
        )
        kind, usual = ("distance", "km") if column.role == "distance" else ("time", "ms")
        own = column.unit(kind) or unit_of(usual)
        if unit is not None and not measure.has_units:
            own = unit_of(choice("latency unit", folded(unit), [*TIMES, "km"]))
        assert own
        ways = measure.ways(column.scaled(own.size))
        if (column.kind or own.kind) == "distance":
            distances.append(ways)
            length = "kilometres" if own.size == 1 else own.text
            notes.append(
                f"{subject} are taken as {length}, and {DISTANCE_RULE}; "
                "--latency-unit ms changes that."
            )
            continue
        halved = column.round_trip if round_trip is None else round_trip
        times.setdefault(column.rank, []).append(ways / (1 + halved))
        way, flag = ("round trips, and halved", "one-way") if halved else ("one-way", "round-trip")
        if measure.has_units:
            notes.append(f"{subject} are taken in their own units, {way}; --{flag} changes that.")
        else:
            flags = f"--latency-unit and --{flag}"
            short = next((key for key, size in TIMES.items() if size == own.size), own.text)
            notes.append(f"{subject} are taken as {short}, {way}; {flags} change that.")
    seconds = first_of([both_ways(_mean(times[rank], n)) for rank in sorted(times)], n)
    return seconds, both_ways(_mean(distances, n)), notes


def _refuse_unnamed_duplicates(measures: list[Measure]) -> None:
    """Two tables of the same ways are more likely a latency and a bandwidth than two samples."""
    for pair in combinations(measures, 2):
        unnamed = [it for it in pair if it.column.role is None]
        if unnamed and not np.isnan(sum(it.ways(it.column.amounts) for it in pair)).all():
            raise ValueError(
                f"{pair[0].source.name} and {pair[1].source.name} list the same links, and "
                f"{unnamed[-1].source.name} does not say what its numbers are; name the file of "
                "bandwidths with --bandwidth-column, or write 'latency (ms)' in its corner."
            )


def bandwidths(measures: list[Measure], unit: str | None, n: int) -> tuple[Array, list[str]]:
    """Return bits a second, and notes."""
    if unit is not None and not measures:
        raise ValueError(
            "The links have no bandwidths, so leave bandwidth_unit out, or name their column "
            "with --bandwidth-column."
        )
    found, notes = [], []
    for measure in measures:
        column = measure.column
        measure.refuse(column.amounts <= 0, "give a number above 0, or leave it empty")
        own = column.unit("rate", "size")
        raw = re.search("raw$", folded(column.name)) or (column.amounts >= 1e6).any()
        text = unit or (own.text if own else "bit/s" if raw else "Mbit/s")
        found.append(
            measure.ways(column.scaled(units.bits_a_second("bandwidth unit", f"1 {text}")))
        )
        if not measure.has_units:
            said = f"are taken as {text}; --bandwidth-unit changes that."
            notes.append(f"{measure.subject('bandwidths')} {said}")
    return both_ways(_mean(found, n)), notes


def prices(measures: list[Measure], n: int) -> Array:
    """Return dollars a GB, only in the ways that were listed."""
    for measure in measures:
        amounts = measure.column.amounts
        measure.refuse((amounts < 0) | np.isinf(amounts), "give dollars a GB, or leave it empty")
    return _mean([it.ways(it.column.amounts) for it in measures], n)


def both_ways(values: Array) -> Array:
    """Give a way that was not listed the value of the way back."""
    return np.where(np.isnan(values), values.T, values)


def first_of(choices: Sequence[Array | float], n: int) -> Array:
    """Return, for each way, the first value that is known."""
    found = np.full((n, n), np.nan)
    for values in choices:
        found = np.where(np.isnan(found), values, found)
    return found


def _mean(tables: list[Array], n: int) -> Array:
    stack = np.reshape(tables, (-1, n, n))
    with np.errstate(invalid="ignore"):
        return np.nansum(stack, axis=0) / (~np.isnan(stack)).sum(axis=0)


def _names(measures: list[Measure], between: str = ", ") -> str:
    return between.join(dict.fromkeys(repr(it.column.name) for it in measures))
