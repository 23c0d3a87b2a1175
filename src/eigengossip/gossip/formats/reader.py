"""Reading a network in whichever format its suffix names."""

import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from eigengossip.core.arrays import Array
from eigengossip.core.limits import require_memory
from eigengossip.gossip.building.raw import Matrices, Pairs, in_order
from eigengossip.gossip.building.spec import MAX_NODES
from eigengossip.gossip.core import Gossip
from eigengossip.gossip.formats import (
    edge_list,
    gossip_file,
    iperf,
    json_table,
    matrix_table,
    other_tools,
    ping,
    site_table,
)
from eigengossip.io.files import arrays_of, reading, suffix_of, text_of
from eigengossip.io.tables import Table

_NOT_READ = (
    *(".pkl", ".pickle", ".gpickle", ".pt", ".xls", ".xlsx", ".mat", ".parquet", ".zip", ".tar"),
    *(".adjlist", ".net", ".gexf", ".dot", ".gv", ".gr", ".col", ".yaml", ".yml"),
)
_START_BYTES = 2**16  # in which the output of a tool is recognised
_STRING_OR_EXPONENT = re.compile(r'"[^"]*"|(?<![\w.])(\d+)([eE][-+]?\d+)\b')


def read(path: Path, read_as: str | None) -> Pairs | Matrices | Gossip:
    """Return what a file holds, not yet interpreted."""
    suffix = suffix_of(path)
    if suffix in _NOT_READ:
        raise ValueError(
            f"{path} is in a format that is not read; save the network as an edge list, "
            "GraphML, GML, node-link JSON, Matrix Market, CSV, .npy or .npz."
        )
    if suffix in (".npy", ".npz"):
        return _numpy(path, read_as)
    with reading(path) as file:
        start = file.read(_START_BYTES).decode("utf-8-sig", "replace").replace("\r", "\n")
    other_tools.refuse(path, start)
    match suffix:
        case ".graphml" | ".xml":
            return _graphml(path)
        case ".gml":
            return _gml(path)
        case ".mtx":
            return _matrix_market(path)
        case ".json":
            return _json(path, read_as)
    if ping.START.search(start):
        return ping.read(path)
    if re.match(r'\s*\[?\s*\{\s*"', start):
        return _json(path, read_as)
    table = Table.open(path)
    if read_as is None and (sites := site_table.read(table)):
        return sites
    matrix = None if read_as == "edges" else matrix_table.read(table, certain=read_as is not None)
    return matrix or edge_list.read(table, certain=read_as == "edges")


@contextmanager
def _parsing(path: Path, kind: str) -> Iterator[None]:
    """Report whatever another library's parser raises as a fault of the file."""
    try:
        yield
    except (OSError, MemoryError):
        raise
    except Exception as error:
        reason = f"{error} is missing" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise ValueError(f"{path} is not valid {kind} ({reason}); export it again.") from error


def _graphml(path: Path) -> Pairs:
    import networkx as nx

    with reading(path) as file, _parsing(path, "GraphML"):
        graph = nx.read_graphml(file, force_multigraph=True)
    for kind, items in (("node", graph.nodes), ("edge", graph.edges)):
        for attributes in items.values() if graph.graph.get(f"{kind}_default") else ():
            attributes.update(graph.graph[f"{kind}_default"] | attributes)
    return Pairs.of_graph(graph, labels=True)


def _gml(path: Path) -> Pairs:
    import networkx as nx

    # Many files repeat a link without declaring a multigraph, and repeat or omit labels.
    text = re.sub(r"\bgraph\s*\[", "graph [ multigraph 1 ", text_of(path), count=1)
    # NetworkX reads 5e-05 as 5, and an attribute e of -5.
    text = _STRING_OR_EXPONENT.sub(lambda it: f"{it[1]}.0{it[2]}" if it[1] else it[0], text)
    with _parsing(path, "GML"):
        graph = nx.parse_gml(text, label="id")
    # NetworkX writes ids in order of insertion, and the user's own numbers as labels.
    labels = {node: str(label) for node, label in graph.nodes(data="label")}
    if all(map(str.isdecimal, labels.values())) and len(set(labels.values())) == len(graph):
        graph = nx.relabel_nodes(graph, labels)
    return Pairs.of_graph(graph, labels=True)


def _json(path: Path, read_as: str | None) -> Pairs | Matrices | Gossip:
    text = text_of(path)
    with _parsing(path, "JSON"):
        documents = list(_documents(text))
    document: Any = documents[0] if len(documents) == 1 else documents
    match document:
        case {"start": _, "intervals": _, "end": _} | [{"start": _, "intervals": _, "end": _}, *_]:
            with _parsing(path, "output of iperf3 -J"):
                return iperf.read(document if isinstance(document, list) else documents)
        case {"format": gossip_file.FORMAT}:
            return gossip_file.decode(document, path)
        case {"format": str(kind)} if kind.startswith("eigengossip."):
            raise ValueError(
                f"{path} holds results, not a topology; give the spec or network file."
            )
        case {"nodes": _, "links": _} | {"nodes": _, "edges": _}:
            return _node_link(path, document)
        case dict() | [dict(), *_]:
            with _parsing(path, "JSON for a table of links"):
                if pairs := json_table.read(document):
                    return pairs
            if "links" not in document:
                raise ValueError(
                    f"{path} holds no links; give node-link JSON, records with a source and a "
                    'target, or objects nested by node, as in {"a": {"b": 12}, "b": {"a": 12}}.'
                )
        case list():
            with _parsing(path, "JSON for a matrix or a list of pairs"):
                table = np.array(document)
            return _array(table, None, read_as)
    return _node_link(path, document)


def _node_link(path: Path, document: Any) -> Pairs:
    import networkx as nx

    with _parsing(path, "node-link JSON"):
        key = "links" if "links" in document else "edges"
        graph = nx.node_link_graph(document | {"multigraph": True}, edges=key)
    if len(graph) > len(document["nodes"]) > 0:
        stray = list(graph)[len(document["nodes"])]
        raise ValueError(f"{path} has a link to {stray!r}, which is not among its nodes; add it.")
    return Pairs.of_graph(graph, labels=True)


def _documents(text: str) -> Iterator[Any]:
    """Yield the JSON documents in a text, which several runs of a tool may have appended to."""
    decoder, at = json.JSONDecoder(), 0
    while start := re.compile(r"\S" if at else r"\S|$").search(text, at):
        document, at = decoder.raw_decode(text, start.start())
        yield document


def _matrix_market(path: Path) -> Matrices:
    from scipy.io import mminfo, mmread

    # SciPy's parser crashes without a final line break, and reads "0,5" as 0.
    text = text_of(path) + "\n"
    with _parsing(path, "Matrix Market"):
        if stray := re.search(r"\0|^[^%\n]*?[^-+0-9.e \t\ninfaty%].*", text, re.I | re.M):
            raise ValueError(f"{stray[0][:40]!r} is not a row of plain numbers")
        rows, columns, entries = mminfo(io.StringIO(text))[:3]
    if max(rows, columns) > MAX_NODES:
        raise ValueError(f"{path} has more than {MAX_NODES:,} nodes, which is the limit.")
    require_memory(200 * (rows + entries), f"Reading {path}", "use a smaller network")
    with _parsing(path, "Matrix Market"):
        return Matrices([mmread(io.StringIO(text), spmatrix=False)])


def _numpy(path: Path, read_as: str | None) -> Pairs | Matrices:
    arrays = arrays_of(path)
    if {"format", "shape", "data"} <= arrays.keys():
        with _parsing(path, "output of scipy.sparse.save_npz"):
            matrix = sparse.csr_array(sparse.load_npz(path))
            matrix.check_format()
        return Matrices([matrix])

    tables = {key: array for key, array in arrays.items() if array.ndim in (2, 3)}
    if len(tables) != 1:
        found = f"several matrices ({', '.join(tables)})" if tables else "no matrix"
        raise ValueError(f"{path} holds {found}; save exactly one, and the nodes' names if any.")
    (table,) = tables.values()
    names = [
        array.astype(str).tolist()
        for key, array in arrays.items()
        if array.shape == table.shape[-1:]
        and (array.dtype.kind in "US" or key.lower() in ("names", "labels", "nodes"))
    ]
    return _array(table, names[0] if names else None, read_as)


def _array(table: Array, names: list[str] | None, read_as: str | None) -> Pairs | Matrices:
    """Return pairs of nodes, a matrix or a stack of matrices, as the shape suggests."""
    paired = table.ndim == 2 and table.dtype.kind in "iuU" and 2 in table.shape and table.size
    if paired and (table.shape != (2, 2) or read_as == "edges" or table.dtype.kind == "U"):
        nodes, pairs = np.unique(table if table.shape[1] == 2 else table.T, return_inverse=True)
        spelt = nodes.astype(str).tolist()
        number = {name: node for node, name in enumerate(in_order(spelt))}
        return Pairs(list(number), np.array([number[name] for name in spelt])[pairs].reshape(-1, 2))
    return Matrices(list(table) if table.ndim == 3 and table.size else [table], names)
