"""An algorithm's view of a round, on tensors that never leave their device."""

import torch
from torch import Tensor

from eigengossip.algorithms.base import Round, Rows
from eigengossip.torch.kernel import descend_and_mix

# SplitMix64's constants, as the signed integers that PyTorch computes with.
_GOLDEN = 0x9E3779B97F4A7C15 - 2**64
_SCRAMBLES = (30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64)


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


def uniform(keys: Tensor, like: Tensor) -> Tensor:
    """Return what `draws.uniform` does, with each row's bits as keys and the column as counter."""
    z = keys[:, None] + torch.arange(1, like.shape[1] + 1, device=like.device) * _GOLDEN
    for shift, factor in _SCRAMBLES:
        z.bitwise_xor_(_shifted(z, shift)).mul_(factor)
    z.bitwise_xor_(_shifted(z, 31))
    numbers = _shifted(z, 12).double().add_(0.5).mul_(2.0**-52).to(like.dtype)
    return numbers.clamp_(max=1 - torch.finfo(like.dtype).eps / 2)  # Float32 may round up to 1.


def _shifted(z: Tensor, places: int) -> Tensor:
    """Shift right as if there were no sign."""
    return (z >> places).bitwise_and_(2 ** (64 - places) - 1)
