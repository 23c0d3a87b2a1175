"""How fast a link is, and so how much may be under way on it."""

import math
from collections import deque

from eigengossip.core.striping import NEAR, STRIPE

MOST_WINDOW = 2**26
_FIRST_WINDOW, _LEAST_WINDOW, _NEAR_WINDOW = 2**20, 2**17, 2**23
_WINDOW_SECONDS, _WINDOW_TRIPS = 0.25, 2.5  # for which the link's rate fills a window
_LANE_BYTES = 2**19  # of the window, for which one more stream is used
_RATED = 2**16  # bytes from which a burst tells of a rate
_FULL_SECONDS, _FULL_TRIPS = 2.0, 10  # after which a burst is past TCP's slow start
_GAINS = 1.05, 1.25, 1.5, 2.0  # the pace, as a multiple of the rate
_KEPT_UP = 0.75  # the share of that gain from which a link may be quicker still
_WARM_BYTES = 2**24  # from which a first burst says more of the link than of TCP's slow start


class Gauge:
    """Measures bursts, which last for as long as any payload is under way.

    A thin link gets a small window and few streams, so that none of them is silent for long. A long
    and wide one is paced just above its rate. Its streams would otherwise overflow its queue
    together, and each loss would cost a round trip.
    """

    def __init__(self, round_trip: float) -> None:
        self.round_trip, self._rates = round_trip, deque[float](maxlen=8)
        self._arrived, self._peak = 0, 0.0
        self._since, self._sampled = 0.0, 0  # of the sample of the rate that is being taken
        self._before, self._filled = math.nan, False
        self._level: int | None = None  # of the gain, once it is paced

    @property
    def rate(self) -> float:
        """The best bytes a second of the latest bursts, or NaN."""
        return max(self._rates, default=math.nan)

    @property
    def pace(self) -> float:
        """The bytes a second at which to send."""
        return math.inf if self._level is None else _GAINS[self._level] * self.rate

    @property
    def window(self) -> int:
        """The bytes that may be under way."""
        least = _LEAST_WINDOW if self._filled else max(_FIRST_WINDOW, 4 * self._arrived)
        seconds = max(_WINDOW_SECONDS, _WINDOW_TRIPS * self.round_trip)
        most = MOST_WINDOW if self.round_trip > NEAR else _NEAR_WINDOW
        return int(min(max(least, seconds * max(self._rates, default=0)), most))

    def streams(self, size: int) -> int:
        """Return how many are worth using for so many bytes."""
        worth = math.ceil(size / STRIPE)
        return min(worth, math.ceil(self.window / _LANE_BYTES)) if self._filled else worth

    def begin(self, now: float) -> None:
        """Note that a burst begins."""
        self._judge()
        self._since, self._arrived, self._sampled = now + self.round_trip, 0, 0

    def add(self, size: int, now: float) -> None:
        """Note that some bytes have arrived.

        Those behind a lost packet arrive all at once, so a rate is a mean from the first departure.
        """
        self._arrived += size
        self._sampled += size
        if self._sampled <= _RATED:
            return
        if self._sampled - size <= _RATED:
            self._before = self.rate
            self._rates.append(0.0)
        seconds = now - self._since
        rate = self._sampled / max(seconds, (seconds + self.round_trip) / 4, 1e-6)
        if self.round_trip > NEAR and seconds > 2 * self.round_trip:
            self._peak = max(self._peak, rate)
        self._rates[-1] = max(rate, self._peak)
        if seconds > _FULL_SECONDS + _FULL_TRIPS * self.round_trip:
            self._judge()
            self._since, self._sampled, self._filled = now, 0, True

    def _judge(self) -> None:
        """After a sample that was long enough, raise the gain if the link has kept up."""
        peak, self._peak = self._peak, 0.0
        if peak and self._level is not None:
            kept_up = peak > self._before * (1 + _KEPT_UP * (_GAINS[self._level] - 1))
            self._level = min(self._level + 1, len(_GAINS) - 1) if kept_up else self._level // 2
        elif peak and peak < _GAINS[1] * self._before:
            self._level = 1
        elif peak and self._sampled > _WARM_BYTES:
            self._level = len(_GAINS) - 1
