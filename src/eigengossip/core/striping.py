"""How two sites are joined. The runtime opens the streams, and the time model counts them."""

from typing import Any

import numpy as np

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


def stream_count(round_trip: Any, stay_warm: Any, neighbours: Any = 1) -> Any:
    """Return how many TCP streams fill a link. The arguments may be arrays over links.

    A stream carries one window in each round trip, and Linux allows a window of about 2 MB. If
    streams go back to slow start after each pause, more are needed. A site with many neighbours
    opens fewer to each.
    """
    window = np.where(stay_warm, 2**21, 2**18)
    share = np.clip(_SITE_STREAMS // neighbours, _FEW_STREAMS, _MOST_STREAMS)
    return np.where(
        round_trip < NEAR, 1, np.minimum(np.ceil(_LINE * round_trip / window), share)
    ).astype(int)
