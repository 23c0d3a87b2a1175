"""Objectives of the largest eigenvalue, by a primal-dual interior-point method.

With ``A = W - 11'/n``, it minimises ``f(w) + h(s)`` subject to ``s I - A >= 0`` and
``s I + A >= 0`` in the semidefinite order. The direction is that of Helmberg, Kojima and Monteiro,
with Mehrotra's corrector. Each link adds a term of rank one to A, so the Newton system is an
entrywise product of two small Gram matrices.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

from eigengossip.core.arrays import Array, Indices, Sparse
from eigengossip.design.link_algebra import add_products, dense_laplacian, forms, inverse

MAX_LINKS = 12_000
_MOST_STEPS = 100
_TO_BOUNDARY = 0.95


class State(NamedTuple):
    """A primal-dual point, or a change of one. Matrices are stacked, with one for each sign."""

    x: Array
    slacks: Array
    row_slacks: Array
    duals: Array
    row_duals: Array

    @property
    def duality_gap(self) -> float:
        """The inner product of all slacks with their duals."""
        return float(np.vdot(self.duals, self.slacks) + self.row_duals @ self.row_slacks)

    def moved(self, change: "State", together: bool) -> "State":
        """Go as far along a change as is safe. Primal and dual parts may go unequally far."""
        primal = _step_length(self.slacks, change.slacks, change.row_slacks / self.row_slacks)
        dual = _step_length(self.duals, change.duals, change.row_duals / self.row_duals)
        lengths = [min(primal, dual)] * 5 if together else [primal] * 3 + [dual] * 2
        return State(*(it + k * by for it, k, by in zip(self, lengths, change, strict=True)))


@dataclass(frozen=True, eq=False)
class SemidefiniteProgram:
    """Minimise s subject to ``s I + sign A >= 0`` for each sign, and ``rows @ x <= limits``.

    The variables x are y, which set the link weights, and then s.

    Attributes
    ----------
    derivatives
        The gradient and the Hessian in x of a convex function, to minimise in place of s.
    shares
        The link weights are ``shares @ y``, or y itself if this is None.
    """

    n: int
    links: Indices
    signs: tuple[int, ...]
    rows: Sparse
    limits: Array
    derivatives: Callable[[Array], tuple[Array, Array]] | None = None
    shares: Sparse | None = None

    def disagreement(self, y: Array) -> Array:
        """Return A."""
        return np.eye(self.n) - 1 / self.n - self._laplacian(y)

    def iterates(self, y: Array) -> Iterator[State]:
        """Follow the central path from a strictly feasible y, until rounding stops it."""
        a = self.disagreement(y)
        x = np.append(y, (1 - np.outer(self.signs, np.linalg.eigvalsh(a)).min()) / 2)
        slacks, row_slacks = self._slacks(x[-1], a), self.limits - self.rows @ x
        duals, (gradient, _) = np.linalg.inv(slacks), self._derivatives(x)
        # The barrier must be as steep as the objective is, both in s and in y.
        in_s = gradient[-1] / np.einsum("kii->", duals)
        mu = max(in_s, np.abs(gradient[:-1] * y).sum() / self._barrier_size)
        state = State(x, slacks, row_slacks, mu * duals, mu / row_slacks)
        for _ in range(_MOST_STEPS):
            yield state
            try:
                with np.errstate(divide="raise", invalid="raise"):
                    state = self._advance(state)
            except (np.linalg.LinAlgError, FloatingPointError):
                return

    @property
    def _barrier_size(self) -> int:
        return self.n * len(self.signs) + len(self.limits)

    def _derivatives(self, x: Array) -> tuple[Array, Array | None]:
        return self.derivatives(x) if self.derivatives else (np.r_[0 * x[:-1], 1.0], None)

    def _laplacian(self, y: Array) -> Array:
        return dense_laplacian(self.n, self.links, y if self.shares is None else self.shares @ y)

    def _slacks(self, s: float, a: Array) -> Array:
        return s * np.eye(self.n) + np.multiply.outer(self.signs, a)

    def _adjoint(self, matrices: Array) -> Array:
        """Return the gradient in x of the inner product of these matrices with the slacks."""
        on_links = -forms(np.tensordot(self.signs, matrices, 1), self.links)
        on_y = on_links if self.shares is None else self.shares.T @ on_links
        return np.append(on_y, np.einsum("kii->", matrices))

    def _newton_system(self, state: State, inverses: Array) -> Array:
        count, size = len(self.links), len(state.x)
        system = np.zeros((size, size))
        on_links = system[:-1, :-1] if self.shares is None else np.zeros((count, count))
        for dual, slack_inverse in zip(state.duals, inverses, strict=True):
            add_products(on_links, dual, slack_inverse, self.links)
        if self.shares is not None:
            system[:-1, :-1] = self.shares.T @ on_links @ self.shares
        system[-1] = system[:, -1] = self._adjoint(state.duals @ inverses)
        ratios = sparse.diags_array(state.row_duals / state.row_slacks)
        on_rows = (self.rows.T @ ratios @ self.rows).tocoo()
        system[on_rows.coords] += on_rows.data
        return system

    def _advance(self, state: State) -> State:
        inverses = np.array([_inverse(slack) for slack in state.slacks])
        gradient, hessian = self._derivatives(state.x)
        system = self._newton_system(state, inverses)
        if hessian is not None:
            system += hessian
        factor = linalg.cho_factor(system.T, overwrite_a=True, check_finite=False)

        def direction(targets: Array, row_targets: Array) -> State:
            """Return the change that would take the duals to these targets if x did not move."""
            right = self._adjoint(targets) - self.rows.T @ row_targets - gradient
            x = linalg.cho_solve(factor, right, check_finite=False)
            slacks, row_slacks = self._slacks(x[-1], -self._laplacian(x[:-1])), -(self.rows @ x)
            duals = targets - state.duals @ slacks @ inverses
            row_duals = row_targets - state.row_duals * (1 + row_slacks / state.row_slacks)
            return State(x, slacks, row_slacks, (duals + duals.mT) / 2 - state.duals, row_duals)

        predictor, now = direction(0 * state.duals, 0 * state.row_duals), state.duality_gap
        wanted = now * (state.moved(predictor, hessian is not None).duality_gap / now) ** 2
        if hessian is not None:  # A curved objective needs time, or iterates jam at the boundary.
            wanted = max(wanted, now / 10, min(now, predictor.x @ hessian @ predictor.x))
        mu = wanted / self._barrier_size
        targets = (mu * np.eye(self.n) - predictor.duals @ predictor.slacks) @ inverses
        row_targets = (mu - predictor.row_duals * predictor.row_slacks) / state.row_slacks
        return state.moved(direction(targets, row_targets), hessian is not None)


def require_size(links: int, job: str, remedy: str) -> None:
    """Refuse a Newton system that would be too large."""
    if links > MAX_LINKS:
        raise ValueError(f"{job} takes up to {MAX_LINKS:,} links, not {links:,}; {remedy}.")


def _inverse(matrix: Array) -> Array:
    if (found := inverse(1e6 * matrix)) is None:
        raise np.linalg.LinAlgError
    return 1e6 * found


def _step_length(matrices: Array, changes: Array, row_rates: Array) -> float:
    """Return the share of a change, up to 1, that keeps the matrices and the rows well positive."""
    rates = [
        linalg.eigvalsh(change, matrix, subset_by_index=[0, 0], check_finite=False)[0]
        for matrix, change in zip(matrices, changes, strict=True)
    ]
    return _TO_BOUNDARY / max(-min(*rates, row_rates.min()), _TO_BOUNDARY)
