"""A problem with other values for some of its settings."""

import inspect
from dataclasses import asdict, replace
from typing import Any

from eigengossip.core.limits import number
from eigengossip.problems.partitions import partition
from eigengossip.problems.quadratic import Quadratic, quadratic
from eigengossip.problems.task import Problem

_OF_PARTITIONS = {"partition": "{}", "alpha": "dirichlet:{}", "shards": "shards:{}"}

#: What the name of a model of Transformers starts with.
PREFIX = "hf:"


def is_named(model: str) -> bool:
    """Return whether a model is written as ``hf:NAME``."""
    return model.strip().lower().startswith(PREFIX)


def options_of(problem: Problem) -> list[str]:
    """Return the settings that can be changed."""
    if isinstance(problem, Quadratic):
        return list(inspect.signature(quadratic).parameters)
    return (
        ["l2", *_OF_PARTITIONS] if hasattr(getattr(problem, "host", problem), "partition") else []
    )


def varied(problem: Any, options: dict[str, Any], *, shuffle: bool = False) -> Problem:
    """Return a problem with some of those settings, which shares its data with the given one."""
    if not (options or shuffle):
        return problem
    if shuffle and "partition" not in options_of(problem):
        raise ValueError("Epochs are passes over data, and this problem has none; give rounds.")
    if isinstance(problem, Quadratic):
        return quadratic(**asdict(problem) | options)
    if hasattr(problem, "host"):
        return replace(problem, host=varied(problem.host, options, shuffle=shuffle))
    named = [form.format(options[key]) for key, form in _OF_PARTITIONS.items() if key in options]
    if len(named) > 1:
        raise ValueError(f"{' and '.join(named)} are both partitions; vary one of them.")
    split = partition(*named or [problem.partition], shuffle=shuffle or problem.partition.shuffle)
    return replace(problem, partition=split, l2=number("l2", options.get("l2", problem.l2)))


def examples_in_epoch(problem: Any) -> int:
    """Return how many examples the nodes hold together."""
    given = getattr(problem, "host", problem).partition.given
    return sum(map(len, given)) or problem.settings()["training_examples"]
