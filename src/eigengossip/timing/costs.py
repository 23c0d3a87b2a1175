"""What a way to train costs in seconds, bytes, dollars and memory."""

from typing import NamedTuple

import numpy as np

from eigengossip.algorithms.base import Algorithm
from eigengossip.algorithms.composed import Composed
from eigengossip.algorithms.rows import chunk_size, window
from eigengossip.core.arrays import Indices
from eigengossip.gossip.core import Gossip
from eigengossip.timing.rounds import Machines
from eigengossip.timing.sizes import Sizes, message_sizes

_WEIGHTS_AND_GRADIENTS = 2
# The temporaries of a rule that computes on whole models, and of the work on one chunk.
_RULE_COPIES, _CHUNK_COPIES = 6, 4


class Cost(NamedTuple):
    """Estimates for one step.

    Attributes
    ----------
    seconds, compute_share
        Its time, and the share of that in which a site computes, on average over the sites.
    sent, dollars
        The bytes that all sites send, and the price of those and of the sites' time.
    memory
        The peak bytes on one GPU of the site with the fewest ranks, if those shard the model:
        float32 weights and gradients, all state, and what is under way, but no activations.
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
    traffic = parts.traffic(gossip)
    sizes = message_sizes(algorithm, gossip.local_steps, machines.layout)
    n, period = gossip.n, gossip.schedule.period or 1
    steps = [it for turn in range(period) if (it := machines.messages(traffic, turn))]
    senders, receivers = np.hstack([[it.senders, it.receivers] for it in steps])
    share = 2 / n if parts.reduces else gossip.steps.count  # of a message, on each pair
    size = share * float(np.mean(sizes.cycle)) * machines.parameters / period / traffic.gap

    memory = _memory(machines, parts, gossip, sizes)
    return _cost(machines, seconds, size, *machines.links.hops(senders, receivers), memory)


def ddp_cost(machines: Machines, ring: Indices, algorithm: Algorithm) -> Cost:
    """Return the cost of DDP round a ring, with an algorithm's optimiser, and its buckets."""
    size = 2 * machines.parameters * 2 * (len(ring) - 1) / len(ring)
    models = _WEIGHTS_AND_GRADIENTS + message_sizes(algorithm, 1, machines.layout).state + 1
    seconds, memory = machines.ddp_seconds(ring), 4 * machines.parameters * models
    return _cost(machines, seconds, size, ring, np.roll(ring, -1), memory)


def _memory(machines: Machines, parts: Composed, gossip: Gossip, sizes: Sizes) -> float:
    timing, width = parts.timing, machines.parameters
    delayed = -(-timing.delay * timing.fragments // timing.every) / timing.fragments
    models = _WEIGHTS_AND_GRADIENTS + sizes.state + parts.codec_copies(gossip)
    models += max(delayed, sizes.early) + _RULE_COPIES * (not parts.in_place)
    ranks, copies = min(site.ranks for site in machines.links.sites), parts.copies_under_way(gossip)
    chunk = min(chunk_size(width), width / timing.fragments)
    under_way = min(window(width, 4 * copies, ranks) * chunk, width / timing.fragments)
    # FSDP2 holds a layer's gathered weights, their gradients, and the buffer that reduces those.
    gathered = 3 * max((it.size for it in machines.layout.parameters), default=0) * (ranks > 1)
    return 4 * (models * width / ranks + gathered + copies * under_way + _CHUNK_COPIES * chunk)


def _cost(
    machines: Machines,
    seconds: float,
    size: float,
    senders: Indices,
    receivers: Indices,
    memory: float,
) -> Cost:
    links = machines.links
    egress = float(links.prices[senders, receivers].sum()) * size / 1e9
    return Cost(
        seconds=seconds,
        compute_share=float(machines.computing.mean()) / seconds,
        sent=size * len(senders),
        dollars=egress + seconds * links.hourly / 3600,
        memory=memory,
    )
