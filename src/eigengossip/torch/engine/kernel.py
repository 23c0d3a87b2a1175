"""Steps in one pass over the memory of a CPU.

At small batches a round is bound by how often it sweeps the parameters, and PyTorch takes four
sweeps for what D-SGD does here in one, and a dozen for Adam.
"""

from dataclasses import dataclass

import numba
import numpy as np
from torch import Tensor

from eigengossip.algorithms.parts.optimizers import Adam, Optimizer
from eigengossip.algorithms.round import Round
from eigengossip.algorithms.rows import Rows, State
from eigengossip.core.arrays import Array, Indices
from eigengossip.core.simd import STRIP_BYTES, add_scaled, load, scale, store

_TILE_NUMBERS = 2**16  # of all nodes together, which stay in the cache


def dsgd(
    x: Tensor, gradient: Tensor, step_size: Tensor, decay: float, entries: Tensor, weights: Tensor
) -> None:
    """Take a round of D-SGD in place, given a weight decay and the `mixer.pieces` of W."""
    size = step_size.numpy()[()]
    kept = type(size)(1 - size * decay)
    descend_and_mix(x.numpy(), gradient.numpy(), kept, size, entries.numpy(), weights.numpy())


@dataclass(frozen=True)
class FusedAdam(Optimizer):
    """An `Adam` that overwrites x and its state, for a rule that needs the old ones no more."""

    plain: Adam

    def descend(self, x: Rows, gradient: Rows, state: State, now: Round) -> tuple[Rows, State]:
        """Take one step."""
        adam, size = self.plain, float(now.step_size)
        first, second = (
            float(state[key].mul_(beta).add_(1 - beta)[0, 0])
            for key, beta in (("mean_weight", adam.beta1), ("square_weight", adam.beta2))
        )
        decay = (1 - size * now.weight_decay, 0) if adam.decoupled else (1, now.weight_decay)
        betas = adam.beta1, 1 - adam.beta1, adam.beta2, 1 - adam.beta2
        arrays = [t.view(-1).numpy() for t in (x, gradient, state["mean"], state["square"])]
        numbers = *decay, *betas, size / first, 1 / second, adam.epsilon
        _adam(*arrays, np.array(numbers, arrays[0].dtype))
        return x, state


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _adam(x: Array, gradient: Array, mean: Array, square: Array, numbers: Array) -> None:
    kept, l2, beta1, rest1, beta2, rest2, size, unbiased, epsilon = numbers
    for k in range(len(x)):
        slope = gradient[k] + l2 * x[k]
        mean[k] = first = beta1 * mean[k] + rest1 * slope
        square[k] = second = beta2 * square[k] + rest2 * slope * slope
        x[k] = kept * x[k] - size * first / (np.sqrt(second * unbiased) + epsilon)


@numba.njit(cache=True, nogil=True)
def descend_and_mix(
    x: Array, gradient: Array, decay: float, step_size: float, entries: Indices, weights: Array
) -> None:
    """Set ``x`` to ``W (decay x - step_size gradient)``, and the gradient to zero.

    ``entries`` holds the receiver and the sender of each of W's weights, in order of receivers.
    Every node has one at least, as its row sums to 1.
    """
    (n, d), strip = x.shape, STRIP_BYTES // x.itemsize
    width = max(1, _TILE_NUMBERS // n // strip) * strip
    moved = np.empty((n, width), x.dtype)
    bounds, senders = np.searchsorted(entries[0], np.arange(n + 1)), entries[1]
    for start in range(0, d, width):
        size = min(width, d - start)
        whole = size - size % strip
        for node in range(n):
            own, slope, tile = x[node, start:], gradient[node, start:], moved[node]
            for k in range(size):
                tile[k], slope[k] = decay * own[k] - step_size * slope[k], 0
        for node in range(n):
            first, last = bounds[node], bounds[node + 1]
            for k in range(0, whole, strip):
                total = scale(weights[first], load(moved, (senders[first], k)))
                for term in range(first + 1, last):
                    total = add_scaled(total, weights[term], load(moved, (senders[term], k)))
                store(x, (node, start + k), total)
            for k in range(whole, size):
                x[node, start + k] = 0
                for term in range(first, last):
                    x[node, start + k] += weights[term] * moved[senders[term], k]
