"""Whether what an exchange has changed outlasts the next step."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from eigengossip.core.arrays import Array
from eigengossip.runtime.guards.sampling import ENTRIES, sample
from eigengossip.runtime.wrapped.optimizers import stepping

_FIRST_CHECKS, _MOST_ROUNDS = 4, 2048
_LEAST_VOTES, _MAJORITY = 8, 0.9


class Effect:
    """Samples the parameters around some exchanges, ever more rarely, and raises if two are undone.

    An entry counts as undone if it is next seen much nearer its value before the exchange than that
    after it. On non-IID data a correct update does the same. So PyTorch's optimisers are trusted,
    and under others an entry counts only if the exchange moved it far more than an update does.
    """

    def __init__(self, named: Mapping[str, Tensor], optimizer: Optimizer, fragments: int) -> None:
        self._names, self._parameters = list(named), list(named.values())
        self._optimizer, self._fragments = optimizer, fragments
        self._trusted = all(type(it).__module__.startswith("torch.") for it in stepping(optimizer))
        self._steps = self._due = self._checks = 0
        # Samples from before and after an update, its bound, and then one from after the exchange
        self._update: tuple[Array, Array, Array] | None = None
        self._exchange: tuple[Array, Array, Array, Array] | None = None
        self._votes = np.zeros(len(named), int)
        self._landed = np.full((len(named), ENTRIES), np.nan)  # where undone entries last went

    @property
    def due(self) -> bool:
        """Whether the next exchange is to be watched."""
        return self._steps >= self._due

    @contextmanager
    def update(self, *, watched: bool) -> Iterator[None]:
        """Enclose the optimiser's step. If it is ``watched``, an exchange follows in this round."""
        if not (watched or self._exchange):
            yield
            return
        before = sample(self._parameters)
        yield
        after = sample(self._parameters)
        if self._exchange:
            self._judge(before, after)
        self._update = (before, after, self._largest_update(after)) if watched else None

    def round_ended(self) -> None:
        """Note what the exchange has made of the parameters."""
        self._steps, self._exchange = self._steps + 1, None
        if self._update:
            self._exchange, self._update = (*self._update, sample(self._parameters)), None
            self._checks += 1
            passes, within = divmod(self._checks, self._fragments)
            if passes >= _FIRST_CHECKS and not within:
                self._due = self._steps + min(self._steps, _MOST_ROUNDS * self._fragments)

    def _largest_update(self, values: Array) -> Array:
        """Return a generous guess at how far a step at the present rate moves each tensor."""
        if self._trusted:
            return values[:, :1]
        optimizers = stepping(self._optimizer)
        rate = max(float(it.get("lr") or np.inf) for each in optimizers for it in each.param_groups)
        sizes = np.maximum(_size(values), 20 * _size(sample(self._parameters, gradients=True)))
        for size, parameter in zip(sizes, self._parameters, strict=True):
            held = [it for each in optimizers for it in each.state.get(parameter, {}).values()]
            if moments := [it for it in held if getattr(it, "shape", None) == parameter.shape]:
                size[:] = max(size[0], _size(sample(moments)).max())
        return rate * np.maximum(1, sizes)

    @np.errstate(all="ignore")
    def _judge(self, before: Array, after: Array) -> None:
        assert self._exchange
        start, unmixed, largest, mixed = self._exchange
        moved, edited = abs(mixed - unmixed), (before != mixed).any(1, keepdims=True)
        update = np.minimum(_size(unmixed - start), largest)
        far = (moved > 8 * update) & (update > 0) & (not self._trusted)
        voting = (moved > 0) & (edited | far)
        landed = np.where(edited, before, after)
        undone = voting & (abs(landed - unmixed) < moved / 4)
        # A constraint undoes an exchange too, but it brings an entry to the same bound each time.
        again, anew = undone & (abs(landed - self._landed) > 0), undone & (landed != self._landed)
        self._landed = np.where(moved > 0, np.where(undone, landed, np.nan), self._landed)
        least = np.maximum(_MAJORITY * voting.sum(1), (moved > 0).sum(1) / 2)
        self._votes = np.where(again.sum(1) >= least, self._votes + again.sum(1), 0)
        if (anew.sum(1) > least).any():  # A suspicion is followed up at once.
            self._due = 0
        for k in np.flatnonzero(self._votes >= _LEAST_VOTES):
            who = "the code between two steps" if edited[k] else "the optimiser's next step"
            raise ValueError(
                f"Exchanges have no effect on {self._names[k]}, as {who} puts it back from a copy "
                "of its own, such as master weights; let it update the parameter in place, or keep "
                'that copy in the optimiser\'s state under the key "master".'
            )


def _size(rows: Array) -> Array:
    """Return the root mean square of each row's entries that are not zero."""
    counts = np.maximum(1, np.count_nonzero(rows, axis=1))
    return (np.linalg.norm(rows, axis=1) / np.sqrt(counts))[:, None]
