"""The built-in parts by name, and the check of a user's own."""

from collections.abc import Hashable
from typing import Any, TypeVar

from eigengossip.algorithms.options import value_of
from eigengossip.algorithms.parts.blocks import Integers, OddLevels
from eigengossip.algorithms.parts.codecs import Bfloat16, Codec, TopK
from eigengossip.algorithms.parts.muon import Muon
from eigengossip.algorithms.parts.optimizers import SGD, Adam, AdamW, Momentum, Nesterov, Optimizer
from eigengossip.algorithms.parts.part import Part
from eigengossip.core.limits import choice, number

P = TypeVar("P", bound=Part)

OPTIMIZERS: dict[str, type[Optimizer]] = {
    "sgd": SGD,
    "momentum": Momentum,
    "nesterov": Nesterov,
    "adam": Adam,
    "adamw": AdamW,
    "muon": Muon,
}
_CODECS = {str(it): it for it in (Bfloat16(), *map(Integers, (8, 4)), *map(OddLevels, (2, 1)))}


def codec(name: str | Codec) -> Codec:
    """Return ``bfloat16``, ``int8``, ``int4``, ``int2``, ``sign`` or ``top-k:SHARE``.

    That is for a rule of your own. Pass its message to `Round.mix`, `Round.correction` or
    `Round.swap`, which count its bytes.

    Examples
    --------
    >>> import numpy as np
    >>> message = codec("top-k:0.5")(np.array([[1.0, -4.0, 2.0, 3.0]]))
    >>> message.decoded(), message.bytes_each
    (array([[ 0., -4.,  0.,  3.]]), 24)
    """
    if callable(name):
        return own_part(name, Codec)
    word, _, given = str(name).partition(":")
    kind = choice("codec", word, (*_CODECS, "top-k"))
    if kind == "top-k":
        share = value_of(given.strip() or "0.01")
        return TopK(number("The share of top-k", share, positive=True, most=1))
    if given:
        raise ValueError(f"The codec {kind} takes no number; write just {kind}.")
    return _CODECS[kind]


def own_part(given: Any, kind: type[P]) -> P:
    """Return an instance of some kind of part, given one or its class."""
    if isinstance(given, type) and issubclass(given, kind):
        given = given()
    if not isinstance(given, kind):
        name = getattr(given, "__name__", type(given).__name__)
        raise ValueError(f"{name} is no eigengossip.{kind.__name__}; write a subclass of that.")
    if not isinstance(given, Hashable):
        raise ValueError(f"The options of {given} may change; make it @dataclass(frozen=True).")
    return given
