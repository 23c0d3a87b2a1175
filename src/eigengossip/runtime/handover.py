"""A model with its algorithm's state, as one site hands it to another.

It has the form that a site of one rank would give it. A large one waits in temporary files.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from eigengossip.algorithms.rows import State, prefixed, within
from eigengossip.core.mapped import spooled
from eigengossip.core.tensors import Tensors
from eigengossip.runtime.network.payloads import SPOOLED_BYTES
from eigengossip.runtime.row import Row, copy, refill
from eigengossip.runtime.shards.placement import Holding, Placement, SpreadState
from eigengossip.runtime.shards.share import Share
from eigengossip.runtime.shards.spread import Holder, Spread
from eigengossip.runtime.sites.tensors import tensors_of
from eigengossip.runtime.view import View

_NOTHING = Share((), 0)


def exported(view: View, buffers: Tensors, state: State) -> Tensors:
    """Return copies on the host of the site's first rank, and nothing on the others."""
    weights, first = view.spread(view.trained, view.weights), view.ranks.rank == 0

    def allocate(key: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        if first and 16 * weights.width > SPOOLED_BYTES:
            return tensors_of(spooled([math.prod(shape) * dtype.itemsize]), [(dtype, shape)])[0]
        return torch.empty(shape, dtype=dtype)

    own = view.spread_state(state)
    others = [Placement(_NOTHING, _NOTHING)] * (view.ranks.size - 1)
    model = allocate("", (1, weights.width * first), weights.dtype)
    shares = [Share.whole(weights.width), *(it.held for it in others)]
    for span, values in weights.dealt(shares):
        Row([model])[span] = values
    moved = own.moved([Placement.whole(own.width), *others], allocate)
    if not first:
        return {}
    copies = {key: copy(allocate(key, it.shape, it.dtype), it) for key, it in buffers.items()}
    return {"model": model} | prefixed(copies, "buffer.") | prefixed(moved, "state.")


def adopted(view: View, buffers: Tensors, tensors: Tensors) -> State:
    """Set the weights and buffers from what the first rank has, and return this rank's state."""

    def spread(state: State) -> SpreadState:
        width, fragments = view.width(view.distinct), len(view.columns.fragments)
        return SpreadState(
            view.ranks, [Holding(0, Placement.whole(width), state)], width, fragments
        )

    state, width = spread(within(tensors, "state.")), tensors["model"].shape[1]
    holder = Holder(0, Share.whole(width), Row([tensors["model"]]))
    model = Spread(view.ranks, [holder], width, "the taking of a model")
    for span, values in model.dealt(view.shares(view.trained)):
        view.weights[span] = values
    view.row.restart()
    for name, buffer in buffers.items():
        if (saved := tensors.get("buffer." + name)) is not None:
            refill(buffer, spread({name: saved}).copied(name, view.allocate))
    return state.moved(view.placements, view.allocate)
