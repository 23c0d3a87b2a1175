"""What a way to train costs in seconds, bytes, dollars and memory."""

from typing import NamedTuple

import numpy as np

from eigengossip.algorithms.base import Algorithm
from eigengossip.algorithms.composed import Composed
from eigengossip.algorithms.rows import chunk_size, window
from eigengossip.core.arrays import Array, Indices
from eigengossip.gossip.core import Gossip
from eigengossip.timing.rounds import Machines

# The share of a GPU's memory that is kept free: for activations, and as real peaks lie higher.
_SPARE = 0.2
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
        The peak bytes on the fullest GPU, if each site's ranks shard the model: the weights and
        gradients, all state, and what is under way, but no activations.
    fits
        False if that leaves some site's GPUs too little for those.
    """

    seconds: float
    compute_share: float
    sent: float
    dollars: float
    memory: float
    fits: bool


def cost_of(machines: Machines, gossip: Gossip, algorithm: Algorithm) -> Cost:
    """Return the cost of periodic gossip. Pairs with no route are given a detour."""
    seconds = machines.seconds_per_round(gossip, algorithm, detours=True)
    parts, gossip = Composed.of(algorithm), algorithm.gossip(gossip)
    traffic, sizes = parts.traffic(gossip), machines.sizes(algorithm, gossip.local_steps)
    n, period = gossip.n, gossip.schedule.period or 1
    steps = [it for turn in range(period) if (it := machines.messages(traffic, turn))]
    senders, receivers = np.hstack([[it.senders, it.receivers] for it in steps])
    share = 2 / n if parts.reduces else gossip.steps.count  # of a message, on each pair
    size = share * float(np.mean(sizes.cycle)) * machines.parameters / period / traffic.gap

    memory = _memory(machines, parts, gossip)
    ends = machines.links.hops(senders, receivers)
    return _cost(machines, algorithm, seconds, size, *ends, memory)


def ddp_cost(machines: Machines, ring: Indices, algorithm: Algorithm) -> Cost:
    """Return the cost of DDP round a ring, with an algorithm's optimiser, and its buckets."""
    size = 2 * machines.parameters * 2 * (len(ring) - 1) / len(ring)
    models = 3 * machines.itemsize / 4 + machines.sizes(algorithm).state
    seconds, memory = machines.ddp_seconds(ring, algorithm), 4 * machines.parameters * models
    ends = ring, np.roll(ring, -1)
    return _cost(machines, algorithm, seconds, size, *ends, np.full(len(ring), memory))


def cost_alone(machines: Machines, site: int, algorithm: Algorithm) -> Cost:
    """Return the cost at one site that trains without the others."""
    seconds, own = float(machines.computing(algorithm)[site]), machines.links.sites[site]
    memory = float(_sharded(machines, machines.sizes(algorithm).state)[site])
    return Cost(
        seconds, 1.0, 0.0, seconds * own.hourly / 3600, memory, _fits(memory, own.gpu_memory)
    )


def _sharded(machines: Machines, state: Array | float) -> Array:
    """Return each site's bytes a GPU, for the weights, the gradients and so many float32 models."""
    ranks = np.array([site.ranks for site in machines.links.sites])
    # FSDP2 holds a layer's gathered weights, their gradients, and the buffer that reduces those.
    gathered = 3 * max((it.size for it in machines.layout.parameters), default=0) * (ranks > 1)
    models = 2 * machines.itemsize / 4 + state
    return 4 * (models * machines.parameters / ranks + gathered)


def _memory(machines: Machines, parts: Composed, gossip: Gossip) -> Array:
    timing, width = parts.timing, machines.parameters
    sizes = machines.sizes(parts, gossip.local_steps)
    models: Array | float = sizes.state - 2 * bool(parts.outer)
    if not machines.offload:
        by_link = machines.survive and parts.feeds_back and not parts.reduces
        models = sizes.state + (gossip.network.degrees() if by_link else parts.codec_copies(gossip))
    delayed = -(-timing.delay * timing.fragments // timing.every) / timing.fragments
    models += max(delayed, sizes.early) + _RULE_COPIES * (not parts.in_place)
    models += (machines.itemsize < 4) / 2  # for what the weights cannot hold
    copies = parts.copies_under_way(gossip)
    chunk = min(chunk_size(width), width / timing.fragments)
    windows = np.array([window(width, 4 * copies, site.ranks) for site in machines.links.sites])
    under_way = np.minimum(windows * chunk, width / timing.fragments)
    return _sharded(machines, models) + 4 * (copies * under_way + _CHUNK_COPIES * chunk)


def _fits(memory: float, gpu_memory: float | None) -> bool:
    return gpu_memory is None or memory <= (1 - _SPARE) * gpu_memory


def _cost(
    machines: Machines,
    algorithm: Algorithm,
    seconds: float,
    size: float,
    senders: Indices,
    receivers: Indices,
    memory: Array,
) -> Cost:
    links = machines.links
    egress = float(links.prices[senders, receivers].sum()) * size / 1e9
    return Cost(
        seconds=seconds,
        compute_share=float(machines.computing(algorithm).mean()) / seconds,
        sent=size * len(senders),
        dollars=egress + seconds * links.hourly / 3600,
        memory=float(memory.max()),
        fits=all(map(_fits, memory.tolist(), (site.gpu_memory for site in links.sites))),
    )
