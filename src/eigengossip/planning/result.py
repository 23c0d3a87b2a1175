"""A plan, as its user sees it."""

from dataclasses import dataclass, replace
from typing import Any

from eigengossip.algorithms.composed import Composed
from eigengossip.algorithms.options import written
from eigengossip.gossip.core import Gossip
from eigengossip.io.display import duration, html_table
from eigengossip.planning import reasons
from eigengossip.planning.commands import advice, commands
from eigengossip.planning.graphs import ALL_REDUCE, METROPOLIS, RING, TREE
from eigengossip.planning.options import ALONE, DDP
from eigengossip.planning.script import script
from eigengossip.planning.shortlist import Shortlist

#: The parameters from which a model is too large to simulate.
LARGE = 10**8
#: Baselines that exchange in every step. In the table of a large model, DDP stands for them.
_EVERY_STEP = ALL_REDUCE, RING, TREE, METROPOLIS


@dataclass(frozen=True, eq=False, repr=False)
class Plan(Shortlist):
    """The answer of `plan`: a shortlist of candidates, with its reasons and what runs the best."""

    @property
    def recommended(self) -> str:
        """The name of the best candidate."""
        return self.best.name

    @property
    def learning_rate(self) -> float | None:
        """The best's step size, if it was tuned on the user's own model."""
        return self.best.step_size if self.basis == "simulation" and not self.stand_in else None

    @property
    def settings(self) -> dict[str, Any]:
        """The arguments that run it on the plan's own problem, for its slowest seed's rounds."""
        best = self.best
        if self.basis == "costs":
            return {"algorithm": best.definition}
        rounds = int(max([trial.reached for trial in best.trials] or [best.rounds_to_target]))
        own = {"algorithm": best.definition, "step_size": best.step_size, "rounds": rounds}
        return own | {key: self.workload[key] for key in self.workload.keys() & {"batch_size"}}

    @property
    def gossip(self) -> Gossip:
        """Its gossip, which carries the algorithm, the settings and the workload to a file."""
        training = {**self.workload, **self.settings}
        if self.stand_in:
            training["stand_in"] = True
        if self.learning_rate is None and self.parameters >= LARGE:
            training = {}
        return replace(self.best.gossip, training=training | {"algorithm": self.best.algorithm})

    def script(self, path: str = "plan.json") -> str:
        """Return the Python that sets up the optimisers of a ``model``, given the plan's file."""
        return script(self.best, path, self.learning_rate, scheduled=self.basis == "costs")

    def commands(self, path: str = "plan.json") -> list[tuple[str, str]]:
        """Return each site's name with the command to run there, given the plan's file."""
        job, order = None, range(self.links.n) if self.transport == "group" else None
        if self.best.baseline == DDP:
            return commands(self.links, None, self.ring, ddp=True)
        if (site := self.best.option.site) is not None:
            own = self.links.sites[site]
            start = f"torchrun --nproc-per-node {own.ranks}" if own.ranks > 1 else "python"
            return [(own.name, f"{start} train.py")]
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
        if self.best.baseline == ALONE:
            return []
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
        hidden = _EVERY_STEP if self.basis == "costs" else ()
        shown = [it for it in self.candidates if it is self.best or it.baseline not in hidden]
        priced = any(each.dollars_per_day for each in self.candidates)
        return [each.cells(priced=priced, stand_in=self.stand_in) for each in shown]

    def summary(self) -> dict[str, Any]:
        """Return all but the gossip and the curves, as plain values."""
        plain = "basis stand_in minimize status noise heterogeneity parameters compute_seconds"
        return {
            "recommended": self.recommended,
            "reason": self.reason,
            "target": self.target._asdict(),
            "candidates": [each.summary() for each in self.candidates],
            **{key: getattr(self, key) for key in (*plain.split(), "speedups", "notes")},
            "outages": [each._asdict() for each in self.outages],
            "script": self.script(),
            "commands": self.commands(),
        }

    def _repr_html_(self) -> str:
        said = f"Recommended: {self.recommended}. {self.reason}"
        return html_table(self.table(), said, self.method, *self.notes)

    def __repr__(self) -> str:
        seconds = duration(self.best.seconds_to_target)
        return f"Plan({self.recommended!r}: {seconds} by {self.basis})"
