"""The metrics that a run measures beside the usual ones."""

from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import Any, TypeAlias

import numpy as np

from eigengossip.core.arrays import Array
from eigengossip.core.limits import choice
from eigengossip.problems.metrics import NAMES, OPTIONAL
from eigengossip.problems.task import Task

#: The name of a built-in metric, functions of the parameters by their names, or several of those.
MetricsLike: TypeAlias = str | Callable[[Array], float] | Mapping[str, Any] | Iterable[Any]
#: By name, a user's function, or None for a built-in metric.
Measures: TypeAlias = dict[str, Callable[[Array], float] | None]

_COLUMNS = {*NAMES, "topology", "algorithm", "step_size", "seed", "status", "round", "bytes_sent"}
_COLUMNS |= {"epoch", "seconds", "nodes", "seeds", "engine", "label", "options"}
_COLUMNS |= {"noise_gain", "algorithm_noise_gain"}


def measures_of(given: MetricsLike | None) -> Measures:
    """Return the metrics by name.

    >>> list(measures_of(["gradient-norm", {"top": max}, min]))
    ['gradient_norm', 'top', 'min']
    """
    if isinstance(given, str):
        names = (
            choice("metric", it, [k.replace("_", "-") for k in (*OPTIONAL, *NAMES)])
            for it in given.split(",")
        )
        return {name: None for it in names if (name := it.replace("-", "_")) in OPTIONAL}
    if callable(given):
        return measures_of({getattr(given, "__name__", None): given})
    if not isinstance(given, Mapping):
        return {k: v for each in given or () for k, v in measures_of(each).items()}
    for name, function in given.items():
        if not isinstance(name, str) or name == "<lambda>" or not callable(function):
            raise ValueError(
                "Give each metric a name and a function, as in {'norm': np.linalg.norm}."
            )
        if name in _COLUMNS or name.endswith(("_stderr", "_to_target")):
            raise ValueError(
                f"The results have a column {name} already; call your metric otherwise."
            )
    return dict(given)


def measured(measures: Measures, task: Task, state: dict[str, Array], t: int) -> dict[str, float]:
    """Return each metric of an engine's state. A user's function gets a copy of the parameters."""
    found = {}
    for name, function in measures.items():
        try:
            if not (function or hasattr(task, name)):
                raise ValueError("this problem does not have it")
            value: Any = function(state["x"].copy()) if function else getattr(task, name)(state)
        except Exception as error:
            reason = f"{type(error).__name__}: {error}" if function else error
            raise ValueError(f"The metric {name} failed in round {t}: {reason}.") from error
        number = value.item() if getattr(value, "shape", None) == () else value
        if not isinstance(number, Real | np.bool_):
            kind = (
                f"an array of shape {value.shape}" if hasattr(value, "shape") else repr(value)[:60]
            )
            raise ValueError(f"The metric {name} returned {kind} in round {t}; return one number.")
        found[name] = float(number)
    return found
