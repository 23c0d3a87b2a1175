"""What is known of one site, and of one link. A number that is not known is NaN."""

import math
from dataclasses import dataclass

#: The states in which a site should be looked after.
UNHEALTHY = "stalled", "silent", "lost", "absent"


@dataclass(frozen=True)
class SiteStatus:
    """One site. The figures of one that is gone are the last that it told.

    Attributes
    ----------
    name, address
        Its name in the topology, and where it listens, if it has either.
    state
        ``starting``, ``joining``, ``training``, ``waiting`` in a call that all make, ``stalled``,
        ``silent``, ``lost``, ``left``, or ``absent`` if it has not been heard of.
    steps_per_second, waiting
        Its own pace, and the share of its time in which it waited for messages. Both cover about
        the last 20 s, or three exchanges if those take longer.
    metrics
        The latest that it has passed to `GossipOptimizer.log`.
    """

    site: int
    name: str | None
    address: str | None
    state: str
    rounds: int | None
    steps_per_second: float
    waiting: float
    learning_rate: float
    metrics: dict[str, float]
    bytes_sent: int
    seconds_since_step: float
    checkpoint_rounds: int | None
    seconds_since_checkpoint: float

    @property
    def label(self) -> str:
        """What sentences call it."""
        return f"Site {self.site}" + (f" ({self.name})" if self.name else "")

    @property
    def not_finite(self) -> list[str]:
        """The names of its losses that are not finite."""
        return [k for k, it in self.metrics.items() if "loss" in k and not math.isfinite(it)]


@dataclass(frozen=True)
class LinkStatus:
    """Estimates for two sites that exchange.

    Attributes
    ----------
    latency, rate
        One-way seconds, and bit/s in the slower direction. Small messages understate the rate.
    drift
        The distance between their models over the length of their mean, on up to 256 weights.
    relay
        The site through which it goes, if any.
    """

    sites: tuple[int, int]
    latency: float
    rate: float
    drift: float
    relay: int | None
