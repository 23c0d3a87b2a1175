"""One rank's part in `train`: resuming, saving, stopping and the results."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any

import numpy as np

from eigengossip.core.tensors import all_finite
from eigengossip.io.files import replacing, write_csv
from eigengossip.problems.metrics import NAMES, Metrics
from eigengossip.runtime.checkpoints import file
from eigengossip.runtime.checkpoints.folder import RankFolder
from eigengossip.runtime.checkpoints.job import load_checkpoint, save_checkpoint, surpassed
from eigengossip.runtime.monitor import Stats
from eigengossip.runtime.protocol.facts import Facts
from eigengossip.runtime.sites.elastic import ElasticPeers
from eigengossip.runtime.stopping import Stopping
from eigengossip.runtime.transport import collectives
from eigengossip.simulation import loop
from eigengossip.simulation.recipe import Recipe
from eigengossip.simulation.results import Run
from eigengossip.torch.engine.rank import RankTrainer

_RATE = "the step size"
_MONITOR_SECONDS = 10.0


@dataclass
class Log:
    """What a job has measured, and the settings under which it may resume."""

    facts: Facts
    rounds: int
    progress: loop.Progress = field(default_factory=loop.Progress)
    ended: bool = False

    def state_dict(self) -> dict[str, Any]:
        """Return plain values."""
        done = self.progress
        return {
            "facts": dict(self.facts),
            "points": {t: [*metrics.named().values()] for t, metrics in done.points.items()},
            "seconds": {"training": done.training_seconds, "evaluation": done.evaluation_seconds},
            "diverged": done.diverged,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore them, if they are of this job. One that has not ended may change its rate."""
        self.ended = state["diverged"] or self.rounds in state["points"]
        saved = state["facts"] | ({} if self.ended else {_RATE: self.facts[_RATE]})
        if found := self.facts.difference(saved, "now", "in the checkpoint"):
            raise ValueError(f"The folder holds another job: {found}; choose a new folder.")
        done = self.progress
        done.points = {t: Metrics(*values) for t, values in state["points"].items()}
        done.training_seconds, done.evaluation_seconds = state["seconds"].values()
        done.diverged = state["diverged"]


class RankJob:
    """Trains a rank, with its results and checkpoints in a folder if there is one."""

    def __init__(
        self,
        rank: RankTrainer,
        log: Log,
        folder: Path | None,
        checkpoint_rounds: int,
        monitor: Callable[[Stats], None] | None,
    ) -> None:
        self._rank, self._optimizer, self._log, self._folder = rank, rank.optimizer, log, folder
        self._every, self._monitor, self._monitored = checkpoint_rounds, monitor, monotonic()
        peers = rank.optimizer.peers
        self._elastic = peers if isinstance(peers, ElasticPeers) else None
        if folder:
            load_checkpoint(folder / "checkpoints", self._optimizer, log=log)
        if log.ended and (saved := self._optimizer.node.saved_with):
            raise ValueError(f"The folder holds another job, of {saved}; choose a new folder.")
        log.progress.rounds = self._optimizer.rounds
        self._saves = self._optimizer.rounds // checkpoint_rounds
        if self._elastic:  # Others may lack it, and all must come to the same evaluations.
            log.progress.points.pop(log.progress.rounds, None)
        elif folder:
            rank.after_step = Stopping(self._optimizer).look

    def run(self, recipe: Recipe, stops: list[int]) -> Run:
        """Train and evaluate up to the last of the stops, and save the results."""
        rank, progress = self._rank, self._log.progress
        sound = partial(Metrics.sound, ceiling=rank.task.loss_ceiling())

        def between(_: int) -> None:
            progress.rounds = self._optimizer.rounds
            self._report(last=False)

        try:
            if self._folder and self._elastic:
                RankFolder.of(self._folder / "checkpoints", self._elastic).claim()
            loop.train(rank, progress, stops, sound, between=between, pause_every=self._every)
            self._report(last=True)
        except FloatingPointError as error:
            print(error, file=sys.stderr, flush=True)
            progress.diverged, progress.rounds = True, self._optimizer.rounds
            progress.points[progress.rounds] = Metrics.of({})
            if self._elastic:
                return progress.run(recipe, rank.name)
        progress.points = dict(sorted(progress.points.items()))
        return self._saved(progress.run(recipe, rank.name))

    def _report(self, *, last: bool) -> None:
        due, self._saves = self._saves, self._optimizer.rounds // self._every
        if self._folder and (last or self._saves != due):
            save_checkpoint(self._folder / "checkpoints", self._optimizer, log=self._log)
        if self._monitor and (last or monotonic() - self._monitored > _MONITOR_SECONDS):
            self._monitored = monotonic()
            self._monitor(self._optimizer.stats)

    def _saved(self, run: Run) -> Run:
        """Return the run with the living ranks' bytes and times, the same on each, and save it."""
        optimizer, folder = self._optimizer, self._folder
        sent = optimizer.bytes_sent / max(1, optimizer.rounds)
        own = sent, run.training_seconds, run.evaluation_seconds
        shared = np.array(list(collectives.share(optimizer.peers, "the results", own).values()))
        if folder:
            with optimizer.averaged() as model:
                weights = {name: t.to("cpu", copy=True) for name, t in model.state_dict().items()}
                finite = all_finite(p.detach() for p in model.parameters())
            if optimizer.peers.leads and not surpassed(folder / "checkpoints", optimizer):
                rows = ([t, *metrics.named().values()] for t, metrics in run.curve.points().items())
                write_csv(folder / "curve.csv", ["round", *NAMES], rows)
                if finite:
                    with replacing(folder / "model.pt") as scratch:
                        file.save(weights, scratch)
        return replace(
            run,
            nodes=len(shared),
            bytes_per_round=float(shared[:, 0].mean()),
            training_seconds=float(shared[:, 1].max()),
            evaluation_seconds=float(shared[:, 2].min()),
        )
