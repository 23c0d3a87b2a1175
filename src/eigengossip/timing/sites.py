"""What is known of each site: its machines, its line and its prices."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Site:
    """One node of a network, as a place that trains. None means unknown.

    Attributes
    ----------
    speed
        Relative, so that a step takes ``compute / speed``.
    ranks
        How many processes train there.
    hourly
        Dollars an hour.
    window
        TCP's largest window, in bytes.
    congestion
        TCP's congestion control: ``"bbr"`` or ``"cubic"``.
    mtu
        The bytes of its largest packet.
    memory_rate
        The bytes a second of one array that its device adds to another.
    """

    name: str
    speed: float = 1.0
    ranks: int = 1
    hourly: float = 0.0
    address: str | None = None
    window: float | None = None
    congestion: str | None = None
    mtu: float | None = None
    memory_rate: float | None = None
