from .frameworks.lightning import GossipCallback
from .frameworks.trainer import GossipTrainer
from .models.architectures import lenet, mlp
from .models.hugging_face import layout
from .models.language import gpt
from .models.linear import on_device
from .models.neural import problem
from .ranks import (
    GossipOptimizer,
    GossipSampler,
    Merged,
    PeerError,
    PeerWarning,
    Stats,
    hidden_matrices,
    join,
    load_checkpoint,
    merge,
    probe,
    save_checkpoint,
)
from .training import train

__all__ = [
    "GossipCallback",
    "GossipOptimizer",
    "GossipSampler",
    "GossipTrainer",
    "Merged",
    "PeerError",
    "PeerWarning",
    "Stats",
    "gpt",
    "hidden_matrices",
    "join",
    "layout",
    "lenet",
    "load_checkpoint",
    "merge",
    "mlp",
    "on_device",
    "probe",
    "problem",
    "save_checkpoint",
    "train",
]
