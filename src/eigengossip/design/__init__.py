"""Design gossip for a low noise gain: its weights, its links, or a schedule."""

from eigengossip.design.graphs.costs import round_time, routed
from eigengossip.design.graphs.fronts import Front, front
from eigengossip.design.graphs.labels import label_bias, label_shares
from eigengossip.design.graphs.linking import graph
from eigengossip.design.graphs.ranking import Edit, Ranking, links
from eigengossip.design.result import Design
from eigengossip.design.schedules.periods import periodic
from eigengossip.design.schedules.sampling import schedule
from eigengossip.design.weighting.optimal import weights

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
