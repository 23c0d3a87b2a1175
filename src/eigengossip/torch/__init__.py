"""Train any PyTorch model on gossip: in the simulator, or for real on ``torch.distributed``.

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
from eigengossip.torch.ranks.checkpoints import load_checkpoint, save_checkpoint
from eigengossip.torch.ranks.launch import join
from eigengossip.torch.ranks.optimizer import GossipOptimizer
from eigengossip.torch.ranks.peers import PeerError
from eigengossip.torch.ranks.probing import probe
from eigengossip.torch.ranks.survivors import PeerWarning
from eigengossip.torch.ranks.training import train

__all__ = [
    "GossipOptimizer",
    "PeerError",
    "PeerWarning",
    "join",
    "lenet",
    "load_checkpoint",
    "mlp",
    "on_device",
    "probe",
    "problem",
    "save_checkpoint",
    "train",
]
