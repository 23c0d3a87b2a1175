"""``W @ x`` on the stacked rows of all nodes, with W's structure kept."""

from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from eigengossip.core.arrays import Array
from eigengossip.gossip.mixing import Mixing

_DENSE_DEGREE = 8  # With more neighbours than this, and than n / 4, a dense product is faster.
_WIDEST_BAG = 4096  # On a CPU, embedding_bag unrolls a row into code, which must fit the cache.


def pieces(
    mixing: Mixing, like: Tensor, dtype: np.dtype[Any], *, fused: bool = False
) -> dict[str, Array]:
    """Return the arrays from which `multiply` applies a matrix to rows like these.

    If a compiler has it ``fused`` with the rest of a step, a sum of few terms is written out.
    """
    direct, n = mixing.direct, mixing.n
    found: dict[str, Array] = {}
    if mixing.rank:
        found = {"left": mixing.left.astype(dtype), "right": mixing.right.T.astype(dtype)}
    if direct.nnz > n * max(_DENSE_DEGREE, n / 4):
        found["dense"] = direct.toarray().astype(dtype)
    elif fused and 0 < (most := np.diff(direct.indptr).max()) <= _DENSE_DEGREE:
        places = direct.indptr[:-1] + np.arange(most)[:, None]
        used, places = places < direct.indptr[1:], places.clip(max=direct.nnz - 1)
        found["terms"] = np.where(used, direct.indices[places], np.arange(n)).astype(np.int64)
        found["weights"] = (used * direct.data[places]).astype(dtype)
    elif direct.nnz:
        senders, found["weights"] = direct.indices.astype(np.int64), direct.data.astype(dtype)
        if like.is_cpu and not fused and like.shape[1] > _WIDEST_BAG:
            receivers = np.repeat(np.arange(n), np.diff(direct.indptr))
            found["entries"] = np.stack([receivers, senders])
        else:
            found |= {"senders": senders, "starts": direct.indptr[:-1].astype(np.int64)}
    return found


def multiply(matrix: dict[str, Tensor], message: Tensor) -> Tensor:
    """Return ``W @ message``, given the `pieces` of W."""
    x, n = message.reshape(len(message), -1), len(message)
    mixed = None
    if "dense" in matrix:
        mixed = matrix["dense"] @ x
    elif "terms" in matrix:
        terms = zip(matrix["weights"], matrix["terms"], strict=True)
        mixed = reduce(torch.add, (weights[:, None] * x[senders] for weights, senders in terms))
    elif "entries" in matrix:
        entries, weights = matrix["entries"], matrix["weights"]
        sparse = torch.sparse_coo_tensor(entries, weights, (n, n), check_invariants=False)
        mixed = x.new_empty(x.shape).addmm_(sparse, x, beta=0)
    elif "senders" in matrix:
        # Weighted bags of rows are a CSR product, in one pass and with sums in a fixed order.
        mixed = functional.embedding_bag(
            matrix["senders"], x, matrix["starts"], mode="sum", per_sample_weights=matrix["weights"]
        )
    if "left" in matrix:
        left, hubs = matrix["left"], matrix["right"] @ x
        mixed = left @ hubs if mixed is None else mixed.addmm_(left, hubs)
    assert mixed is not None
    return mixed.view(message.shape)
