"""Digests that tell whether two runs have the same settings, data and code.

Stored runs are found by them, so those of plain values, arrays and this package's own dataclasses
must never change.
"""

import hashlib
import sys
from collections.abc import Iterator, Mapping
from dataclasses import MISSING, fields, is_dataclass
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

_TRUSTED = {"eigengossip", "numpy", "scipy", "torch", *sys.stdlib_module_names}


def fingerprint(*values: Any) -> str:
    """Return 32 hexadecimal digits that change with the values.

    A user's function or class counts with its code, and with the functions, classes and plain
    values of its own module that it names. Libraries' count by name.

    >>> fingerprint([1, 2.5]) == fingerprint((1, 2.5)) != fingerprint([1, 2])
    True
    """
    digest = hashlib.sha256()
    for piece in _pieces(values, ()):
        digest.update(b"%d:" % len(piece))
        digest.update(piece)
    return digest.hexdigest()[:32]


def _pieces(value: Any, inside: tuple[int, ...]) -> Iterator[Any]:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if value is None or isinstance(value, int | float | complex | str | bytes):
        yield repr(value).encode()
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield f"{value.dtype.str}{value.shape}".encode()
        yield np.ascontiguousarray(value).reshape(-1).view(np.uint8).data
    elif id(value) not in inside:
        yield b"("
        for part in _parts(value):
            yield from _pieces(part, (*inside, id(value)))
        yield b")"


def _parts(value: Any) -> list[Any]:
    match value:
        case list() | tuple() | np.ndarray():
            return list(value)
        case set() | frozenset():
            return sorted(map(fingerprint, value))
        case Mapping():
            return sorted(value.items(), key=lambda item: str(item[0]))
        case partial():
            return [value.func, value.args, value.keywords]
        case MethodType():
            return [value.__func__, value.__self__]
        case CodeType():
            return [value.co_code, value.co_consts, value.co_names]
        case FunctionType() if _is_users(value):
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            defaults = value.__defaults__, value.__kwdefaults__
            return [value.__code__, defaults, cells, _globals(value, value.__code__)]
        case type() if _is_users(value):
            members = {name: member for name, member in vars(value).items() if _counts(name)}
            return [value.__qualname__, members, value.__bases__]
        case staticmethod() | classmethod():
            return [value.__func__]
        case property():
            return [value.fget]
        case type() | ModuleType() | FunctionType():
            return [value.__name__]
    if is_dataclass(value) and not _is_users(type(value)):
        # Leaving defaults out lets a later release add an option and still find stored runs.
        given = {field.name: (getattr(value, field.name), field.default) for field in fields(value)}
        changed = {key: v for key, (v, usual) in given.items() if usual is MISSING or v != usual}
        return [type(value), changed]
    if hasattr(value, "detach"):  # a tensor
        return [str(value.dtype), value.detach().cpu().double().numpy()]
    # What has no attributes shows its content in its repr, or else an address that never matches.
    return [type(value), vars(value) if getattr(value, "__dict__", None) else _shown(value)]


def _shown(value: Any) -> str | None:
    return None if hasattr(value, "__dict__") and "0x" in repr(value) else repr(value)


def _is_users(definition: FunctionType | type) -> bool:
    return (definition.__module__ or "").partition(".")[0] not in _TRUSTED


def _counts(name: str) -> bool:
    """Return whether a member of a class says what the class does, as its bookkeeping does not."""
    return name in ("__init__", "__call__", "__getitem__") or not name.startswith(("__", "_abc"))


def _globals(function: FunctionType, code: CodeType) -> dict[str, Any]:
    found = {}
    for name in function.__globals__.keys() & set(code.co_names):
        value = function.__globals__[name]
        own = isinstance(value, FunctionType | type) and value.__module__ == function.__module__
        if own or isinstance(value, int | float | str | tuple | list | dict | np.ndarray):
            found[name] = value
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            found |= _globals(function, inner)
    return found
