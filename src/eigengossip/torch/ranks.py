"""The runtime's public names, which users find in `eigengossip.torch`."""

from eigengossip.runtime.checkpoints.job import load_checkpoint, save_checkpoint
from eigengossip.runtime.data.sampler import GossipSampler
from eigengossip.runtime.errors import PeerError, PeerWarning
from eigengossip.runtime.layout import hidden_matrices
from eigengossip.runtime.membership.launch import join
from eigengossip.runtime.merging.merge import Merged, merge
from eigengossip.runtime.monitor import Stats
from eigengossip.runtime.optimizer import GossipOptimizer
from eigengossip.runtime.probing import probe

__all__ = [
    "GossipOptimizer",
    "GossipSampler",
    "Merged",
    "PeerError",
    "PeerWarning",
    "Stats",
    "hidden_matrices",
    "join",
    "load_checkpoint",
    "merge",
    "probe",
    "save_checkpoint",
]
