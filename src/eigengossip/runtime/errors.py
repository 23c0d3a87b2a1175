"""What a user hears of other nodes."""

from collections.abc import Iterable


class PeerError(ConnectionError):
    """Another rank died or did not answer in time. ``ranks`` holds those that it may be."""

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = tuple(ranks)


class PeerWarning(UserWarning):
    """A node was lost or is back, or this one has taken another's model."""
