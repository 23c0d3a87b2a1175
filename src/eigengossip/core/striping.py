"""How two sites are joined. The runtime opens the streams, and the time model counts them."""

import math

#: What stands for the address of a site that only dials out.
DIALS_OUT = "-"
#: How many of the sites that listen, from the first on, relay between those that do not.
RELAYS = 3
#: The round trip below which one plain stream will do.
NEAR = 0.005
#: The bytes below which a further stream costs a message more than it saves.
STRIPE = 2**20
_LINE = 2**27  # bytes a second that the streams should be able to carry, about 1 Gbit/s
_MOST_STREAMS = 48
_SITE_STREAMS, _FEW_STREAMS = 120, 8  # that a site shares among its links, and the least for each


def stream_count(round_trip: float, stay_warm: bool, neighbours: int = 1) -> int:
    """Return how many streams fill a link, at a site with so many neighbours.

    One carries a window in each round trip, of which Linux allows about 2 MB. If streams start
    slowly after each pause, it takes more of them to get going in time.
    """
    if round_trip < NEAR:
        return 1
    window = 2**21 if stay_warm else 2**18
    share = max(_SITE_STREAMS // neighbours, _FEW_STREAMS)
    return min(math.ceil(_LINE * round_trip / window), share, _MOST_STREAMS)
