"""A sweep from flags, a TOML file and what a plan brings."""

import inspect
import tomllib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from eigengossip.core.limits import MAX_SEED, choice, whole
from eigengossip.experiments.building import (
    CONSTANTS,
    DATA,
    build_problem,
    listed,
    names_code,
    own_algorithms,
    own_metrics,
)
from eigengossip.gossip.building.build import several, topology
from eigengossip.gossip.core import Gossip
from eigengossip.io.files import PathLike, text_of
from eigengossip.problems.data.named import NAMES
from eigengossip.problems.data.text import STDLIB
from eigengossip.simulation.sweeps.options import MAX_RUNS
from eigengossip.simulation.sweeps.simulate import simulate
from eigengossip.timing.links import Links, read_links


def _parameters(function: Any, *left_out: str) -> list[str]:
    return [name for name in inspect.signature(function).parameters if name not in left_out]


_GOSSIP = _parameters(topology, "source", "seed", "name")
_SWEEP = _parameters(simulate, "topologies", "problem", "executor", "progress")
_LINKS = _parameters(read_links, "network")
_KEYS = ["topologies", "model", "seed", "scheduler", *_SWEEP, *DATA, *CONSTANTS, *_GOSSIP, *_LINKS]
_GRIDS = ("grid", "tune")
#: The settings of training that a plan brings with it.
PLANNED = ("algorithm", "step_size", "batch_size", "rounds")
_ALIASES = {"topology": "topologies", "algorithms": "algorithm", "step_sizes": "step_size"}
_ALIASES |= {"metric": "metrics", "site_table": "sites"}
_ALIASES |= {"lr": "step_size", "learning_rate": "step_size"}


def load_experiment(path: PathLike | None = None, /, **overrides: Any) -> dict[str, Any]:
    """Read a sweep from a TOML file, and return the keyword arguments for `simulate`.

    The keys are ``topologies`` and those flags of ``eigengossip simulate`` that say what to train.
    Paths are relative to the file. ``overrides`` take precedence, and only they may name a
    ``scheduler``, or code as ``package.module:factory``. A plan among the topologies fills in what
    is left out.
    """
    settings = {} if path is None else _read(Path(path).expanduser())
    flags = {_key(written): value for written, value in overrides.items()}
    if flags.keys() & (lengths := {"rounds", "epochs"}):
        settings = {key: value for key, value in settings.items() if key not in lengths}
    for key, value in flags.items():
        settings[key] = settings.get(key, {}) | _options(value) if key in _GRIDS else value

    def chosen(keys: list[str]) -> dict[str, Any]:
        return {key: settings[key] for key in keys if key in settings}

    sources = listed(settings.get("topologies", []))
    gossips = several([topology(source, **chosen(_GOSSIP)) for source in sources])
    if planned := _planned(gossips, settings):
        settings |= planned
        said = ", ".join(f"{key.replace('_', ' ')} {value}" for key, value in planned.items())
        note = f"The plan sets {said}."
        gossips = [replace(it, notes=(*it.notes, note)) if it.training else it for it in gossips]
    arguments = chosen(_SWEEP) | {"topologies": gossips}
    if "algorithm" in arguments:
        arguments["algorithm"] = own_algorithms(arguments["algorithm"])
    if all(isinstance(item, str) for item in listed(arguments.get("step_size"))):
        arguments["step_size"] = step_sizes(listed(arguments["step_size"]))
    if "metrics" in arguments:
        arguments["metrics"] = own_metrics(arguments["metrics"])
    if chosen(["links", *_LINKS]) and not isinstance(settings.get("links"), Links):
        source = settings.get("links", gossips[0].n)
        arguments["links"] = read_links(
            int(source) if str(source).isdecimal() else source, **chosen(_LINKS)
        )
    if "seed" in settings:
        if isinstance(settings.get("seeds"), list):
            raise ValueError("The seeds are listed, so there is no first seed to set; drop one.")
        first = whole("seed", settings["seed"], 0, MAX_SEED)
        count = whole("seeds", settings.get("seeds", 1), 1, MAX_RUNS)
        arguments["seeds"] = range(first, first + count)
    if "scheduler" in settings:
        arguments["executor"] = settings["scheduler"]
    return arguments | {"problem": build_problem("logistic", chosen(["model", *DATA, *CONSTANTS]))}


def _options(given: Any) -> dict[str, Any]:
    """Read the options of a grid, from a table or from flags such as ``every=10,50``."""
    flags = (str(flag).partition("=")[::2] for flag in listed(given))
    pairs = list(given.items() if isinstance(given, Mapping) else flags)
    options = {str(key).strip().lower().replace("-", "_"): values for key, values in pairs}
    if len(options) < len(pairs) or "" in options.values():
        raise ValueError("Give each option of a grid once, with its values, as in every=10,50.")
    return options


def _planned(gossips: list[Gossip], settings: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that are left out, and on which the plans among the gossip agree."""
    plans = [gossip for gossip in gossips if gossip.training]
    if not plans:
        return {}
    first, *others = (it.training_for(settings.get("model"), settings.get("data")) for it in plans)
    own = {k: v for k, v in first.items() if all(it.get(k) == v for it in others)}
    quadratic = settings.get("model") == "quadratic" or bool(settings.keys() & CONSTANTS)
    keys = [*PLANNED, "model"]
    if own.get("model") == "quadratic":
        if settings.get("model", "quadratic") != "quadratic" or settings.keys() & DATA:
            return {}
        keys += CONSTANTS
    elif quadratic:
        return {}
    else:
        keys += ["l2", "partition", *([] if "data" in settings else ["data", "label", "targets"])]
    if len(gossips) > 1:  # Its algorithm and step size would not be fair to the others.
        keys = keys[2:]
    settled = {*settings, *settings.get("grid", ()), *settings.get("tune", ())}
    settled |= {"rounds"} if "epochs" in settings else set()
    taken = {key: own[key] for key in keys if key in own and key not in settled}
    for key in ("model", "algorithm"):
        if names_code(str(taken.get(key))):
            raise ValueError(
                f"{plans[0].name} names code to run as its {key}, which a file may not; "
                f"give that as --{key}."
            )
    return taken


def step_sizes(texts: list[str]) -> list[float]:
    """Read numbers that are joined by commas, in one piece of text or several."""
    try:
        return [float(word) for word in ",".join(texts).strip(", ").split(",")]
    except ValueError:
        raise ValueError(
            f"Step sizes are numbers joined by commas, as in 0.05,0.1, not {' '.join(texts)!r}."
        ) from None


def _key(written: str) -> str:
    key, known = written.lower().replace("-", "_"), [key.replace("_", "-") for key in _KEYS]
    return choice("setting", _ALIASES.get(key, key), known).replace("-", "_")


def _read(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}; check the path.")
    try:
        document = tomllib.loads(text_of(path))
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{path} is not valid TOML ({error}); put text in quotes.") from None
    # Tables such as [problem] only group keys.
    groups = (value for key, value in document.items() if key.lower() not in _GRIDS)
    tables = [document, *(value for value in groups if isinstance(value, dict))]
    settings: dict[str, Any] = {}
    for written, value in (item for table in tables for item in table.items()):
        if any(value is table for table in tables):
            continue
        key = _key(written)
        if key in settings:
            raise ValueError(f"{path} sets {key} twice; keep one.")
        settings[key] = _checked(path, key, value)
    return settings


def _checked(path: Path, key: str, value: Any) -> Any:
    """Refuse what a file must not say, and make its paths relative to it."""
    texts = ("topologies", "algorithm", "model", "data", "out", "partition")
    if key == "scheduler":
        raise ValueError(
            f"{path} names a scheduler, which would get your data; a file may not, so give that "
            "as --scheduler."
        )
    if key in _GRIDS:
        return _options(value)
    items = listed(value) if key in (*texts[:2], "metrics") else [value]
    if key in texts and not all(isinstance(item, str) for item in items):
        raise ValueError(f"In {path}, {key} must be text in quotes, not {value!r}.")
    if key in ("model", "algorithm", "metrics") and any(names_code(str(it)) for it in items):
        raise ValueError(
            f"{path} names code to run as its {key}, which a file may not; give that as --{key}."
        )

    def relative_to_file(text: str) -> str:
        head = text.partition(",")[0].lower()
        named = head.replace("_", "-").replace("cifar-", "cifar") in (*NAMES, STDLIB) or ":" in head
        if key != "out" and named and not (path.parent / text.partition(",")[0]).exists():
            return text
        return str(path.parent / Path(text).expanduser())

    if key == "topologies":
        return list(map(relative_to_file, items))
    if isinstance(value, float) and value.is_integer():
        return int(value)  # as in rounds = 1e4
    is_path = key in ("data", "out", "links", "sites") and isinstance(value, str)
    return relative_to_file(value) if is_path else value
