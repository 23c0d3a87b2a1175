"""Tables of links in JSON: a list of records, objects nested by node, or names with matrices."""

from collections.abc import Iterator, Mapping
from typing import Any

from eigengossip.gossip.building.raw import Pairs, Record
from eigengossip.gossip.listings.columns import caption_of, end_columns, role_of
from eigengossip.gossip.listings.listing import UNITS
from eigengossip.io.tables import NO_ROUTE, folded, is_amount

_WRAPPERS = ("data", "matrix", "results", "result", "values", "links", "edges", "table")
_NAMES = ("nodes", "names", "labels", "sites", "regions", "hosts")


def read(document: Any) -> Pairs | None:
    """Return the links in a document, or None if it holds none."""
    fields = _fields(document) if isinstance(document, dict) else {}
    units = {key: value for key, value in fields.items() if UNITS.fullmatch(key)}
    records = list(_records(document, {})) or _nested(_with_names(document))
    records = [record._replace(attributes=units | dict(record.attributes)) for record in records]
    titles = [text for key, text in fields.items() if isinstance(text, str) and key not in units]
    return Pairs.of_records(records, caption_of(titles)) if records else None


def _fields(item: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in item.items() if not isinstance(value, dict | list)}


def _records(item: Any, above: Mapping[str, Any]) -> Iterator[Record]:
    """Yield each object that names a target, with a source of its own or from an outer object."""
    if isinstance(item, dict):
        own = _fields(item)
        keys = [*own, *above]
        if (ends := end_columns(keys)) and ends[1] < len(own):
            source, target = (keys[end] for end in ends)
            values = {" ".join(path): value for path, value in _leaves(item)}
            start = values.pop(source) if source in own else above[source]
            yield Record(str(start), str(values.pop(target)), values)
            return
        above, item = {**above, **own}, list(item.values())
    if isinstance(item, list):
        for inner in item:
            yield from _records(inner, above)


def _with_names(document: Any) -> Any:
    """Nest each square matrix by the names that are listed beside it, without its zeros."""
    lists = document.items() if isinstance(document, dict) else ()
    names = next((it for key, it in lists if folded(key) in _NAMES and isinstance(it, list)), None)
    if not names:
        return document
    return {
        key: {
            str(a): {str(b): value for b, value in zip(names, row, strict=True) if value}
            for a, row in zip(names, rows, strict=True)
        }
        for key, rows in lists
        if isinstance(rows, list) and all(isinstance(row, list) for row in rows) and rows
    }


def _leaves(item: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield each value with the keys that lead to it. A list of samples stands for its mean."""
    if isinstance(item, dict):
        for key, value in item.items():
            if folded(key) not in ("meta", "metadata"):
                yield from _leaves(value, (*path, key))
    elif not isinstance(item, list):
        yield path, item
    elif item and all(isinstance(value, int | float) for value in item):
        yield path, sum(item) / len(item)


def _nested(document: Any) -> list[Record]:
    """Read objects in which the keys of two levels are the nodes, and the others name a number."""
    leaves = [(path, value) for path, value in _leaves(document) if len(path) > 1]
    depth = max((len(path) for path, _ in leaves), default=0)
    levels = [{path[i] for path, _ in leaves if i < len(path)} for i in range(depth)]
    shared = [len(levels[i] & levels[i + 1]) for i in range(depth - 1)]
    if any(shared):
        at = shared.index(max(shared))
    else:  # One side only sends, so a name such as latency must show that these are links.
        named = [any(role_of(key) in ("latency", "bandwidth") for key in keys) for keys in levels]
        if named not in ([True, False, False], [False, False, True]):
            return []
        at = int(named[0])
    found: dict[tuple[str, ...], dict[str, Any]] = {}
    for path, value in leaves:
        name = " ".join(k for k in (*path[:at], *path[at + 2 :]) if folded(k) not in _WRAPPERS)
        if len(path) > at + 1 and _says_something(name, value):
            found.setdefault(path[at : at + 2], {})[name or "cost"] = value
    return [Record(source, target, values) for (source, target), values in found.items()]


def _says_something(name: str, value: Any) -> bool:
    if isinstance(value, str):
        return bool(is_amount(value) or NO_ROUTE.fullmatch(value) or UNITS.fullmatch(name))
    return value is not None
