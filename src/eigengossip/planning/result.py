"""What a plan holds."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from eigengossip.algorithms.composed import Composed
from eigengossip.algorithms.options import written
from eigengossip.gossip.core import Gossip
from eigengossip.io.display import duration, html_table
from eigengossip.planning import reasons
from eigengossip.planning.candidate import Candidate
from eigengossip.planning.commands import advice, commands
from eigengossip.planning.options import BASELINES, DDP
from eigengossip.planning.outages import Outage, outages
from eigengossip.planning.trials import Target
from eigengossip.timing.links import Links
from eigengossip.timing.rounds import Machines

#: The parameters from which a model is too large to simulate.
LARGE = 10**8


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """The answer of `plan`.

    Attributes
    ----------
    candidates
        The shortlist: the recommendation, and then the others, the cheapest first.
    considered
        Each option's name, seconds a round and noise gain, on the shortlist or not. Without a
        target, the gain is the algorithm's.
    basis
        ``simulation``, ``theory``, or ``costs`` for a model that was not trained and has no target.
    noise, heterogeneity
        sigma and zeta: as given, or root mean squares over the nodes, estimated at the start.
    parameters, compute_seconds
        The size of the model, and a node's seconds for one minibatch.
    workload
        The model, the data and the batch size, as a command takes them.
    notes
        What was assumed or fell short, in sentences for the user.
    stand_in
        Whether the model that was simulated only stands in for the user's. The loss, the rounds and
        the step sizes are then the stand-in's.
    minimize, transport
        As they were given.
    ring
        The sites in the order of DDP's ring.
    status
        ``finished``, or ``interrupted`` with the best until then.
    """

    candidates: tuple[Candidate, ...]
    considered: tuple[tuple[str, float, float], ...]
    basis: str
    target: Target | None
    noise: float
    heterogeneity: float
    links: Links
    parameters: int
    compute_seconds: float
    workload: Mapping[str, Any]
    notes: tuple[str, ...]
    stand_in: bool = False
    minimize: str = "time"
    transport: str = "sites"
    ring: tuple[int, ...] = ()
    status: str = "finished"

    @property
    def best(self) -> Candidate:
        """The candidate that is recommended."""
        return self.candidates[0]

    @property
    def recommended(self) -> str:
        """Its name."""
        return self.best.name

    @property
    def learning_rate(self) -> float | None:
        """The best's step size, if it was tuned on the user's own model."""
        return self.best.step_size if self.basis == "simulation" and not self.stand_in else None

    @property
    def settings(self) -> dict[str, Any]:
        """The arguments that run it on the plan's own problem, for its slowest seed's rounds."""
        best = self.best
        if self.target is None:
            return {"algorithm": best.definition}
        rounds = int(max([trial.reached for trial in best.trials] or [best.rounds_to_target]))
        own = {"algorithm": best.definition, "step_size": best.step_size, "rounds": rounds}
        return own | {key: self.workload[key] for key in self.workload.keys() & {"batch_size"}}

    @property
    def gossip(self) -> Gossip:
        """Its gossip, which carries the algorithm, the settings and the workload to a file."""
        training = {**self.workload, **self.settings} | (
            {"stand_in": True} if self.stand_in else {}
        )
        if self.learning_rate is None and self.parameters >= LARGE:
            training = {}
        return replace(self.best.gossip, training=training | {"algorithm": self.best.algorithm})

    @property
    def baselines(self) -> dict[str, Candidate]:
        """The best candidate of each baseline."""
        ranked = sorted(self.candidates, key=self.price, reverse=True)
        found = {each.baseline: each for each in ranked}
        return {name: found[name] for name in BASELINES if name in found}

    @property
    def speedups(self) -> dict[str, float]:
        """How many times as long each baseline takes to the target, or else for a step.

        It is infinite for one that did not reach the target.
        """
        key = "seconds_to_target" if self.target else "seconds_per_round"
        own = getattr(self.best, key)
        return {name: getattr(each, key) / own for name, each in self.baselines.items()}

    def price(self, candidate: Candidate) -> float:
        """Return the seconds or the dollars that were minimised: to the target, or for a step."""
        unit = "dollars" if self.minimize == "dollars" else "seconds"
        return float(
            getattr(candidate, f"{unit}_to_target" if self.target else f"{unit}_per_round")
        )

    @cached_property
    def outages(self) -> tuple[Outage, ...]:
        """The job with ``survive=True``, whole and without each site or link. Empty if it stops."""
        machines = Machines(self.links, self.parameters, self.compute_seconds, self.transport)
        if self.best.baseline == DDP:
            return ()
        try:
            return tuple(outages(machines, self.best.gossip, self.best.definition))
        except ValueError:
            return ()

    def commands(self, path: str = "plan.json") -> list[tuple[str, str]]:
        """Return each site's name with the command to run there, given the plan's file."""
        job, order = None, range(self.links.n) if self.transport == "group" else None
        if self.best.baseline == DDP:
            return commands(self.links, None, self.ring, ddp=True)
        if "data" in self.workload and not self.stand_in:
            model = self.workload["model"]
            job = ["train", path, *(["--model", model] if ":" in model else []), "-o", "run"]
            if not (parts := Composed.of(self.best.definition)).preset:  # A file names no code.
                kind, keys = type(parts.rule), written(dict(parts.options))
                job += ["--algorithm", f"{kind.__module__}:{kind.__qualname__}{keys}"]
        return commands(self.links, job, order)

    @property
    def preparations(self) -> list[str]:
        """What must be done before the `commands` are run, in sentences."""
        return advice(self.links, group=self.best.baseline == DDP or self.transport == "group")

    @property
    def reason(self) -> str:
        """Why, in plain words, and whether a baseline is as good."""
        return " ".join(reasons.reason(self))

    @property
    def method(self) -> str:
        """What kind of number each one is."""
        return reasons.method(self)

    def table(self) -> list[dict[str, str]]:
        """Return the candidates as rows of text."""
        hidden = () if self.target else BASELINES[2:]  # Those are slow, or else on the front.
        shown = [it for it in self.candidates if it is self.best or it.baseline not in hidden]
        priced = any(each.dollars_per_day for each in self.candidates)
        return [each.cells(priced=priced, stand_in=self.stand_in) for each in shown]

    def summary(self) -> dict[str, Any]:
        """Return all but the gossip and the curves, as plain values."""
        plain = "basis stand_in minimize status noise heterogeneity parameters compute_seconds"
        return {
            "recommended": self.recommended,
            "reason": self.reason,
            "target": self.target and self.target._asdict(),
            "candidates": [each.summary() for each in self.candidates],
            **{key: getattr(self, key) for key in (*plain.split(), "speedups", "notes")},
            "outages": [each._asdict() for each in self.outages],
            "commands": self.commands(),
        }

    def _repr_html_(self) -> str:
        said = f"Recommended: {self.recommended}. {self.reason}"
        return html_table(self.table(), said, self.method, *self.notes)

    def __repr__(self) -> str:
        if math.isnan(seconds := self.best.seconds_to_target):
            return f"Plan({self.recommended!r}: {duration(self.best.seconds_per_round)} a step)"
        return f"Plan({self.recommended!r}: {duration(seconds)} by {self.basis})"
