"""Specs such as ``torus:14x14`` and ``regular:64,degree=4,weights=lazy``."""

import inspect
import math
import re
from collections.abc import Callable
from typing import Any

from eigengossip.core.limits import choice, whole
from eigengossip.gossip.network import Network
from eigengossip.gossip.schedules.periodic import Schedule
from eigengossip.gossip.topologies import families, graphs

MAX_NODES = 2**27

FAMILIES: dict[str, Callable[..., Network | Schedule]] = {
    "ring": families.ring,
    "line": graphs.line,
    "torus": graphs.torus,
    "grid": graphs.grid,
    "hypercube": graphs.hypercube,
    "complete": graphs.complete,
    "star": graphs.star,
    "tree": graphs.tree,
    "isolated": graphs.isolated,
    "circulant": families.circulant,
    "regular": graphs.regular,
    "geometric": graphs.geometric,
    "exponential": families.exponential,
    "equistatic": families.equistatic,
    "one-peer-exp": families.one_peer_exp,
    "base": families.base,
    "random-matching": families.random_matching,
    "equidyn": families.equidyn,
}
_LATTICES = ("torus", "grid")


def split(spec: str) -> tuple[str, dict[str, Any]]:
    """Separate what precedes the first comma from the ``key=value`` options after it.

    >>> split("regular:64, degree=4, local-steps=2")
    ('regular:64', {'degree': 4, 'local_steps': 2})
    """
    head, *parts = (part.strip() for part in spec.split(","))
    options = {}
    for part in filter(None, parts):
        key, equals, text = (word.strip() for word in part.lower().partition("="))
        if not re.fullmatch(r"[a-z_-]+", key) or (equals and not text):
            raise ValueError(
                f"{part!r} in {spec!r} is not an option; write key=value after a comma, "
                "and put spaces between topologies."
            )
        key = key.replace("-", "_")
        if key in options:
            raise ValueError(f"{spec!r} sets {key} twice; keep one.")
        options[key] = _value(key, text) if equals or key == "offsets" else True
    return head, options


def _value(key: str, text: str) -> Any:
    if key == "offsets":
        if not re.fullmatch(r"\d+(\+\d+)*", text):
            raise ValueError(f"offsets must be whole numbers joined by +, as in 1+8, not {text!r}.")
        return [int(offset) for offset in text.split("+")]
    if text in ("true", "yes", "false", "no"):
        return text in ("true", "yes")
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            continue
    return text


def family_of(head: str) -> str:
    """Return the family that ``family:size`` names."""
    return choice("topology family", head.partition(":")[0], FAMILIES)


def own_options(family: str) -> list[str]:
    """Return the names of the options that only this family takes."""
    return list(inspect.signature(FAMILIES[family]).parameters)[1:]


def build(head: str, options: dict[str, Any]) -> Network | Schedule:
    """Build ``family:size`` with options of its own."""
    family = family_of(head)
    return FAMILIES[family](*_sides(family, head.partition(":")[2].strip()), **options)


def _sides(family: str, size: str) -> list[int]:
    example = f"{family}:8x8" if family in _LATTICES else f"{family}:64"
    words = re.split(r"\s*[x×*]\s*", size.lower())  # noqa: RUF001
    valid = all(re.fullmatch(r"\d+(_\d+)*(e\d{1,2})?", word) for word in words)
    if not valid or (len(words) > 1 and family not in _LATTICES):
        found = f", not {size!r}" if size else ""
        raise ValueError(f"{family} needs a size, as in {example}{found}.")
    sides = [int(float(word)) if "e" in word else int(word) for word in words]
    n = whole("The node count", math.prod(sides), 1, MAX_NODES)
    if family not in _LATTICES or len(sides) > 1:
        return sides
    if math.isqrt(n) ** 2 != n:
        raise ValueError(f"{n} is not a square, so give both sides, as in {example}.")
    return [math.isqrt(n)] * 2
