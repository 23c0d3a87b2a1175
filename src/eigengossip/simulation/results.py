"""A run, and the summary of some."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from eigengossip.algorithms.rules.dsgd import DDP, AllReduce, LocalSGD, NoCommunication
from eigengossip.core.arrays import Array
from eigengossip.problems.metrics import Curve

BASELINES = (DDP.label, AllReduce.label, LocalSGD.label, NoCommunication.label)


@dataclass(frozen=True, eq=False)
class Run:
    """One topology trained with one algorithm, one step size and one seed.

    Attributes
    ----------
    trained_on
        The name of the gossip that it used: the topology, unless the algorithm is a baseline.
    status
        ``ok`` or ``diverged``. A diverged run stops at the first evaluation that shows it.
    engine
        ``fused`` or ``stepwise``, or how PyTorch held the nodes.
    bytes_per_round
        What a node sends in a round: its messages of all rounds, times its mean of neighbours.
    training_seconds, evaluation_seconds
        Wall time, without compilation.
    options, given
        The values that it has from the sweep's ``grid``, ``tune`` and ``faults``, and the names of
        the topology and the algorithm without those.
    modelled_seconds
        An estimate of the time of a round on the sweep's ``links``, or NaN.
    rounds_per_epoch
        NaN, unless the sweep counts epochs.
    algorithm_noise_gain, algorithm_noise_gain_error
        As in `Analysis`. None if it could not be estimated in as many rounds as the sweep took.
    parameters
        The final models, of shape ``(n, d)``, if they were kept.
    outer
        The rule of its outer step, which ``auto`` has chosen if none was given.
    rounds_of_bytes, rounds_of_seconds
        If the gossip's rounds differ in cost: for each evaluation, how many mean rounds cost as
        much as those up to it.
    """

    topology: str
    algorithm: str
    trained_on: str
    nodes: int
    step_size: float
    seed: int
    status: str
    engine: str
    bytes_per_round: float
    training_seconds: float
    evaluation_seconds: float
    curve: Curve
    options: dict[str, Any] = field(default_factory=dict)
    given: tuple[str, ...] = ()
    modelled_seconds: float = math.nan
    rounds_per_epoch: float = math.nan
    parameters: Array | None = field(default=None, repr=False)
    algorithm_noise_gain: float | None = None
    algorithm_noise_gain_error: float | None = None
    outer: str | None = None
    rounds_of_bytes: tuple[float, ...] = ()
    rounds_of_seconds: tuple[float, ...] = ()

    @property
    def bytes_sent(self) -> Array:
        """What a node has sent by each point of the curve."""
        return self._counted(self.rounds_of_bytes) * self.bytes_per_round

    @property
    def seconds(self) -> Array:
        """An estimate of the time on the sweep's ``links`` at each point of the curve, or NaN."""
        return self._counted(self.rounds_of_seconds) * self.modelled_seconds

    def _counted(self, rounds: tuple[float, ...]) -> Array:
        return np.array(rounds[: len(self.curve.rounds)]) if rounds else self.curve.rounds


@dataclass(frozen=True)
class Summary:
    """One topology and algorithm at its best step size and tuned options.

    The best has the lowest final train loss, unless the sweep is tuned by something else. A setting
    at which any seed diverged cannot be the best. If none is left, the status is ``diverged``, the
    step size is the smallest tried, and the metrics are NaN.

    Attributes
    ----------
    noise_gain, noise_gain_error, gap_bound
        The `Analysis` of the gossip that it trained on, without any faults.
    algorithm_noise_gain, algorithm_noise_gain_error
        Those of the algorithm on it, as for a `Run`.
    train_loss, node_loss, consensus_error, test_accuracy, test_loss
        The final `Metrics`, averaged over seeds. Each has a standard error, NaN for one seed.
    seconds_per_round
        Wall time of training alone, in one run.
    diverged_step_sizes
        The step sizes at which a seed diverged.
    grid_edge
        ``smallest`` or ``largest`` if the best step size is that of several tried, else None.
    outer, options, given
        As for a `Run`.
    extra
        Further metrics and the costs of a target, each with its ``_stderr``. A cost is infinite if
        any seed misses the target. They can be read as attributes too.
    """

    topology: str
    algorithm: str
    trained_on: str
    nodes: int
    noise_gain: float | None
    noise_gain_error: float | None
    gap_bound: float | None
    step_size: float
    status: str
    seeds: int
    train_loss: float
    train_loss_stderr: float
    node_loss: float
    node_loss_stderr: float
    consensus_error: float
    consensus_error_stderr: float
    test_accuracy: float
    test_accuracy_stderr: float
    bytes_per_round: float
    seconds_per_round: float
    engine: str
    diverged_step_sizes: tuple[float, ...]
    grid_edge: str | None
    test_loss: float = math.nan
    test_loss_stderr: float = math.nan
    algorithm_noise_gain: float | None = None
    algorithm_noise_gain_error: float | None = None
    outer: str | None = None
    options: dict[str, Any] = field(default_factory=dict, hash=False)
    given: tuple[str, ...] = ()
    extra: dict[str, float] = field(default_factory=dict, hash=False)

    def __getattr__(self, name: str) -> float:
        if name in vars(self).get("extra", ()):
            return self.extra[name]
        raise AttributeError(f"A Summary has no {name}.")

    @property
    def label(self) -> str:
        """What figures and notices call it. A baseline's is the same under every topology."""
        return self.label_without(())

    def label_without(self, keys: Collection[str]) -> str:
        """Return the label without some of the options."""
        where, algorithm = self.given or (self.trained_on, self.algorithm)
        if (name := algorithm.partition(",")[0]) in BASELINES:
            alike = name == LocalSGD.label or "local-steps" not in self.trained_on
            where = f"{self.nodes:,} nodes" if alike else self.trained_on
            where = "n nodes" if "n" in self.options else where
        options = [
            value if key == "faults" else option_text(key, value)
            for key, value in self.options.items()
            if key not in keys and (key, value) != ("faults", "none")
        ]
        where += f" with {', '.join(options)}" if options else ""
        return where if algorithm == "dsgd" else f"{algorithm} on {where}"

    def as_dict(self) -> dict[str, Any]:
        """Return flat columns, as ``--json`` and ``summary.csv`` have them."""
        own = {key: v for key, v in vars(self).items() if key not in ("options", "given", "extra")}
        return own | self.options | self.extra


def option_text(key: str, value: Any) -> str:
    """Return an option as it is written."""
    return f"{key.replace('_', '-')}={f'{value:g}' if isinstance(value, float) else value}"
