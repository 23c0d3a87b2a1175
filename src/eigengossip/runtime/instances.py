"""Finding the schedulers and wrappers that a user or a framework holds, as PyTorch lists none."""

import gc
from collections.abc import Iterator
from typing import Any


def subclasses(kind: type) -> Iterator[type]:
    """Yield a class, and all that derive from it."""
    yield kind
    derived: list[type] = type.__subclasses__(kind)
    for each in derived:
        yield from subclasses(each)


def instances(kinds: set[type]) -> list[Any]:
    """Return the objects of exactly these classes.

    To hold all objects instead would break a tuple that another thread is still building.
    """
    return [it for it in gc.get_referrers(*kinds) if type(it) in kinds]
