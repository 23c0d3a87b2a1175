"""Objectives of the largest eigenvalue, by a primal-dual interior-point method.

With ``A = W - 11'/n``, it minimises ``f(w) + h(s)`` subject to ``s I - A >= 0`` and
``s I + A >= 0`` in the semidefinite order. The direction is that of Helmberg, Kojima and Monteiro,
with Mehrotra's corrector. Each link adds a term of rank one to A, so the Newton system is an
entrywise product of two small Gram matrices.
"""

import math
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
    """A strictly feasible x = (y, s), and the multipliers of the matrices and the rows."""

    x: Array
    duals: list[Array]
    multipliers: Array


@dataclass(frozen=True, eq=False)
class SemidefiniteProgram:
    """Minimise s subject to ``s I + sign A >= 0`` for each sign, and ``rows @ x <= limits``.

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
        top = max((-sign * np.linalg.eigvalsh(self.disagreement(y))).max() for sign in self.signs)
        x = np.append(y, (1 + top) / 2)
        duals = [np.linalg.inv(matrix) for matrix in self._slacks(x)]
        gradient, limits = self._derivatives(x)[0], self.n * len(duals) + len(self.limits)
        # The barrier must be as steep as the objective is in both s and y.
        barrier_weight = max(
            gradient[-1] / sum(map(np.trace, duals)), abs(gradient[:-1] * y).sum() / limits
        )
        state = State(
            x,
            [barrier_weight * dual for dual in duals],
            barrier_weight / (self.limits - self.rows @ x),
        )
        for _ in range(_MOST_STEPS):
            yield state
            try:
                with np.errstate(divide="raise", invalid="raise"):
                    state = self._advance(state)
            except (np.linalg.LinAlgError, FloatingPointError):
                return

    def _derivatives(self, x: Array) -> tuple[Array, Array | None]:
        return self.derivatives(x) if self.derivatives else (np.r_[0 * x[:-1], 1.0], None)

    def _laplacian(self, y: Array) -> Array:
        return dense_laplacian(self.n, self.links, y if self.shares is None else self.shares @ y)

    def _slacks(self, x: Array) -> list[Array]:
        a = self.disagreement(x[:-1])
        return [x[-1] * np.eye(self.n) + sign * a for sign in self.signs]

    def _adjoint(self, matrices: list[Array]) -> Array:
        """Return the gradient in x of the inner product of these matrices with the slacks."""
        pairs = zip(self.signs, matrices, strict=True)
        on_links = -sum(sign * forms(matrix, self.links) for sign, matrix in pairs)
        on_y = on_links if self.shares is None else self.shares.T @ on_links
        return np.append(on_y, sum(map(np.trace, matrices)))

    def _system(self, state: State, inverses: list[Array], row_slacks: Array) -> Array:
        count, size = len(self.links), len(state.x)
        system = np.zeros((size, size))
        on_links = system[:-1, :-1] if self.shares is None else np.zeros((count, count))
        for dual, slack_inverse in zip(state.duals, inverses, strict=True):
            add_products(on_links, dual, slack_inverse, self.links)
        if self.shares is not None:
            system[:-1, :-1] = self.shares.T @ on_links @ self.shares
        system[-1] = system[:, -1] = self._adjoint(list(map(np.matmul, state.duals, inverses)))
        barrier = (
            self.rows.T @ sparse.diags_array(state.multipliers / row_slacks) @ self.rows
        ).tocoo()
        system[barrier.coords] += barrier.data
        return system

    def _advance(self, state: State) -> State:
        x, duals, multipliers = state
        slacks, row_slacks = self._slacks(x), self.limits - self.rows @ x
        inverses = [_inverse(slack) for slack in slacks]
        gradient, hessian = self._derivatives(x)
        system = self._system(state, inverses, row_slacks)
        if hessian is not None:
            system += hessian
        factor = linalg.cho_factor(system.T, overwrite_a=True, check_finite=False)

        def direction(targets: list[Array], row_targets: Array) -> tuple[State, list[Array], Array]:
            """Return the change that takes the multipliers to these targets, if x did not move."""
            right = self._adjoint(targets) - self.rows.T @ row_targets - gradient
            move = linalg.cho_solve(factor, right, check_finite=False)
            shrunk, widened = self._laplacian(move[:-1]), -(self.rows @ move)
            grown = [move[-1] * np.eye(self.n) - sign * shrunk for sign in self.signs]
            parts = zip(targets, duals, grown, inverses, strict=True)
            changes = [_symmetric(to - dual @ g @ inv) - dual for to, dual, g, inv in parts]
            return (
                State(
                    move, changes, row_targets - multipliers - multipliers * widened / row_slacks
                ),
                grown,
                widened,
            )

        def lengths(change: State, grown: list[Array], widened: Array) -> tuple[float, float]:
            primal = _step_length(slacks, grown, row_slacks, widened)
            dual = _step_length(duals, change.duals, multipliers, change.multipliers)
            return (primal, dual) if hessian is None else (min(primal, dual),) * 2

        predictor, grown, widened = direction([0 * dual for dual in duals], 0 * multipliers)
        primal, dual = lengths(predictor, grown, widened)
        now = sum(map(np.vdot, duals, slacks)) + multipliers @ row_slacks
        then = (multipliers + dual * predictor.multipliers) @ (row_slacks + primal * widened) + sum(
            np.vdot(old + dual * change, slack + primal * more)
            for old, change, slack, more in zip(duals, predictor.duals, slacks, grown, strict=True)
        )
        # A curved objective needs time to settle, or the iterates jam against the boundary.
        unsettled = (
            0 if hessian is None else max(now / 10, min(now, predictor.x @ hessian @ predictor.x))
        )
        barrier_weight = max((then / now) ** 2 * now, unsettled) / (
            self.n * len(duals) + len(row_slacks)
        )
        targets = [
            (barrier_weight * np.eye(self.n) - change @ more) @ inv
            for change, more, inv in zip(predictor.duals, grown, inverses, strict=True)
        ]
        change, grown, widened = direction(
            targets, (barrier_weight - predictor.multipliers * widened) / row_slacks
        )
        primal, dual = lengths(change, grown, widened)
        moved = [old + dual * more for old, more in zip(duals, change.duals, strict=True)]
        return State(x + primal * change.x, moved, multipliers + dual * change.multipliers)


def require_size(links: int, job: str, remedy: str) -> None:
    """Refuse a Newton system that would be too large."""
    if links > MAX_LINKS:
        raise ValueError(f"{job} takes up to {MAX_LINKS:,} links, not {links:,}; {remedy}.")


def _inverse(matrix: Array) -> Array:
    if (found := inverse(1e6 * matrix)) is None:
        raise np.linalg.LinAlgError
    return 1e6 * found


def _symmetric(matrix: Array) -> Array:
    return (matrix + matrix.T) / 2


def _step_length(matrices: list[Array], changes: list[Array], numbers: Array, more: Array) -> float:
    """Return the share of a change, up to 1, that keeps matrices and numbers well positive."""
    rates = [
        linalg.eigvalsh(change, matrix, subset_by_index=[0, 0], check_finite=False)[0]
        for matrix, change in zip(matrices, changes, strict=True)
    ]
    fastest = -min(*rates, (more / numbers).min(initial=math.inf))
    return _TO_BOUNDARY / max(fastest, _TO_BOUNDARY)
