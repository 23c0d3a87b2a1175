"""Problems and algorithms from their names, a user's own code included."""

import importlib
import inspect
import re
import sys
from itertools import chain
from pathlib import Path
from typing import Any

from eigengossip.algorithms.options import keys_of, parsed, require_known, specs_in
from eigengossip.algorithms.presets import algorithm
from eigengossip.core.limits import choice
from eigengossip.problems.data.load import load_data
from eigengossip.problems.linear.problem import logistic, ridge
from eigengossip.problems.quadratic import quadratic
from eigengossip.problems.task import Problem
from eigengossip.problems.variants import is_named

MODELS = ("logistic", "ridge", "quadratic", "mlp", "lenet", "gpt")
_TEXT = ["data", "l2", "partition", "device", "autocast", "compile"]
#: The settings of a model on data, and those of a quadratic.
DATA = [*_TEXT, "label", "targets"]
_OWN_PART = re.compile(r", *(optimizer|outer|compress) *= *[\w.]+ *: *[^\W\d]", re.I)
CONSTANTS = list(inspect.signature(quadratic).parameters)


def build_problem(default: str, settings: dict[str, Any]) -> Problem:
    """Build the model that the settings name or imply, or else the default one."""
    given = dict(settings)
    implied = "quadratic" if given and given.keys() <= set(CONSTANTS) else default
    model, options = parsed(str(given.pop("model", implied)))
    if not (is_named(model) or names_code(model)):
        model = choice("model", model, MODELS)
    language = model == "gpt" or is_named(model)
    if options and not language:
        raise ValueError(f"The model {model} has no options; write just {model}.")
    allowed = _TEXT if language else CONSTANTS if model == "quadratic" else DATA
    if stray := given.keys() - set(allowed):
        name = min(stray).replace("_", "-")
        raise ValueError(f"{name} does not apply to the model {model}; leave one of them out.")
    if model == "quadratic":
        return quadratic(**given)
    return _language_model(model, options, given) if language else _on_data(model, given)


def _on_data(model: str, given: dict[str, Any]) -> Problem:
    targets = given.pop("targets", "classes" if model == "logistic" else None)
    data = load_data(given.pop("data", "digits"), label=given.pop("label", None), targets=targets)
    device = str(given.pop("device", "cpu"))
    linear = {"logistic": logistic, "ridge": ridge}.get(model)
    if linear and given.pop("autocast", False):
        raise ValueError(f"autocast is for neural networks, not for {model}; leave it out.")
    compiled = bool(linear and given.pop("compile", False))
    if linear and device.lower() == "cpu" and not compiled:
        return linear(data, **given)

    from eigengossip import torch

    if linear:
        return torch.on_device(linear(data, **given), device, compile=compiled)
    if ":" in model:
        return torch.problem(imported(model), data, device=device, **given)
    return {"mlp": torch.mlp, "lenet": torch.lenet}[model](data, device=device, **given)


def _language_model(model: str, options: dict[str, Any], given: dict[str, Any]) -> Problem:
    from eigengossip import torch

    if model == "gpt":
        require_known(model, options, ["layers", "width", "heads", "context"])
        return torch.gpt(**given, **options)
    require_known(model, options, ["context"])
    return torch.problem(model, **given, **options)


def own_algorithms(given: Any) -> list[Any]:
    """Split lists of algorithms, and build those that name the user's code."""
    return [
        _own_algorithm(it) if isinstance(it, str) and names_code(it) else it for it in _split(given)
    ]


def own_metrics(given: Any) -> list[Any]:
    """Split lists of metrics, and import those that name the user's code."""
    return [
        {it.partition(":")[2].strip(): imported(it)} if isinstance(it, str) and ":" in it else it
        for it in _split(given)
    ]


def _split(given: Any) -> list[Any]:
    pieces = (specs_in(item) if isinstance(item, str) else [item] for item in listed(given))
    return list(chain.from_iterable(pieces))


def names_code(spec: str) -> bool:
    """Return whether a model, an algorithm or a part of that is ``package.module:name``."""
    heads = (each.partition(",")[0] for each in specs_in(spec))
    return any(":" in it and not is_named(it) for it in heads) or bool(_OWN_PART.search(spec))


def _own_algorithm(spec: str) -> Any:
    """Give the factory the options that are its fields, and compose its result with the others."""
    reference, options = parsed(spec)
    for key in (it[1].lower() for it in _OWN_PART.finditer(spec)):
        options[key] = imported(options[key])
    if ":" not in reference:
        return algorithm(reference, **options)
    factory = imported(reference)
    own = {key: options.pop(key) for key in keys_of(factory) if key in options}
    try:
        rule = factory(**own)
    except TypeError as error:
        raise ValueError(f"Cannot build {reference} ({error}); correct it.") from error
    return algorithm(rule, **options)


def imported(reference: str) -> Any:
    """Return what ``package.module:name`` names, looking in the working folder too."""
    module_name, _, name = (part.strip() for part in reference.partition(":"))
    words = [*module_name.split("."), name]
    if module_name.endswith(".py") or not all(map(str.isidentifier, words)):
        raise ValueError(
            f"{reference!r} is not of the form package.module:factory; for ./models.py, write "
            "models:factory. Options follow a comma, as in momentum,beta=0.5."
        )
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    try:
        module = importlib.import_module(module_name)
    except ImportError as error:
        raise ValueError(
            f"Cannot import {module_name} ({error}); install it, or run from the folder it is in."
        ) from error
    if not callable(factory := getattr(module, name, None)):
        raise ValueError(f"{module_name} has no function or class called {name}; check the name.")
    if Path(module.__file__ or "").parent == Path(here):
        import cloudpickle

        cloudpickle.register_pickle_by_value(module)  # Other machines do not have this file.
    return factory


def listed(value: Any) -> list[Any]:
    """Return a setting that may be one item or several as a list."""
    return list(value) if isinstance(value, list | tuple) else [value]
