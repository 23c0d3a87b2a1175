"""Checking a user's mixing matrix, and mending one that was rounded."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse

from eigengossip.core.arrays import Array, Sparse
from eigengossip.gossip.mixing import TOLERANCE, Mixing
from eigengossip.gossip.network import Network
from eigengossip.gossip.schedules.periodic import Cycle

_STORAGE_ROUNDING = 1e-5  # float32, or six decimals
_TYPED_ROUNDING = 0.05  # two decimals in each of ten entries
_SINKHORN_ROUNDS = 10_000


def square(matrix: Any, gaps: bool = False) -> Sparse:
    """Return a copy as a sparse array of finite floats, or say what is wrong with it.

    With ``gaps``, NaN and infinity mean that there is no link.
    """
    if not sparse.issparse(matrix):
        try:
            matrix = np.asarray(matrix)
        except ValueError:
            raise ValueError("The rows of the matrix differ in length; make it square.") from None
    if matrix.dtype.kind in "OU" and matrix.ndim < 2:
        raise ValueError(
            "A topology is one spec, path, graph or matrix, or the .gossip of a design; to compare "
            "several, pass them one at a time, or as a list to simulate or plot_spectrum."
        )
    if matrix.dtype.kind not in "biuf":
        raise ValueError(f"A matrix must hold real numbers, not {matrix.dtype}.")
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or matrix.shape[0] == 0:
        raise ValueError(
            f"A matrix needs one row and one column for each node, not shape {matrix.shape}."
        )
    matrix = sparse.csr_array(matrix.astype(float))
    matrix.sum_duplicates()
    if gaps:
        matrix.data[~np.isfinite(matrix.data)] = 0
    matrix.eliminate_zeros()
    refuse_entry(matrix, ~np.isfinite(matrix.data), "write 0 where nodes do not talk")
    return matrix


def nearly_stochastic(matrix: Sparse) -> bool:
    """Return whether the rows or the columns sum to 1, but for rounding."""
    return min(_error(matrix.sum(axis)) for axis in (0, 1)) <= _TYPED_ROUNDING


def support(matrices: Sequence[Sparse], names: Sequence[str] | None = None) -> Network:
    """Return the network of the pairs that have an entry in any of the matrices."""
    pairs = np.concatenate([np.column_stack(matrix.nonzero()) for matrix in matrices])
    return Network.from_links(matrices[0].shape[0], pairs, names)


def from_weights(
    matrices: Sequence[Sparse], names: Sequence[str] | None, *, signed: bool, repair: bool
) -> Cycle:
    """Check mixing matrices, and use them in turn."""
    if len({matrix.shape for matrix in matrices}) > 1:
        raise ValueError("The matrices differ in size; give each one the same nodes.")
    for matrix in matrices:
        if not signed:
            remedy = "use signed=True (--signed) if negative weights are meant"
            refuse_entry(matrix, matrix.data < -TOLERANCE, remedy, names)
    mixings = tuple(Mixing.of(_stochastic(matrix, repair)) for matrix in matrices)
    return Cycle(support(matrices, names), mixings)


def from_arcs(arcs: Sparse, network: Network) -> Cycle:
    """Let each node split its value equally between itself and those it sends to.

    ``arcs[i, j]`` is non-zero if ``i`` sends to ``j``.
    """
    reach = ((abs(arcs) + sparse.eye_array(network.n)) > 0).astype(float).T.tocsr()
    return Cycle(network, (Mixing.of(sparse.csr_array(reach / reach.sum(axis=0))),))


def blank_pair(matrix: Any) -> tuple[int, int] | None:
    """Return two nodes whose entries are NaN in both directions, if a dense matrix has any."""
    if sparse.issparse(matrix):
        return None
    blank = np.isnan(np.asarray(matrix, float))
    blank = np.triu(blank & blank.T, 1)
    return divmod(int(blank.argmax()), len(blank)) if blank.any() else None


def refuse_entry(
    matrix: Sparse, bad: Array, remedy: str, names: Sequence[str] | None = None
) -> None:
    """Raise ValueError about the first stored entry that is bad, if any is."""
    if bad.any():
        entries, at = matrix.tocoo(), np.argmax(bad)
        row, column, value = entries.row[at], entries.col[at], entries.data[at]
        ends = (names[row], names[column]) if names else (row, column)
        raise ValueError(f"Entry ({ends[0]}, {ends[1]}) of the matrix is {value:g}; {remedy}.")


def _error(sums: Array) -> float:
    return float(np.abs(sums - 1).max())


def _stochastic(matrix: Sparse, repair: bool) -> Sparse:
    """Return the matrix if its columns sum to 1, mend it if that is allowed, or refuse it."""
    rows, columns = matrix.sum(axis=1), matrix.sum(axis=0)
    allowed = _TYPED_ROUNDING if repair else _STORAGE_ROUNDING
    if _error(columns) > allowed:
        raise ValueError(_not_stochastic(rows, columns))
    doubly = _error(rows) <= allowed
    error = max(_error(columns), _error(rows) if doubly else 0)
    skew = np.abs((matrix - matrix.T).data).max(initial=0)
    if error <= TOLERANCE and not TOLERANCE < skew <= _STORAGE_ROUNDING:
        return matrix

    if skew <= _STORAGE_ROUNDING and matrix.diagonal().any():
        mended = _with_new_diagonal(matrix)
    else:
        mended = _balanced(matrix) if doubly else matrix / columns
    change = np.abs((mended - matrix).data).max(initial=0)
    warnings.warn(
        f"The weights were rounded (a sum was {error:.1e} from 1), which would make a model drift, "
        f"so they were moved by at most {change:.1e} to sum to 1.",
        stacklevel=2,
    )
    return sparse.csr_array(mended)


def _with_new_diagonal(matrix: Sparse) -> Sparse:
    """Give each node the rest of its row, shrinking the links if that would turn it negative."""
    links = (matrix + matrix.T) / 2 - sparse.diags_array(matrix.diagonal())
    if matrix.min() >= 0:
        links /= max(1, links.sum(axis=1).max())
    return links + sparse.diags_array(1 - links.sum(axis=1))


def _balanced(matrix: Sparse) -> Sparse:
    """Rescale rows and columns until both sum to 1 (Sinkhorn), which keeps zeros zero."""
    left = np.ones(matrix.shape[0])
    for _ in range(_SINKHORN_ROUNDS):
        right = 1 / (matrix.T @ left)
        sums = matrix @ right
        if _error(left * sums) < TOLERANCE / 100:
            return sparse.diags_array(left) @ matrix @ sparse.diags_array(right)
        left = 1 / sums
    raise ValueError(
        "No rescaling of these weights makes every row and column sum to 1; "
        "give them with more digits."
    )


def _not_stochastic(rows: Array, columns: Array) -> str:
    worst = int(np.argmax(np.abs(columns - 1)))
    found = f"The matrix is not stochastic: column {worst} sums to {columns[worst]:.6g}, not 1"
    if _error(columns) <= _TYPED_ROUNDING:
        return f"{found}; if the weights are rounded, use repair=True (--repair) to mend them."
    if _error(rows) <= _TYPED_ROUNDING:
        return (
            f"{found}, so gossip would not keep the mean; balance the columns too, or use "
            "read_as='adjacency' (--read-as adjacency) to weigh its links afresh."
        )
    return (
        f"{found}; correct the weights, or use read_as='adjacency' or 'costs' (--read-as) "
        "if it holds links instead."
    )
