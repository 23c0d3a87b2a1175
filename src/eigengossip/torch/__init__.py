"""Train any PyTorch model on gossip, on a CPU or with CUDA.

>>> import eigengossip as eg
>>> from eigengossip.torch import mlp
>>> sweep = eg.simulate("ring:8", mlp("digits"), rounds=100, batch_size=8, step_size=0.3)
>>> sweep.summary()[0].test_accuracy > 0.85
True
"""

try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ImportError(
        "Neural networks and GPUs need PyTorch; install it with pip install 'eigengossip[torch]'."
    ) from None

from eigengossip.torch.architectures import lenet, mlp
from eigengossip.torch.linear import on_device
from eigengossip.torch.neural import problem

__all__ = ["lenet", "mlp", "on_device", "problem"]
