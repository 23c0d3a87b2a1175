"""Which faults a simulation has."""

from dataclasses import dataclass

from eigengossip.algorithms.options import changed, keys_of, parsed, require_known, written
from eigengossip.core.limits import number, whole

_MOST_ROUNDS = 1e12


@dataclass(frozen=True)
class Faults:
    """What goes wrong. The run's seed decides to which nodes, and when.

    Attributes
    ----------
    uptime, downtime
        The mean rounds for which a node stays, and for which it is then away. Both are geometric.
        A node never leaves without the first, and never returns without the second.
    stragglers, slowdown
        How many nodes are slow, and how many rounds each of their steps takes.
    """

    uptime: float | None = None
    downtime: float | None = None
    stragglers: int = 0
    slowdown: float = 10

    def __post_init__(self) -> None:
        for key in "uptime", "downtime", "slowdown":
            value = getattr(self, key)
            if value is not None and number(key, value, most=_MOST_ROUNDS) < 1:
                raise ValueError(f"{key} counts rounds, so it must be 1 or more, not {value}.")
        whole("stragglers", self.stragglers, 0)
        for given, needed in ("downtime", "uptime"), ("slowdown", "stragglers"):
            if given in changed(self) and not getattr(self, needed):
                raise ValueError(f"{given} has no effect without {needed}; give that too.")

    def __str__(self) -> str:
        return written(changed(self)).lstrip(",")


def faults_of(text: str) -> Faults | None:
    """Read some faults, or ``none``.

    >>> print(faults_of("Stragglers=1, uptime=200"), faults_of("none"))
    uptime=200,stragglers=1 None
    """
    options = {} if str(text).strip().lower() == "none" else parsed(f"faults,{text}")[1]
    require_known("faults", options, keys_of(Faults))
    return faults if changed(faults := Faults(**options)) else None
