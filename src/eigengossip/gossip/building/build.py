"""The one way in: gossip from a spec, a file, a graph or a matrix."""

import os
import re
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from scipy import sparse

from eigengossip.core.limits import MAX_SEED, choice, whole
from eigengossip.gossip.building import spec
from eigengossip.gossip.building.options import with_options
from eigengossip.gossip.building.raw import (
    READINGS,
    Interpretation,
    Matrices,
    Pairs,
    Reading,
    in_order,
)
from eigengossip.gossip.core import Gossip
from eigengossip.gossip.formats import reader
from eigengossip.gossip.listings.hosts import united
from eigengossip.gossip.mixing import Mixing
from eigengossip.gossip.network import Network
from eigengossip.gossip.schedules.scripted import Scripted
from eigengossip.gossip.topologies.weights import metropolis

#: Whatever `topology` accepts: a spec, a path, a graph, a matrix or a `Gossip`.
Topology: TypeAlias = Any

_READING = ("read_as", "directed", "signed", "repair")
_SHAPING = (
    "largest_component",
    "weights",
    "bulk",
    "steps",
    "chebyshev",
    "drop",
    "local_steps",
    "seed",
)
_SWITCHES = ("directed", "signed", "repair", "largest_component", "chebyshev")


def topology(
    source: Topology,
    *,
    weights: str | None = None,
    bulk: float | None = None,
    drop: float | None = None,
    steps: int | None = None,
    chebyshev: bool | None = None,
    local_steps: int | None = None,
    period: int | None = None,
    seed: int | None = None,
    largest_component: bool | None = None,
    read_as: str | None = None,
    directed: bool | None = None,
    signed: bool | None = None,
    repair: bool | None = None,
    name: str | None = None,
) -> Gossip:
    """Build gossip from a spec, a file, a NetworkX graph or mixing matrices.

    Every option but ``name`` can also follow a spec or a path, as in ``"ring:64,drop=0.1"``, and
    there it takes precedence.

    Parameters
    ----------
    source
        ``"family:size[,key=value...]"``, a path, a NetworkX graph, a dense or sparse mixing matrix,
        a list of such matrices to use in turn, or a `Gossip`. Or a function from the round to any
        of those that is static.
    weights
        ``"metropolis"`` (the default for a graph), ``"max-degree"``, ``"best-constant"`` or
        ``"lazy"``.
    bulk
        Sets every eigenvalue after the second to this value, which keeps the spectral gap and
        changes the noise gain. The matrix is dense and may have negative entries; see `same_gap`.
    drop
        The probability that a link fails, independently in each round.
    steps, chebyshev
        The number of gossip steps in a round, and whether they follow Chebyshev's recurrence.
    local_steps
        Gossip only in the last of every so many rounds.
    period
        The rounds after which a function repeats. Without one it is called for each round as that
        comes, and cannot be analysed or saved.
    seed
        For random graphs and random schedules. The default is 0.
    largest_component
        Keep only the largest connected part.
    read_as
        What a file or matrix holds: ``"weights"``, ``"adjacency"``, ``"costs"`` or ``"edges"``.
        A matrix in memory is taken as weights. For a file, `Gossip.notes` says what was assumed.
    directed
        Whether links are one-way. The default is what the family, graph or file says.
    signed, repair
        Accept negative mixing weights, and mend weights that were rounded.
    name
        What tables and figures call it.

    Examples
    --------
    >>> topology("torus:4x4", weights="lazy")
    Gossip('torus:4x4,weights=lazy': 16 nodes, 32 links, static)
    >>> topology("one-peer-exp:8")
    Gossip('one-peer-exp:8': 8 nodes, 20 links, period 3, directed)
    """
    arguments = locals()
    given = {key: arguments[key] for key in _SHAPING + _READING if arguments[key] is not None}
    if callable(source):
        reading = {key: given.pop(key) for key in ("weights", *_READING) if key in given}
        source = _scripted(source, period, reading)
    elif period is not None:
        raise ValueError("period is for a function of the round; leave it out.")
    return _built(source, given, name, unite_hosts=True)


def _scripted(function: Any, period: int | None, reading: dict[str, Any]) -> Gossip:
    name, build = getattr(function, "__name__", "function").strip("<>"), partial(_static, reading)
    if period is None:
        return Gossip(name, Scripted.of(function, build))
    steps = range(whole("period", period, 1, 10**6))
    matrices = [build(function(t)).matrix() for t in steps]
    return topology(matrices, signed=True, name=name)


def _static(reading: dict[str, Any], source: Topology) -> Mixing:
    if (gossip := topology(source, **reading)).period != 1:
        raise ValueError(f"A round needs one matrix, and {gossip.name} changes; use its matrix(t).")
    return gossip.mixing()


def unjoined(source: Topology) -> Gossip:
    """Build gossip, but keep the host names that a tool used, since other files may match them."""
    return _built(source, {}, None, unite_hosts=False)


def _built(source: Topology, given: dict[str, Any], name: str | None, unite_hosts: bool) -> Gossip:
    source, label, written = _split(source)
    own = spec.own_options(spec.family_of(source)) if isinstance(source, str) else _READING
    named = ("directed", *_SHAPING) if isinstance(source, str) and "directed" in own else _SHAPING
    added = [key for key in named if key in given and key not in written]
    label += "".join(f",{key.replace('_', '-')}={str(given[key]).lower()}" for key in added)
    options = given | written

    known = [key.replace("_", "-") for key in dict.fromkeys([*own, *_SHAPING])]
    for key in written:
        choice("option", key, known)
    for key in _SWITCHES:
        if options.get(key, False) not in (True, False):
            raise ValueError(f"{key} must be true or false, not {options[key]!r}.")
    if "seed" in options:
        whole("seed", options["seed"], 0, MAX_SEED)
    if isinstance(source, str) and options.get("directed") and "directed" not in own:
        raise ValueError(f"{spec.family_of(source)} has no directed form; leave directed out.")

    for_source = {key: options[key] for key in own if key in options}
    return with_options(_load(source, for_source, name or label, unite_hosts), options)


def _split(source: Topology) -> tuple[Any, str, dict[str, Any]]:
    """Return the source without its options, a name for it, and those options."""
    if isinstance(source, Gossip):
        return source, source.name, {}
    if not isinstance(source, str | os.PathLike):
        return source, (source.name or "graph") if _is_graph(source) else "matrix", {}
    text = os.fspath(source).strip()
    whole_path = not isinstance(source, str) or os.path.isfile(text)  # noqa: PTH113
    head, written = (text, {}) if whole_path else spec.split(text)
    path = Path(head).expanduser()
    if path.is_file():
        return path, path.name + text[len(head) :].replace(" ", ""), written
    if path.is_dir() and ":" not in head and head not in spec.FAMILIES:
        raise ValueError(
            f"{head or 'An empty name'} is a folder; "
            "give a network file, or a spec such as ring:64."
        )
    if not whole_path and re.fullmatch(r"\d*\.\d+", head):
        raise ValueError(
            f"{head} is not a topology; join the values of one flag with commas, as in 0.1,{head}."
        )
    if whole_path or any(mark in head.partition(":")[0] for mark in "./\\"):
        raise FileNotFoundError(
            f"There is no file {head}; check the path, or give a spec such as ring:64."
        )
    return head, text.replace(" ", ""), written


def _is_graph(source: Any) -> bool:
    return "networkx" in sys.modules and isinstance(source, sys.modules["networkx"].Graph)


def _load(source: Any, own: dict[str, Any], name: str, unite_hosts: bool) -> Gossip:
    if isinstance(source, str):
        result, notes = Interpretation(spec.build(source, own))
    else:
        reading = Reading(**own)
        if reading.read_as is not None:
            reading = replace(reading, read_as=choice("read_as", reading.read_as, READINGS))
        if isinstance(source, Path):
            source = reader.read(source, reading.read_as)
            if unite_hosts and isinstance(source, Pairs) and source.hosts:
                (source,) = united([source], {})
        elif _is_graph(source):
            source = Pairs.of_graph(source)
        elif not isinstance(source, Gossip):
            source = _matrices(source)
            reading = replace(reading, read_as=reading.read_as or "weights")
        if isinstance(source, Gossip):
            return source if source.name == name else replace(source, name=name)
        result, notes = source.interpret(reading)
    return Gossip(name, metropolis(result) if isinstance(result, Network) else result, notes=notes)


def _matrices(source: Any) -> Matrices:
    if hasattr(source, "columns") and set(source.columns) == set(source.index):  # a DataFrame
        nodes = in_order(source.index)
        return Matrices([source.loc[nodes, nodes].to_numpy()], list(map(str, nodes)))
    return Matrices(list(source) if _is_stack(source) else [source])


def _is_stack(source: Any) -> bool:
    if not isinstance(source, list | tuple | np.ndarray) or len(source) == 0:
        return False
    return sparse.issparse(source[0]) or np.ndim(source[0]) == 2


def several(topologies: Topology | list[Topology]) -> list[Gossip]:
    """Build one topology, or a list of them, or a dictionary of them by name.

    Those that share a name are numbered.

    >>> [gossip.name for gossip in several(["ring:4", "ring:4", [[1.0]]])]
    ['ring:4', 'ring:4 (2)', 'matrix']
    """
    if isinstance(topologies, Mapping) and not sparse.issparse(topologies):
        topologies = [topology(source, name=str(name)) for name, source in topologies.items()]
    elif isinstance(topologies, Iterator):
        topologies = list(topologies)
    listed = isinstance(topologies, list | tuple) and not _is_matrix(topologies)
    gossips, seen = [], Counter[str]()
    for gossip in map(topology, topologies if listed else [topologies]):
        seen[gossip.name] += 1
        count = seen[gossip.name]
        gossips.append(gossip if count == 1 else replace(gossip, name=f"{gossip.name} ({count})"))
    if not gossips:
        raise ValueError("The list of topologies is empty; give at least one, such as ring:64.")
    return gossips


def _is_matrix(rows: list[Topology] | tuple[Topology, ...]) -> bool:
    return bool(rows) and isinstance(rows[0], list | tuple) and np.ndim(rows[0]) == 1
