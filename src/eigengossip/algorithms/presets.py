"""Algorithms by name, as in ``tracking`` or ``diloco,every=25,compress=int4``."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

from eigengossip.algorithms.base import Algorithm
from eigengossip.algorithms.composed import Composed
from eigengossip.algorithms.options import changed, keys_of, parsed, require_known, specs_in
from eigengossip.algorithms.parts import optimizers, outer
from eigengossip.algorithms.parts.names import OPTIMIZERS, codec, own_part
from eigengossip.algorithms.parts.optimizers import Optimizer
from eigengossip.algorithms.parts.outer import OuterStep
from eigengossip.algorithms.parts.part import Part
from eigengossip.algorithms.parts.timing import Timing, duration
from eigengossip.algorithms.rules.choco import Choco
from eigengossip.algorithms.rules.dsgd import (
    DDP,
    DSGD,
    AllReduce,
    LocalSGD,
    NoCommunication,
    Overlap,
)
from eigengossip.algorithms.rules.exact_diffusion import ExactDiffusion
from eigengossip.algorithms.rules.push_sum import PushSum
from eigengossip.algorithms.rules.quasi_global import QuasiGlobal
from eigengossip.algorithms.rules.relaysum import RelaySum
from eigengossip.algorithms.rules.tracking import Tracking
from eigengossip.core.limits import choice, number

#: An `Algorithm`, text that names one or more, or several of those.
Algorithms: TypeAlias = Algorithm | str | Iterable[Algorithm | str]

#: The keys that go with any name, and their defaults, in the order in which names list them.
KEYS: dict[str, Any] = {
    "optimizer": "sgd",
    "every": 1,
    "outer": "none",
    "outer_lr": 0.7,
    "outer_momentum": 0.9,
    "outer_anneal": "false",
    "compress": "none",
    "gamma": None,
    "fragments": 1,
    "delay": 0,
}
_OF_OUTER = {"outer_lr", "outer_momentum", "outer_anneal"}
_MULOCO = {"outer": "local", "outer_lr": 1, "outer_momentum": 0.5, "outer_anneal": "true"}


class Preset(NamedTuple):
    """A rule with its own defaults for some keys.

    Attributes
    ----------
    stored_as
        What the keys of stored runs call it. It must never change.
    fixed
        The key that the name itself stands for, and which cannot be set to anything else.
    """

    stored_as: str
    rule: Any
    keys: dict[str, Any] = {}  # noqa: RUF012
    fixed: str | None = None
    optimizer: type[Optimizer] | None = None


PRESETS = {
    "dsgd": Preset("DSGD", DSGD),
    "diloco": Preset("DiLoCo", DSGD, {"optimizer": "adamw", "every": 50, "outer": "auto"}),
    "muloco": Preset("MuLoCo", DSGD, {"optimizer": "muon", "every": 25} | _MULOCO),
    "momentum": Preset(
        "Momentum", DSGD, {"optimizer": "momentum"}, "optimizer", optimizers.DecoupledMomentum
    ),
    "adam": Preset("Adam", DSGD, {"optimizer": "adam"}, "optimizer", optimizers.DecoupledAdam),
    "bfloat16": Preset("Bfloat16", DSGD, {"compress": "bfloat16"}, "compress"),
    "overlap": Preset("Overlap", Overlap),
    "overlap-bfloat16": Preset("OverlapBfloat16", Overlap, {"compress": "bfloat16"}, "compress"),
    "quasi-global": Preset("QuasiGlobal", QuasiGlobal),
    "tracking": Preset("Tracking", Tracking),
    "exact-diffusion": Preset("ExactDiffusion", ExactDiffusion),
    "push-sum": Preset("PushSum", PushSum),
    "choco": Preset("Choco", Choco),
    "relaysum": Preset("RelaySum", RelaySum),
    "ddp": Preset("DDP", DDP),
    "all-reduce": Preset("AllReduce", AllReduce),
    "local-sgd": Preset("LocalSGD", AllReduce, {"every": LocalSGD.every}),
    "no-communication": Preset("NoCommunication", NoCommunication),
}


def algorithm(base: Algorithm | str, /, **keys: Any) -> Algorithm:
    """Compose a named algorithm, or one of your own, with other parts.

    Parameters
    ----------
    base
        A name with any options, or an `Algorithm`.
    **keys
        ``optimizer``, ``every``, ``outer``, ``outer_lr``, ``outer_momentum``, ``outer_anneal``,
        ``compress``, ``gamma``, ``fragments`` and ``delay``, and the options of the rule and of the
        optimiser. ``optimizer`` may be an `Optimizer`, ``compress`` a `Codec`, and ``outer`` an
        `OuterStep`.

    Examples
    --------
    >>> algorithm("diloco", every=25, compress="int4").name
    'diloco,every=25,compress=int4'
    """
    if isinstance(base, Composed):
        keys = dict(base.options) | keys
        base = base.preset or base.rule
    if isinstance(base, Algorithm):
        return _composed(base.name, Preset("", base), keys) if keys else base
    if not isinstance(base, str):
        raise ValueError(f"An algorithm is a name or an instance of Algorithm, not {base!r}.")
    head, options = parsed(base)
    name = choice("algorithm", head, PRESETS)
    return _composed(name, PRESETS[name], options | keys)


def with_options(given: Algorithm, options: dict[str, Any]) -> tuple[Algorithm, list[str]]:
    """Return an algorithm with those of some options that it has, and their keys."""
    used: list[str] = []
    for keys in options.keys() & {"optimizer", "outer", "compress"}, options.keys():
        parts = Composed.of(given)
        absent = {*parts.rule.refuses, PRESETS[parts.preset].fixed if parts.preset else None}
        absent |= set() if parts.outer else _OF_OUTER
        absent |= set() if parts.feeds_back and not parts.reduces else {"gamma"}
        own = keys_of(parts.rule)
        known = {*own, *keys_of(parts.optimizer), *KEYS.keys() - absent}
        changes = {key: options[key] for key in keys if key in known and key not in used}
        used += changes
        if not parts.preset and (
            of_rule := {key: changes.pop(key) for key in own if key in changes}
        ):
            given = algorithm(replace(parts.rule, **of_rule), **dict(parts.options))  # type: ignore[type-var]
        given = algorithm(given, **changes) if changes else given
    return given, used


def _composed(name: str, preset: Preset, given: dict[str, Any]) -> Composed:
    built_in, defaults = isinstance(preset.rule, type), KEYS | preset.keys
    of_rule = keys_of(preset.rule) if built_in else []
    keys = _spelt(defaults | {key: given[key] for key in given.keys() & KEYS.keys() - set(of_rule)})
    options = {key: value for key, value in keys.items() if value != defaults[key]}
    _require_sense(name, preset, keys, options)
    own = isinstance(named := keys["optimizer"], Part)
    kind = named if own else preset.optimizer or OPTIMIZERS[named]
    require_known(name, given, dict.fromkeys([*of_rule, *keys_of(kind), *KEYS]))

    def built(factory: Any) -> Any:
        chosen = {key: given[key] for key in keys_of(factory) if key in given}
        if isinstance(factory, type):
            return factory(**chosen)
        return replace(factory, **chosen) if chosen else factory

    rule, optimizer = built(preset.rule) if built_in else preset.rule, built(kind)
    first = {"optimizer": options.pop("optimizer")} if "optimizer" in options else {}
    first = {"optimizer": optimizer} if own else first | changed(optimizer)
    options = (changed(rule) if built_in else {}) | first | options
    parts = Composed(
        rule=rule,
        optimizer=optimizer,
        timing=Timing.of(keys["every"], keys["fragments"], keys["delay"]),
        codec=None if keys["compress"] == "none" else codec(keys["compress"]),
        outer=_outer_step(keys, options),
        gamma=keys["gamma"],
        preset=name if built_in else None,
        options=tuple(options.items()),
    )
    if isinstance(rule, Overlap) and parts.feeds_back:
        raise ValueError(
            f"{name} cannot send {parts.codec} ahead, as that codes a change, not the model; "
            f"use dsgd,compress={parts.codec},delay=1."
        )
    if parts.gamma is not None and (parts.reduces or not parts.feeds_back):
        raise ValueError("gamma is for gossip with a coarse codec, such as int4; leave it out.")
    if parts.preset == "local-sgd" and not parts.staged:
        return replace(parts, rule=LocalSGD(keys["every"]), timing=Timing())
    return parts


def _outer_step(keys: dict[str, Any], options: dict[str, Any]) -> OuterStep | None:
    if not isinstance(step := keys["outer"], OuterStep):
        numbers = keys["outer_lr"], keys["outer_momentum"], keys["outer_anneal"] == "true"
        return None if step == "none" else outer.Nesterov(step, *numbers)
    if stray := sorted(options.keys() & _OF_OUTER):
        raise ValueError(f"{step} has its own options; set those, and leave {stray[0]} out.")
    return step


def _spelt(keys: dict[str, Any]) -> dict[str, Any]:
    """Return the keys with one spelling for each value."""
    optimizer, step, compress = keys["optimizer"], keys["outer"], keys["compress"]
    if keys["gamma"] is not None:
        number("gamma", keys["gamma"], positive=True, most=1)
    if getattr(optimizer, "__module__", "").startswith("torch.optim."):
        optimizer = getattr(optimizer, "__name__", type(optimizer).__name__)
    if isinstance(optimizer, Part) or callable(optimizer):
        optimizer = own_part(optimizer, Optimizer)
    else:
        optimizer = choice("optimizer", optimizer, OPTIMIZERS)
    if isinstance(step, Part) or callable(step):
        step = own_part(step, OuterStep)
    else:
        step = choice("outer rule", step, outer.RULES)
    if not callable(compress) and str(compress).strip().lower() == "none":
        compress = "none"
    elif (compress := codec(compress)).built_in:
        compress = str(compress)
    seconds = duration(keys["every"])
    return keys | {
        "every": f"{seconds:.12g}s" if seconds else keys["every"],
        "optimizer": optimizer,
        "outer": step,
        "outer_anneal": choice("outer-anneal", str(keys["outer_anneal"]), ("false", "true")),
        "compress": compress,
    }


def _require_sense(
    name: str, preset: Preset, keys: dict[str, Any], options: dict[str, Any]
) -> None:
    if preset.fixed in options:
        raise ValueError(
            f"{name} is {preset.rule.label} with {preset.fixed}={preset.keys[preset.fixed]}; for "
            f"another, write {preset.rule.label},{preset.fixed}={options[preset.fixed]}."
        )
    if duration(keys["every"]) and (reason := preset.rule.refuses.get("delay")):
        raise ValueError(f"{name} cannot exchange by the clock, as {reason}; give every in steps.")
    for key, reason in preset.rule.refuses.items():
        if key in options:
            raise ValueError(f"{name} does not go with {key}, as {reason}; leave {key} out.")
    if keys["outer"] == "none" and options.keys() & _OF_OUTER:
        raise ValueError(f"{name} has no outer step to set; add outer=auto, or use diloco.")


def identity(given: Algorithm) -> Any:
    """Return what stands for an algorithm in the key of a stored run."""
    if not isinstance(given, Composed):
        return given
    options = dict(given.options)
    if step := given.outer:
        options["outer"] = step.rule if step.built_in else step
    return [PRESETS[given.preset].stored_as] if given.preset else given.rule, options


def algorithms(given: Algorithms, *, clock: bool = False) -> list[Algorithm]:
    """Return the algorithms, whose names must differ. Only real ranks have a ``clock``."""
    items = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    found = [
        algorithm(each)
        for item in items
        for each in (specs_in(item) if isinstance(item, str) else [item])
    ]
    if not found:
        raise ValueError(f"No algorithm was given; choose from {', '.join(PRESETS)}.")
    if not clock and (timed := [it.name for it in found if Composed.of(it).timing.seconds]):
        raise ValueError(
            f"{timed[0]} exchanges by the clock, which only real ranks have; give every as the "
            "steps that the quickest node takes in that time, and simulate slower ones by faults."
        )
    names = [each.name for each in found]
    if twice := {name for name in names if names.count(name) > 1}:
        raise ValueError(f"Two algorithms are called {min(twice)}; keep one, or relabel the other.")
    return found


def one_algorithm(given: Algorithms, *, clock: bool = False) -> Algorithm:
    """Return the algorithm, where there is room for no more."""
    first, *more = algorithms(given, clock=clock)
    if more:
        raise ValueError(
            f"This takes one algorithm, not {first.name} and {more[0].name}; keep one."
        )
    return first
