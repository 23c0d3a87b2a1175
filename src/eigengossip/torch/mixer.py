"""``W @ x`` on the stacked rows of all nodes, with W's structure kept."""

from typing import Any

import numpy as np
from torch import Tensor
from torch.nn import functional

from eigengossip.arrays import Array
from eigengossip.gossip.mixing import Mixing

_DENSE_DEGREE = 8  # With more neighbours than this, and than n / 4, a dense product is faster.


def pieces(mixing: Mixing, dtype: np.dtype[Any], *, rounded_up: bool) -> dict[str, Array]:
    """Return the arrays from which `multiply` applies a matrix.

    With ``rounded_up``, zero weights pad the entries to one of a few lengths, so that a few CUDA
    graphs serve all the draws of random gossip.
    """
    direct, n = mixing.direct, mixing.n
    found: dict[str, Array] = {}
    if mixing.rank:
        found = {"left": mixing.left.astype(dtype), "right": mixing.right.T.astype(dtype)}
    if direct.nnz > n * max(_DENSE_DEGREE, n / 4):
        found["dense"] = direct.toarray().astype(dtype)
    elif direct.nnz:
        padding = 0, -direct.nnz % (n // 4 + 1) if rounded_up else 0
        found["starts"] = direct.indptr[:-1].astype(np.int64)
        found["senders"] = np.pad(direct.indices.astype(np.int64), padding, "edge")
        found["weights"] = np.pad(direct.data.astype(dtype), padding)
    return found


def multiply(matrix: dict[str, Tensor], message: Tensor) -> Tensor:
    """Return ``W @ message``, given the `pieces` of W."""
    x = message.reshape(len(message), -1)
    mixed = None
    if "dense" in matrix:
        mixed = matrix["dense"] @ x
    elif "weights" in matrix:
        # Weighted bags of rows are a CSR product, in one pass and with sums in a fixed order.
        mixed = functional.embedding_bag(
            matrix["senders"], x, matrix["starts"], mode="sum", per_sample_weights=matrix["weights"]
        )
    if "left" in matrix:
        left, hubs = matrix["left"], matrix["right"] @ x
        mixed = left @ hubs if mixed is None else mixed.addmm_(left, hubs)
    assert mixed is not None
    return mixed.view(message.shape)
