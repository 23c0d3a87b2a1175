"""Compare gossip topologies by their whole spectrum, and simulate training on them."""

from eigengossip.gossip.build import topology
from eigengossip.gossip.core import Gossip
from eigengossip.gossip.formats.writer import save
from eigengossip.problems.data.dataset import Dataset
from eigengossip.problems.data.load import load_data
from eigengossip.problems.linear import logistic, ridge
from eigengossip.problems.quadratic import quadratic
from eigengossip.spectral.estimate import Estimate
from eigengossip.theory.analysis import Analysis, analyze, eigenvalues
from eigengossip.version import __version__

__all__ = [
    "Analysis",
    "Dataset",
    "Estimate",
    "Gossip",
    "__version__",
    "analyze",
    "eigenvalues",
    "load_data",
    "logistic",
    "quadratic",
    "ridge",
    "save",
    "topology",
]
