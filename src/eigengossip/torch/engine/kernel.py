"""The engine for long runs on a CPU, whose steps take one pass over the memory.

At small batches a round is bound by how often it reads the parameters. PyTorch takes four passes
for what D-SGD does here in one, and a dozen for Adam.
"""

from dataclasses import dataclass, replace

import numba
import numpy as np

from eigengossip.algorithms.parts.optimizers import Adam, Optimizer
from eigengossip.algorithms.round import Round
from eigengossip.algorithms.rows import Rows, State
from eigengossip.algorithms.rules.dsgd import DDP, DSGD
from eigengossip.core.arrays import Array, Indices
from eigengossip.simulation.engines.coded import CpuRound
from eigengossip.simulation.recipe import Recipe
from eigengossip.torch.engine.stacked import TorchEngine
from eigengossip.torch.engine.task import TorchTask

_TILE_NUMBERS = 2**16  # of all nodes together, which stay in the cache
_NARROWEST_TILE = 64


class KernelEngine(TorchEngine):
    """Puts Numba's kernels in the place of D-SGD's round, Adam's step and the block codecs."""

    round_type = CpuRound

    def __init__(self, task: TorchTask, recipe: Recipe, threads: int) -> None:
        super().__init__(task, recipe, threads)
        parts = recipe.parts
        self._is_dsgd = parts.is_dsgd and recipe.gossip.doubly_stochastic
        if isinstance(parts.rule, DSGD | DDP) and isinstance(parts.optimizer, Adam):
            self._parts = replace(parts, optimizer=FusedAdam(parts.optimizer))

    def _take_round(self) -> float:
        if not self._is_dsgd or (matrix := self._matrix()).keys() != {"entries", "weights"}:
            return super()._take_round()
        self._differentiate(self._gradient)
        step_size = self._inputs["step_size"].numpy()[()]
        decay = type(step_size)(1 - step_size * self._recipe.weight_decay)
        arrays = self._x, self._gradient, matrix["entries"], matrix["weights"]
        _descend_and_mix(*(tensor.numpy() for tensor in arrays), decay, step_size)
        return self._x[0].nbytes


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
    decay, l2, beta1, rest1, beta2, rest2, step_size, correction, epsilon = numbers
    for k in range(len(x)):
        penalised = gradient[k] + l2 * x[k]
        mean[k] = first = beta1 * mean[k] + rest1 * penalised
        square[k] = second = beta2 * square[k] + rest2 * penalised * penalised
        x[k] = decay * x[k] - step_size * first / (np.sqrt(second * correction) + epsilon)


@numba.njit(cache=True, nogil=True)
def _descend_and_mix(
    x: Array, gradient: Array, entries: Indices, weights: Array, decay: float, step_size: float
) -> None:
    """Set ``x`` to ``W (decay x - step_size gradient)``, and the gradient to zero.

    ``entries`` holds the receiver and the sender of each of W's ``weights``.
    """
    n, d = x.shape
    tile = np.empty((n, max(_NARROWEST_TILE, _TILE_NUMBERS // n)), x.dtype)
    for start in range(0, d, tile.shape[1]):
        width = min(tile.shape[1], d - start)
        for node in range(n):
            own, direction, stepped = x[node, start:], gradient[node, start:], tile[node]
            for k in range(width):
                stepped[k] = decay * own[k] - step_size * direction[k]
                own[k] = direction[k] = 0
        for entry, weight in enumerate(weights):
            own, received = x[entries[0, entry], start:], tile[entries[1, entry]]
            for k in range(width):
                own[k] += weight * received[k]
