"""An algorithm's view of a round, on tensors that never leave their device."""

import torch
from torch import Tensor

from eigengossip.algorithms.base import Round, Rows
from eigengossip.torch.engine.kernel import descend_and_mix


class TensorRound(Round):
    """A round whose step size is a tensor."""

    def descend(self, x: Rows, direction: Rows) -> Rows:
        """Return the local update, in one pass over the memory."""
        if self.weight_decay:
            x = (1 - self.step_size * self.weight_decay) * x
        return torch.addcmul(x, direction, self.step_size, value=-1)


class FusedRound(Round):
    """A round of D-SGD on a CPU, which puts off the descent so as to do it while it mixes.

    It overwrites x, and leaves zeros in the gradient.
    """

    def __init__(self, step_size: Tensor, weight_decay: float, matrix: dict[str, Tensor]) -> None:
        super().__init__(step_size, weight_decay, self._descend_and_mix, NotImplemented)
        self._matrix = matrix["entries"].numpy(), matrix["weights"].numpy()

    def descend(self, x: Rows, direction: Rows) -> Rows:
        """Note the direction, and return x as it is."""
        self._direction = direction.numpy()
        return x

    def _descend_and_mix(self, x: Tensor) -> Tensor:
        step_size = self.step_size.numpy()[()]
        decay = type(step_size)(1 - step_size * self.weight_decay)
        descend_and_mix(x.numpy(), self._direction, decay, step_size, *self._matrix)
        return x
