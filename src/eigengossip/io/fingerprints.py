"""Digests that tell whether two runs have the same settings, data and code.

Stored runs are found by them, so those of plain values, arrays and this package's own dataclasses
must never change.
"""

import dis
import hashlib
import io
import logging
import sys
from collections.abc import Iterator, Mapping
from dataclasses import MISSING, fields, is_dataclass
from functools import partial
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

# Python 3.14 keeps annotations as a function, which holds the whole namespace of its class.
_UNSTABLE = "__repr__", "__annotate__", "__annotate_func__"
_CONTAINERS = list, tuple, set, frozenset, dict, np.ndarray


def fingerprint(*values: Any) -> str:
    """Return 32 hexadecimal digits that change with the values.

    A user's function or class counts with its code and every global that it names. What comes from
    an installed library counts by name.

    >>> fingerprint([1, 2.5]) == fingerprint((1, 2.5)) != fingerprint([1, 2])
    True
    """
    digest = hashlib.sha256()
    for piece in _pieces(values, (), {}):
        digest.update(b"%d:" % len(piece))
        digest.update(piece)
    return digest.hexdigest()[:32]


def _pieces(value: Any, inside: tuple[int, ...], met: dict[int, tuple[int, Any]]) -> Iterator[Any]:
    """Yield bytes. Containers count by content, and an object seen before by its serial number."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if value is None or isinstance(value, int | float | complex | str | bytes):
        yield repr(value).encode()
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield f"{value.dtype.str}{value.shape}".encode()
        yield np.ascontiguousarray(value).reshape(-1).view(np.uint8).data
    elif id(value) in met:
        yield b"#%d" % met[id(value)][0]
    elif id(value) not in inside:
        if not isinstance(value, _CONTAINERS):
            met[id(value)] = len(met), value  # Holding it keeps its id from being reused.
        yield b"("
        for part in _parts(value):
            yield from _pieces(part, (*inside, id(value)), met)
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
        case staticmethod() | classmethod():
            return [value.__func__]
        case property():
            return [value.fget]
        case CodeType():
            return [value.co_code, value.co_consts, value.co_names]
        case FunctionType() if _is_users(value.__module__):
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            names = _names(value.__code__, ("LOAD_GLOBAL", "LOAD_NAME"))
            attributes = _names(value.__code__, ("LOAD_ATTR", "LOAD_METHOD"))
            named = _named(value.__globals__, names, attributes)
            return [value.__code__, value.__defaults__, value.__kwdefaults__, cells, named]
        case type() if _is_users(value.__module__):
            members = {
                name: member for name, member in vars(value).items() if _counts(name, member)
            }
            return [value.__qualname__, members, value.__bases__]
        case type() | ModuleType() | FunctionType():
            return [value.__name__]
        case BuiltinFunctionType():
            return [value.__module__, value.__qualname__, value.__self__]
        case logging.Logger() | io.IOBase():  # They take output, and decide nothing.
            return []
    if is_dataclass(value) and not _is_users(type(value).__module__):
        # Leaving defaults out lets a later release add an option and still find stored runs.
        given = {field: getattr(value, field.name) for field in fields(value)}
        changed = {
            field.name: own
            for field, own in given.items()
            if field.default is MISSING or isinstance(own, np.ndarray) or own != field.default
        }
        return [type(value), changed]
    if hasattr(value, "detach"):  # a tensor
        return [str(value.dtype), value.detach().cpu().double().numpy()]
    # What has no attributes shows its content in its repr, or else an address that never matches.
    plain = hasattr(value, "__dict__") and (vars(value) or "0x" in repr(value))
    return [type(value), vars(value) if plain else repr(value)]


def _is_users(module: str | None) -> bool:
    package = (module or "").partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    installed = "site-packages" in file or "dist-packages" in file
    return not installed and package not in ("eigengossip", *sys.stdlib_module_names)


def _counts(name: str, member: Any) -> bool:
    """Return whether a member of a class says what the class does, as its bookkeeping does not."""
    if name.startswith("__") and name.endswith("__"):
        return isinstance(member, FunctionType) and name not in _UNSTABLE
    return not name.startswith("_abc")


def _names(code: CodeType, operations: tuple[str, ...]) -> set[str]:
    own = {step.argval for step in dis.get_instructions(code) if step.opname in operations}
    return own.union(*(_names(c, operations) for c in code.co_consts if isinstance(c, CodeType)))


def _named(namespace: dict[str, Any], names: set[str], attributes: set[str]) -> dict[str, Any]:
    """Return the globals with these names. A user's module stands for those of its attributes."""
    found = {name: namespace[name] for name in names & namespace.keys()}
    for name, value in found.items():
        if isinstance(value, ModuleType) and _is_users(value.__name__):
            found[name] = _named(vars(value), attributes, attributes - {name})
    return found
