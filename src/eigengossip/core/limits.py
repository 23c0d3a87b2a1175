"""Refusing a job before it starts: numbers out of range, and work that would not fit in memory."""

import math
from collections.abc import Collection, Iterator
from contextlib import suppress
from difflib import get_close_matches
from numbers import Integral, Real
from pathlib import Path

import psutil

MAX_SEED = 2**62
_CGROUPS = {  # Versions 2 and 1
    "": ("memory.max", "memory.current", "inactive_file", "active_file"),
    "memory": (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "total_inactive_file",
        "total_active_file",
    ),
}


def whole(name: str, value: object, least: int = 1, most: int | None = None) -> int:
    """Return ``value`` if it is a whole number in range, and raise ValueError if not."""
    top = math.inf if most is None else most
    if isinstance(value, Integral) and not isinstance(value, bool) and least <= int(value) <= top:
        return int(value)
    allowed = f"of at least {least}" if most is None else f"from {least} to {most:,}"
    raise ValueError(f"{name} must be a whole number {allowed}, not {value!r}.")


def number(name: str, value: object, *, positive: bool = False, most: float = math.inf) -> float:
    """Return ``value`` if it is a finite number in range, and raise ValueError if not."""
    if isinstance(value, Real) and not isinstance(value, bool):
        real = float(value)
        if math.isfinite(real) and 0 <= real <= most and (real > 0 or not positive):
            return real
    allowed = "above 0" if positive else "of at least 0"
    if most < math.inf:
        allowed += f" and at most {most:g}"
    raise ValueError(f"{name} must be a number {allowed}, not {value!r}.")


def moderate(name: str, value: object, *, positive: bool = False) -> float:
    """Return a `number` whose products with a few others of its kind cannot overflow or vanish."""
    real = number(name, value, positive=positive)
    if real and not 1e-40 <= real <= 1e40:
        raise ValueError(f"{name} is {real:g}, outside 1e-40 to 1e40; rescale the problem.")
    return real


def choice(name: str, value: object, choices: Collection[str]) -> str:
    """Return the choice that ``value`` spells, in any letter case and with ``_`` for ``-``."""
    spelt = str(value).strip().lower().replace("_", "-")
    if spelt in choices:
        return spelt
    guess = "".join(f" (did you mean {near}?)" for near in get_close_matches(spelt, choices, n=1))
    raise ValueError(f"Unknown {name} {value!r}{guess}; choose from {', '.join(choices)}.")


def free_memory() -> int:
    """Return the bytes that can be allocated now without swapping, within a container's limit."""
    return max(0, min([psutil.virtual_memory().available, *_room_in_cgroups()]))


def _room_in_cgroups(root: Path = Path("/")) -> Iterator[int]:
    """Yield what each Linux control group of this process has left. Its file cache can be had."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controller, own = line.split(":", 2)
            if controller not in _CGROUPS:
                continue
            files, cache = _CGROUPS[controller][:2], _CGROUPS[controller][2:]
            for group in (path := Path(own.lstrip("/")), *path.parents):
                folder = root / "sys/fs/cgroup" / controller / group
                with suppress(OSError, ValueError):  # It is out of sight, or its limit is "max".
                    limit, used = (int((folder / name).read_text()) for name in files)
                    stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                    yield limit - used + sum(int(stats.get(key, 0)) for key in cache)


def require_memory(size: float, job: str, remedy: str) -> None:
    """Raise MemoryError, naming the job and a way out, unless ``size`` bytes are free."""
    if size > 2**26 and size > (free := free_memory()):
        raise MemoryError(
            f"{job} needs about {size / 1e9:,.1f} GB of memory but {free / 1e9:,.1f} GB is free; "
            f"{remedy}."
        )
