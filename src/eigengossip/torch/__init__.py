"""Train any PyTorch model on gossip: in the simulator, or for real on ``torch.distributed``.

>>> import eigengossip as eg
>>> from eigengossip.torch import mlp
>>> sweep = eg.simulate("ring:8", mlp("digits"), rounds=100, batch_size=8, step_size=0.3)
>>> sweep.summary()[0].test_accuracy > 0.85
True
"""

import lazy_loader

try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ImportError(
        "Neural networks and GPUs need PyTorch; install it with pip install 'eigengossip[torch]'."
    ) from None

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
