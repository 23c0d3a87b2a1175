"""All looks into the interpreter, each for a question that PyTorch has no hook for.

- Which schedulers does an optimiser have, and which wrappers a model? A scheduler or a wrapper
  refers to its object, and nothing refers back. Global module hooks would miss a wrapper until its
  first forward pass, and make ``torch.compile`` compile again when they are removed.
- Who calls? ``GradScaler`` and Lightning read one attribute of an optimiser, and need opposite
  answers. ``torch.distributed.checkpoint`` passes an optimiser none of its options.
"""

import gc
import sys
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any


def instances(base: type, chosen: Callable[[type], object] = bool) -> list[Any]:
    """Return the living objects of a class and its subclasses, or of the ``chosen`` among those.

    ``gc.get_objects`` would hold on to a tuple that another thread is still building, and break it.
    """
    kinds = set(filter(chosen, _subclasses(base)))
    return [it for it in gc.get_referrers(*kinds) if type(it) in kinds] if kinds else []


def caller() -> FrameType:
    """Return the frame that has called the function which asks."""
    return sys._getframe(2)


def called_within(function: str) -> FrameType | None:
    """Return the frame of a function of some name, if that is running in this thread."""
    frames = (frame for frame, _ in traceback.walk_stack(caller()))
    return next((frame for frame in frames if frame.f_code.co_name == function), None)


def in_runtime(frame: FrameType | None) -> bool:
    """Return whether the frame that a signal has interrupted was running for this package."""
    packages = (it.f_globals.get("__package__") or "" for it, _ in traceback.walk_stack(frame))
    return any(name.startswith(__package__) for name in packages)


def _subclasses(kind: type) -> Iterator[type]:
    yield kind
    derived: list[type] = type.__subclasses__(kind)
    for each in derived:
        yield from _subclasses(each)
