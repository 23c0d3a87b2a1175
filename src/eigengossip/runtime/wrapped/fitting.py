"""How the wrapped optimiser and the algorithm's own go together."""

import warnings
from dataclasses import replace

from torch import optim
from torch.optim import Optimizer

from eigengossip.algorithms.composed import Composed
from eigengossip.algorithms.parts import optimizers
from eigengossip.algorithms.parts.muon import Muon
from eigengossip.runtime.wrapped.optimizers import parameters_of, stepping


def applied(algorithm: Composed, optimizer: Optimizer) -> Composed:
    """Return the algorithm without its own optimiser, whose place the wrapped one takes.

    If that is plain SGD, ``momentum``, ``adam`` and a user's own optimiser part keep theirs.
    """
    if algorithm.brings_optimizer and _families(optimizer) == {optimizers.SGD}:
        return algorithm
    return replace(algorithm, optimizer=optimizers.SGD())


def warn_if_other(algorithm: Composed, optimizer: Optimizer) -> None:
    """Tell the user if the algorithm names another kind of optimiser than the wrapped one."""
    asked = algorithm.brings_optimizer or "optimizer" in dict(algorithm.options)
    asked |= isinstance(algorithm.optimizer, Muon)
    families = Muon, optimizers.Adam, optimizers.Momentum, optimizers.SGD
    named = next((kind for kind in families if isinstance(algorithm.optimizer, kind)), None)
    replaced = applied(algorithm, optimizer) is not algorithm
    if asked and replaced and named not in _families(optimizer):
        first = type(stepping(optimizer)[0]).__name__
        warnings.warn(
            f"{algorithm.name} names an optimiser, but the wrapped {first} is "
            "the one that steps; wrap the kind that the learning rate was tuned for.",
            stacklevel=3,
        )


def require_fitting(algorithm: Composed, optimizer: Optimizer) -> None:
    """Refuse an optimiser that the algorithm cannot work with."""
    codec, rule = algorithm.codec, algorithm.rule
    quantizes = (codec and not codec.share) or getattr(rule, "bits", None)
    if quantizes and any(p.is_complex() and p.requires_grad for p in parameters_of(optimizer)):
        raise ValueError(
            f"{algorithm.name} would drop the imaginary part of a complex parameter; use top-k or "
            "no codec, or hold the parameter as torch.view_as_real does."
        )
    if not algorithm.optimizer.built_in and _families(optimizer) != {optimizers.SGD}:
        raise ValueError(
            f"{algorithm.optimizer} gives the direction, along which the wrapped optimiser has "
            "only to step; wrap plain SGD, with the learning rate and any weight decay."
        )
    if algorithm.preset == "quasi-global" and _families(optimizer) != {optimizers.SGD}:
        raise ValueError(
            "quasi-global has a momentum of its own, which the wrapped optimiser's would multiply; "
            "wrap plain SGD, or use dsgd."
        )


def _families(optimizer: Optimizer) -> set[type[optimizers.Optimizer] | None]:
    return set(map(_family, stepping(optimizer)))


def _family(optimizer: Optimizer) -> type[optimizers.Optimizer] | None:
    if "muon" in type(optimizer).__name__.lower():
        return Muon
    if isinstance(optimizer, optim.SGD):
        heavy = any(group["momentum"] for group in optimizer.param_groups)
        return optimizers.Momentum if heavy else optimizers.SGD
    return optimizers.Adam if isinstance(optimizer, optim.Adam | optim.AdamW) else None
