"""Algorithms by name, as in ``tracking`` or ``choco,top-k=0.01,gamma=0.05``."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import fields
from typing import Any, TypeAlias

from eigengossip.algorithms.base import Algorithm
from eigengossip.algorithms.choco import Choco
from eigengossip.algorithms.dsgd import DSGD, AllReduce, LocalSGD, NoCommunication
from eigengossip.algorithms.exact_diffusion import ExactDiffusion
from eigengossip.algorithms.momentum import Adam, Momentum, QuasiGlobal
from eigengossip.algorithms.push_sum import PushSum
from eigengossip.algorithms.slow_links import Bfloat16, Overlap, OverlapBfloat16
from eigengossip.algorithms.tracking import Tracking
from eigengossip.core.limits import choice

BUILT_IN: dict[str, Any] = {
    str(kind.label): kind
    for kind in (
        *(DSGD, Momentum, QuasiGlobal, Adam, Tracking, ExactDiffusion, PushSum, Choco),
        *(Bfloat16, Overlap, OverlapBfloat16, AllReduce, LocalSGD, NoCommunication),
    )
}
#: An `Algorithm`, text that names one or more, or several of those.
Algorithms: TypeAlias = Algorithm | str | Iterable[Algorithm | str]


def specs_in(text: str) -> list[str]:
    """Split a list of algorithms. What holds ``=`` is an option of the algorithm before it.

    >>> specs_in("dsgd, momentum,beta=0.5,tracking")
    ['dsgd', 'momentum,beta=0.5', 'tracking']
    """
    return [spec.strip() for spec in re.split(r",(?![^,]*=)", text) if spec.strip()]


def with_options(kind: str, spec: str, classes: dict[str, Any]) -> Any:
    """Build the dataclass that ``name,key=value...`` describes."""
    head, *written = spec.split(",")
    name = choice(kind, head, classes)
    return configured(classes[name], name, written)


def configured(factory: Any, name: str, written: list[str]) -> Any:
    """Build a dataclass from options that are written as ``key=value``."""
    known = [field.name.replace("_", "-") for field in fields(factory)]
    options: dict[str, Any] = {}
    for option in filter(str.strip, written):
        if not known:
            raise ValueError(f"{name} has no options; write just {name}.")
        key, _, text = option.partition("=")
        key = choice(f"option of {name}", key.strip(), known)
        if key in options:
            raise ValueError(f"{name} sets {key} twice; keep one.")
        options[key] = _value(text.strip())
    return factory(**{key.replace("-", "_"): value for key, value in options.items()})


def _value(text: str) -> int | float | str:
    """Read a number. Other text is left for the option's own check to refuse."""
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return text


def algorithms(given: Algorithms) -> list[Algorithm]:
    """Return the algorithms, whose names must differ."""
    found: list[Algorithm] = []
    for item in given if isinstance(given, Iterable) and not isinstance(given, str) else [given]:
        if isinstance(item, str):
            found += [with_options("algorithm", spec, BUILT_IN) for spec in specs_in(item)]
        elif isinstance(item, Algorithm):
            found.append(item)
        else:
            raise ValueError(f"An algorithm is a name or an instance of Algorithm, not {item!r}.")
    if not found:
        raise ValueError(f"No algorithm was given; choose from {', '.join(BUILT_IN)}.")
    names = [algorithm.name for algorithm in found]
    if twice := {name for name in names if names.count(name) > 1}:
        raise ValueError(f"Two algorithms are called {min(twice)}; keep one, or relabel the other.")
    return found


def one_algorithm(given: Algorithms) -> Algorithm:
    """Return the algorithm, where there is room for no more."""
    first, *more = algorithms(given)
    if more:
        raise ValueError(
            f"This takes one algorithm, not {first.name} and {more[0].name}; keep one."
        )
    return first
