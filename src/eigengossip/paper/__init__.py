"""The figures and tables of Takezawa, Koloskova and Stich (arXiv 2606.09154).

Each experiment is written on the public API, and can be read as an example.
"""

from eigengossip.paper.catalogue import NAMES, reproduce
from eigengossip.paper.experiment import Reproduction

__all__ = ["NAMES", "Reproduction", "reproduce"]
