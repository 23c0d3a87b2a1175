"""How long the messages of one gossip step take over TCP."""

from dataclasses import dataclass

import numpy as np

from eigengossip.core.arrays import Array, Indices
from eigengossip.core.striping import NEAR, STRIPE, stream_count
from eigengossip.timing.links import Links

TRANSPORTS = "sites", "group"
#: What Linux's send buffer of 4 MiB lets a stream have under way, and Ethernet's packet.
USUAL_WINDOW, _USUAL_MTU = 2.9e6, 1500.0
_FIRST_PACKETS, _LEAST_TIMEOUT = 10, 0.2  # of Linux
_BBR_GAIN = 2.885  # A stream that has never filled its link sends a message so much faster.
# Each of Gloo's threads reduces one of DDP's buckets, with two segments of 1 MiB under way.
_RING_THREADS, _RING_WINDOW = 2, 2 * 2**20

# These are fitted to real ranks.
_SECONDS_A_MESSAGE = 1e-4  # of a node's own time, in Python and Gloo
_CONTENTION, _MOST_CONTENTION = 0.03, 0.15  # of an uplink's rate, lost for each message beyond two
_QUEUE = 0.05  # the seconds of a burst that an uplink holds before it drops packets
_RECOVERY_CUBIC = 1.75  # the round trips that it loses for each doubling of a longer burst
_BBR_LOSES, _RECOVERY_BBR = 0.7, 0.7  # in round trips: from what burst, and how many at most
# Sites' messages that share a link each take all of it for their own, and overflow its queue.
_CROWDED_BURST = 0.2  # the seconds of a burst from which that is likely
_CROWDED_TRIPS, _CROWDED_SHARE = 1.2, 0.33  # what it loses: round trips, and a share of its time
_CROWDED_PACED = 0.7  # the seconds of a burst over which that share fades, as it is paced
_CROWDED_CUBIC = 0.85  # the share of those losses under CUBIC


@dataclass(frozen=True, eq=False)
class Messages:
    """Messages that are under way together. Each array has an entry for each.

    Attributes
    ----------
    seconds_a_byte
        At its share of the narrowest uplink or link on its way.
    crowded
        From 0 for a message that has that link to itself, to 1 for one with half of it or less.
    setup
        The seconds that its sender needs to post all its messages.
    streams, paced
        The most streams that it may use, and whether they run BBR. Otherwise it is CUBIC.
    windows, first_windows
        The most bytes that a stream may have under way, and those with which it starts.
    between_sites
        Whether they keep to their link's rate. Gloo's do not, and under CUBIC overflow its queue.
    """

    receivers: Indices
    senders: Indices
    latencies: Array
    round_trips: Array
    seconds_a_byte: Array
    crowded: Array
    setup: Array
    streams: Array
    paced: Array
    windows: Array
    first_windows: Array
    between_sites: bool

    @classmethod
    def of(cls, links: Links, receivers: Indices, senders: Indices, transport: str) -> "Messages":
        """Messages share equally the uplinks at both of their ends and each link on the way."""
        n, paths = links.n, links.paths[links.n * senders + receivers]
        starts, stops = links.hops(senders, receivers)
        out, into = np.bincount(starts, minlength=n), np.bincount(stops, minlength=n)
        crowding = _load(paths.sum(axis=0)) / links.capacities
        on_the_way = np.maximum.reduceat(crowding[paths.indices], paths.indptr[:-1])
        sending, receiving = _load(out) / links.rates, _load(into) / links.rates
        at_ends = np.maximum(sending[senders], receiving[receivers])
        relayed, relays = stops[: len(senders)] != receivers, starts[len(senders) :]
        at_ends[relayed] = np.maximum(at_ends[relayed], np.maximum(sending, receiving)[relays])
        narrowest = np.minimum.reduceat(links.capacities[paths.indices], paths.indptr[:-1])
        alone = np.minimum(narrowest, np.minimum(links.rates[senders], links.rates[receivers]))
        seconds_a_bit = np.maximum(on_the_way, at_ends)
        latencies = links.latencies[senders, receivers]
        trips = latencies + links.latencies[receivers, senders]

        def ends(key: str, usual: object) -> Array:
            known = np.array([getattr(site, key) or usual for site in links.sites])
            return known[np.stack([senders, receivers])]

        paced, streams = np.zeros(len(trips), bool), np.ones(len(trips))
        if transport == "sites":
            paced = (ends("congestion", "bbr") == "bbr").all(axis=0) & (trips > NEAR)
            streams = stream_count(trips, paced, np.maximum(out[senders], into[receivers]))
        return cls(
            receivers=receivers,
            senders=senders,
            latencies=latencies,
            round_trips=trips,
            seconds_a_byte=8 * seconds_a_bit,
            crowded=(alone * seconds_a_bit - 1).clip(0, 1),
            setup=_SECONDS_A_MESSAGE * out[senders],
            streams=streams,
            paced=paced,
            windows=ends("window", USUAL_WINDOW).min(axis=0),
            first_windows=_FIRST_PACKETS * ends("mtu", _USUAL_MTU).min(axis=0),
            between_sites=transport == "sites",
        )

    def durations(self, size: float, interval: float = 0.0) -> Array:
        """Return the seconds from the first byte's departure to the last one's.

        ``interval`` is the time from one such message to the next, in whose pauses CUBIC halves its
        window once in each retransmission timeout.
        """
        trips, on_wire = self.round_trips, size * self.seconds_a_byte
        streams = np.minimum(np.ceil(size / STRIPE), self.streams)
        stripe, first = size / streams, self.first_windows
        flight = np.minimum(stripe, self.windows)
        steady = np.maximum(on_wire, trips * (stripe / flight - 1))

        pacing = trips * (1 - first / _FIRST_PACKETS / stripe) / _BBR_GAIN
        losses = _RECOVERY_BBR * (on_wire - _BBR_LOSES * trips).clip(0, trips)
        bbr = np.maximum(steady, pacing) + losses * (1 - self.crowded)

        queues = streams * flight * self.seconds_a_byte / _QUEUE
        recovery = _RECOVERY_CUBIC * np.log2(1 + queues) * (queues - 0.5).clip(0, 1)
        recovery *= not self.between_sites
        halvings = (interval - steady - trips * (1 + recovery)) // (trips + _LEAST_TIMEOUT)
        cubic = steady + trips * np.maximum(recovery, np.minimum(halvings, np.log2(flight / first)))

        likely = self.between_sites * self.crowded * -np.expm1(-((on_wire / _CROWDED_BURST) ** 2))
        unpaced = on_wire * np.exp(-((on_wire / _CROWDED_PACED) ** 2))
        lost = _CROWDED_TRIPS * trips + _CROWDED_SHARE * unpaced
        overflow = likely * lost * np.where(self.paced, 1, _CROWDED_CUBIC)
        return np.where(self.paced, bbr, cubic) + overflow + self.setup

    def ring_durations(self, size: float, buckets: float) -> Array:
        """Return the same for one hop of Gloo's ring, which awaits its receiver after each window.

        No packet is lost, so the estimate errs in favour of that baseline.
        """
        waits = np.ceil(size / (_RING_WINDOW * min(np.ceil(buckets), _RING_THREADS))) - 1
        return size * self.seconds_a_byte + waits * self.round_trips + self.setup

    def finish(self, durations: Array, ready: Array, opened: Array | None) -> tuple[Array, Array]:
        """Return when each node has sent all, and is done.

        Given when the receivers have ``opened`` their inboxes, the senders wait to hear of that.
        """
        gone = ready[self.senders]
        if opened is not None:
            gone = np.maximum(gone, opened[self.receivers] + self.round_trips - self.latencies)
        gone += durations
        sent = ready.copy()
        np.maximum.at(sent, self.senders, gone)
        done = sent.copy()
        np.maximum.at(done, self.receivers, gone + self.latencies)
        return sent, done


def _load(messages: Array) -> Array:
    """Return how long so many messages take on one uplink at once, as a multiple of one alone."""
    return messages * (1 + (_CONTENTION * (messages - 2)).clip(0, _MOST_CONTENTION))
