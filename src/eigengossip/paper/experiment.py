"""Where and how the experiments train."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import eigengossip as eg


@dataclass(frozen=True)
class Runner:
    """The arguments of `reproduce` that every sweep shares."""

    folder: Path
    quick: bool
    threads: int | None
    progress: Callable[[int, int, str], None] | None

    def train(
        self, name: str, topologies: list[eg.Gossip], problem: eg.Problem, **settings: Any
    ) -> eg.Sweep:
        """Run a sweep, or what is left of it, and measure where each run ends."""

        def report(done: int, total: int) -> None:
            if self.progress:
                self.progress(done, total, name)

        out = self.folder / (name.replace(":", "-") + ("-quick" if self.quick else ""))
        return eg.simulate(
            topologies,
            problem,
            evaluations=1,
            threads=self.threads,
            out=out,
            progress=report,
            **settings,
        )

    def title(self, text: str) -> str:
        """Mark a title if it is of a quick run."""
        return f"Quick trial, not a result. {text}" if self.quick else text
