"""The options of a grid, and the topologies, algorithms and problems that they make."""

import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import product
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from eigengossip.algorithms.base import Algorithm
from eigengossip.algorithms.options import specs_in, value_of
from eigengossip.algorithms.presets import KEYS, with_options
from eigengossip.core.limits import whole
from eigengossip.gossip.building import spec
from eigengossip.gossip.building.build import topology
from eigengossip.gossip.core import Gossip
from eigengossip.problems import variants
from eigengossip.problems.task import Problem, require_problem

#: For each option, the values to try.
Values: TypeAlias = Mapping[str, Any]
#: A problem, or a function that makes one from options of the grid.
Problems: TypeAlias = Problem | Callable[..., Problem]

MAX_RUNS = 10**5
OF_RUNS = ("step_size", "batch_size", "weight_decay", "step_schedule", "faults")
OF_GOSSIP = ("weights", "bulk", "drop", "steps", "local_steps")
_ALIASES = {"nodes": "n", "lr": "step_size", "learning_rate": "step_size"}


class Variant(NamedTuple):
    """A topology and an algorithm under some options.

    Attributes
    ----------
    given, options
        Their names without the options, and those of the options that apply to them.
    problem
        Its place among the problems.
    """

    given: tuple[str, str]
    options: dict[str, Any]
    gossip: Gossip
    algorithm: Algorithm
    problem: int


def listed(value: Any) -> list[Any]:
    """Return a setting that may be one item or several as a list."""
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def values_of(given: Values | None, problem: Problems) -> dict[str, list[Any]]:
    """Return each option's distinct values, under the name that Python has for it.

    >>> values_of({"Outer-LR": "0.5, 1", "nodes": range(2, 4), "outer": "local"}, None)
    {'outer_lr': [0.5, 1], 'n': [2, 3], 'outer': ['local']}
    """
    if not isinstance(given, Mapping | None):
        raise ValueError(
            f"Give options with their values, as in {{'every': [10, 50]}}, not {given!r}."
        )
    found = {}
    for written, values in (given or {}).items():
        key = str(written).strip().lower().replace("-", "_")
        key = written if written in _arguments(problem) else _ALIASES.get(key, key)
        if isinstance(values, str):
            values = map(value_of, specs_in(values))
        own = [it.item() if isinstance(it, np.generic) else it for it in listed(values)]
        if not own or not all(isinstance(it, int | float | str) for it in own):
            raise ValueError(f"{written} needs a list of numbers or names, not {own!r}.")
        if key in found:
            raise ValueError(f"{written} is given twice; keep one.")
        found[key] = list(dict.fromkeys(own))
    return found


def expanded(
    gossips: list[Gossip],
    algorithms: list[Algorithm],
    problem: Problems,
    values: dict[str, list[Any]],
    *,
    shuffle: bool,
) -> tuple[list[Variant], list[Problem]]:
    """Return every distinct variant, and the problems that they need."""
    whole("The size of the grid", math.prod(map(len, values.values())), 1, MAX_RUNS)
    of_problem, problems = _problems(problem, values, shuffle)
    found, places = {}, {chosen: place for place, chosen in enumerate(problems)}
    common = {*of_problem, *OF_RUNS}
    for given, method in product(gossips, algorithms):
        of_gossip = [key for key in values if key in {*_options_of(given)} - (common - {"n"})]
        name = _without_size(given.name) if "n" in of_gossip else given.name
        rebuilt = {
            tuple(it.values()): _rebuilt(given, it) for it in _combinations(values, of_gossip)
        }
        for options in _combinations(values, list(values)):
            taken = {*common, *of_gossip}
            algorithm, used = with_options(method, {k: options[k] for k in options.keys() - taken})
            own = {key: value for key, value in options.items() if key in {*taken, *used}}
            gossip = rebuilt[tuple(map(options.get, of_gossip))]
            place = places[tuple(map(options.get, of_problem))]
            variant = Variant((name, method.name), own, gossip, algorithm, place)
            found[given.name, method.name, str(own)] = variant
    for key in values.keys() - {key for it in found.values() for key in it.options}:
        of_problems = variants.options_of(next(iter(problems.values())))
        known = _hyphenated(", ".join([*OF_RUNS, "n", *OF_GOSSIP, *of_problems, *KEYS]))
        raise ValueError(
            f"No topology, algorithm or problem of this sweep has the option {_hyphenated(key)}. "
            f"Give an option of the algorithm itself, or one of these: {known}."
        )
    return list(found.values()), list(problems.values())


def _problems(
    given: Any, values: dict[str, list[Any]], shuffle: bool
) -> tuple[list[str], dict[tuple[Any, ...], Problem]]:
    """Return the options that belong to the problem, and the problem for each choice of those."""
    arguments, problems = _arguments(given), {}
    for key, argument in arguments.items():
        if argument.default is argument.empty and key not in values:
            raise ValueError(f"The function for the problem needs {key}; put that in the grid.")
    for made in _combinations(values, [key for key in values if key in arguments]):
        base = require_problem(given(**made) if made else given)
        own = [key for key in values if key in variants.options_of(base) and key not in made]
        for changes in _combinations(values, own):
            problems[*made.values(), *changes.values()] = variants.varied(
                base, changes, shuffle=shuffle
            )
    return [*made, *own], problems


def _hyphenated(key: str) -> str:
    return key.replace("_", "-")


def _arguments(problem: Any) -> Mapping[str, inspect.Parameter]:
    """Return the named arguments of a function that makes a problem. A problem has none."""
    if not callable(problem) or isinstance(problem, Problem):
        return {}
    found = inspect.signature(problem).parameters
    return {k: it for k, it in found.items() if it.kind not in (it.VAR_POSITIONAL, it.VAR_KEYWORD)}


def _combinations(values: dict[str, list[Any]], keys: list[str]) -> Iterator[dict[str, Any]]:
    for chosen in product(*(values[key] for key in keys)):
        yield dict(zip(keys, chosen, strict=True))


def _options_of(gossip: Gossip) -> list[str]:
    family = gossip.name.partition(":")[0].lower()
    own = ["n", *spec.own_options(family)] if ":" in gossip.name and family in spec.FAMILIES else []
    return [*OF_GOSSIP, *own]


def _without_size(name: str) -> str:
    head, comma, options = name.partition(",")
    return head.partition(":")[0] + comma + options


def _rebuilt(gossip: Gossip, options: dict[str, Any]) -> Gossip:
    """Build gossip again from its spec if it has one, and otherwise add the options to it."""
    if not options or "n" not in _options_of(gossip):
        return topology(gossip, **options) if options else gossip
    head, *written = gossip.name.split(",")
    head = f"{head.partition(':')[0]}:{options['n']}" if "n" in options else head
    added = {_hyphenated(key): value for key, value in options.items() if key != "n"}
    kept = [it for it in written if _hyphenated(it.partition("=")[0].lower()) not in added]
    return topology(",".join([head, *kept, *(f"{key}={value}" for key, value in added.items())]))
