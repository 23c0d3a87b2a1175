"""Options as they are written after a name: ``name,key=value...``."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import MISSING, fields, is_dataclass
from typing import Any

from eigengossip.core.limits import choice


def specs_in(text: str) -> list[str]:
    """Split a list of algorithms. What holds ``=`` is an option of the algorithm before it.

    >>> specs_in("dsgd, momentum,beta=0.5,tracking")
    ['dsgd', 'momentum,beta=0.5', 'tracking']
    """
    return [spec.strip() for spec in re.split(r",(?![^,]*=)", text) if spec.strip()]


def parsed(spec: str) -> tuple[str, dict[str, Any]]:
    """Return the name and the options, whose keys are spelt as Python's.

    >>> parsed("diloco, Outer-LR=0.5, compress=int4")
    ('diloco', {'outer_lr': 0.5, 'compress': 'int4'})
    """
    name, *pieces = (piece.strip() for piece in spec.split(","))
    options: dict[str, Any] = {}
    for written_key, _, text in (piece.partition("=") for piece in pieces if piece):
        if (key := written_key.strip().lower().replace("-", "_")) in options:
            raise ValueError(f"{name} sets {key.replace('_', '-')} twice; keep one.")
        options[key] = value_of(text.strip())
    return name, options


def value_of(text: str) -> int | float | str:
    """Read a number. Other text is left for the option's own check to refuse."""
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return text


def written(options: Mapping[str, Any]) -> str:
    """Return what follows a name."""
    return "".join(f",{key.replace('_', '-')}={value}" for key, value in options.items())


def require_known(name: str, options: Iterable[str], known: Iterable[str]) -> None:
    """Refuse an option that is none of the known ones."""
    keys = [key.replace("_", "-") for key in known]
    for key in options:
        choice(f"option of {name}", key.replace("_", "-"), keys)


def keys_of(kind: Any) -> list[str]:
    """Return the options of a dataclass. Anything else has none."""
    return [field.name for field in fields(kind)] if is_dataclass(kind) else []


def changed(value: Any) -> dict[str, Any]:
    """Return the fields of a dataclass that differ from their defaults."""
    return {
        field.name: getattr(value, field.name)
        for field in (fields(value) if is_dataclass(value) else ())
        if field.default is MISSING or getattr(value, field.name) != field.default
    }
