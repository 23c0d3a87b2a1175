from .models.architectures import lenet, mlp
from .models.language import gpt
from .models.linear import on_device
from .models.neural import problem
from .ranks import (
    GossipOptimizer,
    PeerError,
    PeerWarning,
    Stats,
    hidden_matrices,
    join,
    load_checkpoint,
    probe,
    save_checkpoint,
)
from .training import train

__all__ = [
    "GossipOptimizer",
    "PeerError",
    "PeerWarning",
    "Stats",
    "gpt",
    "hidden_matrices",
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
