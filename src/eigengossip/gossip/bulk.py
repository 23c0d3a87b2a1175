"""The paper's Appendix F: a topology's spectral gap, with all later eigenvalues made equal."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from eigengossip.core.arrays import Array
from eigengossip.gossip.mixing import Mixing
from eigengossip.gossip.schedules import Static
from eigengossip.spectral.spectrum import ClosedForm, Spectrum


@dataclass(frozen=True, eq=False)
class Bulk(Static):
    """``W = lambda I + (1 - lambda) 11'/n + (lambda_2 - lambda) vv'``, on a complete network.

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
