"""Schedules, and those that repeat: one mixing matrix, or several in turn."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from eigengossip.core.arrays import Array, Indices
from eigengossip.core.limits import require_memory
from eigengossip.gossip.mixing import TOLERANCE, Mixing
from eigengossip.gossip.network import Network, components
from eigengossip.spectral import spectrum
from eigengossip.spectral.spectrum import ClosedForm, Spectrum


class Degrees(NamedTuple):
    """The mean number of messages a node sends in one step, and the most it sends or receives."""

    messages: float
    max_degree: int


@dataclass(frozen=True, eq=False)
class Schedule(ABC):
    """The matrix of each gossip step, on a network that has every link the steps use."""

    network: Network

    @abstractmethod
    def mixing(self, t: int, seed: int) -> Mixing:
        """Return the matrix of step ``t``."""

    @property
    def period(self) -> int | None:
        """The number of matrices that repeat, or None if they do not."""
        return None

    def degrees(self) -> Degrees:
        """Count the messages, which by default are one each way on every link."""
        return Degrees(2 * self.network.link_count / self.network.n, self.network.max_degree)

    @property
    def symmetric(self) -> bool:
        """Whether every matrix is symmetric."""
        return True

    @property
    def doubly_stochastic(self) -> bool:
        """Whether every row of every matrix sums to 1, as every column does."""
        return True

    @property
    def connected(self) -> bool:
        """Whether every node hears from every other, sooner or later."""
        return self.network.connected

    def components(self) -> Indices:
        """Return a label for each node, from 0, that is equal where nodes hear from each other."""
        return components(self.network.n, self.network.links)

    @property
    def closed_form(self) -> ClosedForm | None:
        """The spectrum of ``I - W``, if there is one symmetric W and it has a closed form."""
        return None


class Static(Schedule):
    """One matrix, which is built when it is first needed."""

    period = 1

    def mixing(self, t: int, seed: int) -> Mixing:
        """Return the one matrix."""
        return self._mixing

    @property
    @abstractmethod
    def _mixing(self) -> Mixing: ...


@dataclass(frozen=True, eq=False)
class Uniform(Static):
    """The same weight on every link."""

    weight: float

    @cached_property
    def _mixing(self) -> Mixing:
        n = self.network.n
        if self.network.complete and n > 3:
            return Mixing.averaging(n, n * self.weight)
        return Mixing.from_links(n, self.network.links, self.weight)

    @property
    def closed_form(self) -> ClosedForm | None:
        """The network's spectrum, times the weight."""
        return None if self.network.spectrum is None else self._spectrum

    def _spectrum(self) -> Iterator[Spectrum]:
        assert self.network.spectrum is not None
        for rates, counts in self.network.spectrum():
            rates = self.weight * rates  # (1/n) n must be 1 exactly, for a gain of exactly 0.
            yield Spectrum(np.where(np.abs(rates - 1) < 1e-15, 1.0, rates), counts)


@dataclass(frozen=True, eq=False)
class Cycle(Schedule):
    """Given matrices, in turn. A single one is static gossip."""

    mixings: tuple[Mixing, ...]

    @property
    def period(self) -> int:
        """The number of matrices."""
        return len(self.mixings)

    def mixing(self, t: int, seed: int) -> Mixing:
        """Return the matrix whose turn it is."""
        return self.mixings[t % self.period]

    def degrees(self) -> Degrees:
        """Count the entries off the diagonal."""
        totals, degrees = zip(*(mixing.degrees() for mixing in self.mixings), strict=True)
        return Degrees(sum(totals) / (self.period * self.network.n), max(degrees))

    @property
    def symmetric(self) -> bool:
        """Whether every matrix is symmetric."""
        return all(mixing.symmetric for mixing in self.mixings)

    @property
    def doubly_stochastic(self) -> bool:
        """Whether every row of every matrix sums to 1."""
        return all(mixing.doubly_stochastic for mixing in self.mixings)

    @cached_property
    def connected(self) -> bool:
        """Whether the links that carry weight lead from every node to every other."""
        return any(mixing.rank for mixing in self.mixings) or not self.components().any()

    def components(self) -> Indices:
        """Return the strong components of the links that carry weight."""
        used = sum(abs(mixing.direct) for mixing in self.mixings)
        return connected_components(used, connection="strong")[1]


class Shifts(NamedTuple):
    """A circulant matrix: node ``i`` gives these weights to nodes ``i + offsets``.

    The offsets are distinct and lie in ``1 .. n - 1``. The node keeps the rest of its row.
    """

    offsets: Indices
    weights: Array

    def mixing(self, n: int) -> Mixing:
        """Write the matrix out."""
        width = len(self.offsets) + 1
        require_memory(40 * n * width, f"Mixing {n:,} nodes", "use a smaller topology")
        columns = (np.arange(n)[:, None] + np.append(self.offsets, 0)) % n
        values = np.tile(np.append(self.weights, 1 - self.weights.sum()), n)
        matrix = sparse.csr_array((values, columns.ravel(), width * np.arange(n + 1)), shape=(n, n))
        matrix.sort_indices()
        return Mixing.of(matrix)

    def is_symmetric(self, n: int) -> bool:
        """Return whether each offset has its opposite, at the same weight."""
        weight_of = dict(zip(self.offsets.tolist(), self.weights.tolist(), strict=True))
        return all(
            math.isclose(weight_of.get(n - u, 0), w, abs_tol=TOLERANCE)
            for u, w in weight_of.items()
        )


@dataclass(frozen=True, eq=False)
class Circulants(Schedule):
    """Circulant matrices in turn. Fourier modes diagonalise them all, at any size."""

    shifts: tuple[Shifts, ...]

    @property
    def period(self) -> int:
        """The number of matrices."""
        return len(self.shifts)

    def mixing(self, t: int, seed: int) -> Mixing:
        """Return the matrix whose turn it is."""
        return self._mixings[t % self.period]

    @cached_property
    def _mixings(self) -> list[Mixing]:
        return [shifts.mixing(self.network.n) for shifts in self.shifts]

    def degrees(self) -> Degrees:
        """Count one message for each offset."""
        degrees = [len(shifts.offsets) for shifts in self.shifts]
        return Degrees(sum(degrees) / self.period, max(degrees))

    @property
    def symmetric(self) -> bool:
        """Whether every matrix is symmetric."""
        return all(shifts.is_symmetric(self.network.n) for shifts in self.shifts)

    @property
    def closed_form(self) -> ClosedForm | None:
        """The spectrum, if there is one symmetric matrix."""
        return self._spectrum if self.period == 1 and self.symmetric else None

    def _spectrum(self) -> Iterator[Spectrum]:
        for rates, counts in spectrum.circulant(self.network.n, *self.shifts[0]):
            yield Spectrum(rates.real, counts)


@dataclass(frozen=True, eq=False)
class Bulk(Static):
    """``W = lambda I + (1 - lambda) 11'/n + (lambda_2 - lambda) vv'``, on a complete network.

    This is the paper's Appendix F: a spectral gap, with all later eigenvalues made equal.

    Attributes
    ----------
    slowest_rate, bulk_rate
        ``1 - lambda_2`` and ``1 - lambda``.
    mode
        v, which has length 1 and sums to 0.
    """

    slowest_rate: float
    bulk_rate: float
    mode: Array

    @cached_property
    def _mixing(self) -> Mixing:
        """A multiple of the identity plus rank two."""
        n = self.network.n
        left = np.column_stack([np.ones(n), self.mode])
        right = left * [self.bulk_rate / n, self.bulk_rate - self.slowest_rate]
        return Mixing((1 - self.bulk_rate) * sparse.eye_array(n, format="csr"), left, right)

    @property
    def closed_form(self) -> ClosedForm:
        """Two rates."""
        return self._spectrum

    def _spectrum(self) -> Iterator[Spectrum]:
        rates = np.array([self.slowest_rate, self.bulk_rate])
        yield Spectrum(rates, np.array([1.0, self.network.n - 2]))

    def lowest_entry(self) -> float:
        """Return the lowest entry of W. Off the diagonal, it joins two of the extremes of v."""
        extremes = np.sort(self.mode)[[0, 1, -2, -1]]
        products = extremes[[0, 0, 2]] * extremes[[1, 3, 3]]
        share, weight = self.bulk_rate / self.network.n, self.bulk_rate - self.slowest_rate
        diagonal = 1 - self.bulk_rate + weight * self.mode**2
        return share + float(min(diagonal.min(), (weight * products).min()))
