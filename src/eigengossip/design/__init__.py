"""Design gossip for a low noise gain: its weights, its links, or a schedule."""

from eigengossip.design.costs import round_time, routed
from eigengossip.design.fronts import Front, front
from eigengossip.design.labels import label_bias, label_shares
from eigengossip.design.linking import graph
from eigengossip.design.periods import periodic
from eigengossip.design.ranking import Edit, Ranking, links
from eigengossip.design.result import Design
from eigengossip.design.sampling import schedule
from eigengossip.design.weighting import weights

__all__ = [
    "Design",
    "Edit",
    "Front",
    "Ranking",
    "front",
    "graph",
    "label_bias",
    "label_shares",
    "links",
    "periodic",
    "round_time",
    "routed",
    "schedule",
    "weights",
]
