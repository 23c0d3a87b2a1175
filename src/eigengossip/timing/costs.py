"""What a way to train costs in seconds, bytes, dollars and memory."""

from typing import NamedTuple

import numpy as np

from eigengossip.algorithms.base import Algorithm
from eigengossip.algorithms.composed import Composed
from eigengossip.core.arrays import Indices
from eigengossip.gossip.core import Gossip
from eigengossip.timing.rounds import Machines
from eigengossip.timing.sizes import message_sizes

_WEIGHTS_AND_GRADIENTS = 2


class Cost(NamedTuple):
    """Estimates for one step.

    Attributes
    ----------
    seconds, compute_share
        Its time, and the share of that in which a site computes, on average over the sites.
    sent, dollars
        The bytes that all sites send, and the price of those and of the sites' time.
    memory
        The bytes of the site that keeps the most: float32 weights, gradients, the optimiser's state
        and that of the exchanges, without activations or temporaries.
    """

    seconds: float
    compute_share: float
    sent: float
    dollars: float
    memory: float


def cost_of(machines: Machines, gossip: Gossip, algorithm: Algorithm) -> Cost:
    """Return the cost of periodic gossip. Pairs with no route are given a detour."""
    seconds = machines.seconds_per_round(gossip, algorithm, detours=True)
    parts, gossip = Composed.of(algorithm), algorithm.gossip(gossip)
    traffic, sizes = parts.traffic(gossip), message_sizes(algorithm, gossip.local_steps)
    n, period = gossip.n, gossip.schedule.period or 1
    steps = [it for turn in range(period) if (it := machines.messages(traffic, turn))]
    senders, receivers = np.hstack([[it.senders, it.receivers] for it in steps])
    share = 2 / n if parts.reduces else gossip.steps.count  # of a message, on each pair
    size = share * float(np.mean(sizes.cycle)) * machines.parameters / period / traffic.gap

    heard = max(int(np.bincount(it.receivers).max()) for it in steps)
    fragment = max(sizes.cycle) / 4 / parts.timing.fragments
    under_way = max(1, -(-parts.timing.delay * parts.timing.fragments // parts.timing.every))
    inboxes = fragment * under_way * (2 if parts.reduces else heard)
    delayed = under_way / parts.timing.fragments * bool(parts.timing.delay)
    models = sizes.state + parts.codec_copies(gossip) + inboxes + delayed
    return _cost(machines, seconds, size, *machines.links.hops(senders, receivers), models)


def ddp_cost(machines: Machines, ring: Indices, algorithm: Algorithm) -> Cost:
    """Return the cost of DDP round a ring, with an algorithm's optimiser."""
    size = 2 * machines.parameters * 2 * (len(ring) - 1) / len(ring)
    models = message_sizes(algorithm, 1).state + 1  # for its buckets
    return _cost(machines, machines.ddp_seconds(ring), size, ring, np.roll(ring, -1), models)


def _cost(
    machines: Machines,
    seconds: float,
    size: float,
    senders: Indices,
    receivers: Indices,
    models: float,
) -> Cost:
    links = machines.links
    egress = float(links.prices[senders, receivers].sum()) * size / 1e9
    return Cost(
        seconds=seconds,
        compute_share=float(machines.computing.mean()) / seconds,
        sent=size * len(senders),
        dollars=egress + seconds * links.hourly / 3600,
        memory=4 * machines.parameters * (_WEIGHTS_AND_GRADIENTS + models),
    )
