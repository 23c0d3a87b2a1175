"""What a design returns."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from eigengossip.design.time_limit import TimeLimit
from eigengossip.gossip.core import Gossip
from eigengossip.io.display import html_table
from eigengossip.theory.analysis import Analysis, analyze

Measures: TypeAlias = Mapping[str, Callable[[Gossip], float | None]]

_COLUMNS = ("edges", "max_degree", "period", "spectral_gap", "noise_gain", "noise_gain_error")


@dataclass(frozen=True, eq=False, repr=False)
class Design:
    """Designed gossip, with what is known of it.

    Attributes
    ----------
    gossip
        For `analyze`, `simulate` or `save_topology`. Its network has only the links that it uses.
    analysis
        What `analyze` finds of it.
    optimality_gap
        A proof that the objective is at most ``1 + optimality_gap`` times its optimum. None if
        there is none: where the problem is not convex, and above 4,000 nodes.
    seconds
        The wall time of the design.
    status
        ``finished``, or else ``time-limit`` or ``interrupted``, with the best result until then.
    notes
        What was assumed or fell short, in sentences for the user.
    """

    gossip: Gossip
    analysis: Analysis
    optimality_gap: float | None
    seconds: float
    status: str
    notes: tuple[str, ...]
    _baselines: Callable[[], Iterable[Gossip]]
    _measures: Measures
    _cache: dict[str, Any] = field(default_factory=dict, init=False)

    @classmethod
    def of(
        cls,
        gossip: Gossip,
        timer: TimeLimit,
        baselines: Callable[[], Iterable[Gossip]],
        *,
        optimality_gap: float | None = None,
        notes: Iterable[str] = (),
        measures: Measures | None = None,
    ) -> "Design":
        """Analyze the result of a search."""
        analysis, notes = analyze(gossip), (*notes, *timer.notes)
        seconds, status = timer.seconds, timer.status
        return cls(
            gossip, analysis, optimality_gap, seconds, status, notes, baselines, measures or {}
        )

    @property
    def noise_gain(self) -> float:
        """Q. It is exact unless ``analysis.noise_gain_error`` is above 0."""
        assert self.analysis.noise_gain is not None
        return self.analysis.noise_gain

    @property
    def spectral_gap(self) -> float:
        """The gap p."""
        assert self.analysis.spectral_gap is not None
        return self.analysis.spectral_gap

    def baselines(self) -> list[Gossip]:
        """Return what one would use without this design. The first call builds them."""
        if "baselines" not in self._cache:
            self._cache["baselines"] = list(self._baselines())
        return self._cache["baselines"]

    def compare(self) -> list[dict[str, Any]]:
        """Return a row of numbers for the design, and one for each baseline."""
        if "rows" not in self._cache:
            others = [row(it, analyze(it), self._measures) for it in self.baselines()]
            self._cache["rows"] = [row(self.gossip, self.analysis, self._measures), *others]
        return self._cache["rows"]

    def _repr_html_(self) -> str:
        return html_table(self.compare(), *self.notes)

    def __repr__(self) -> str:
        return f"Design({self.gossip.name!r}: Q = {self.noise_gain:.4g}, {self.status})"


def row(gossip: Gossip, analysis: Analysis, measures: Measures) -> dict[str, Any]:
    """Describe gossip. A link that carries a message one way only counts as half."""
    return {
        "name": gossip.name,
        **{key: getattr(analysis, key) for key in _COLUMNS},
        "links_per_round": analysis.messages_per_round * analysis.nodes / 2,
        **{name: measure(gossip) for name, measure in measures.items()},
    }
