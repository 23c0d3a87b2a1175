"""What a user hears of other nodes."""

from collections.abc import Iterable
from typing import Any


class PeerError(ConnectionError):
    """Another rank died or did not answer in time. ``ranks`` holds those that it may be."""

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = tuple(ranks)


class PeerWarning(UserWarning):
    """A node was lost or is back, or this one has taken another's model."""


_KINDS = PeerError, ValueError, FloatingPointError, OSError, RuntimeError


def described(error: Exception) -> list[Any]:
    """Return an error as plain values, for the other ranks of a site."""
    kind = next((k for k, it in enumerate(_KINDS) if isinstance(error, it)), -1)
    return [kind, str(error) if kind >= 0 else repr(error), list(getattr(error, "ranks", ()))]


def revived(description: list[Any]) -> Exception:
    """Undo `described`."""
    kind, text, ranks = description
    return _KINDS[kind](text) if kind else PeerError(text, ranks)
