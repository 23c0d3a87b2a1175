"""Writing gossip in whichever format a suffix names."""

import math
from pathlib import Path

from scipy import sparse

from eigengossip.gossip.building.build import Topology, topology
from eigengossip.gossip.building.raw import WEIGHT_ATTRIBUTE
from eigengossip.gossip.core import Gossip
from eigengossip.gossip.formats import gossip_file
from eigengossip.io.files import NOT_XML, PathLike, replacing, strict_json, write_csv, write_text

MAX_CSV_NODES = 5000


def save_topology(gossip: Topology, path: PathLike) -> None:
    """Write gossip to a file that `eigengossip.topology` reads back.

    - ``.json``: the gossip file, which holds any gossip exactly, with names and costs.
    - ``.graphml``: static gossip, as links with ``mixing_weight`` and costs, and labelled nodes.
    - ``.mtx``: static gossip, as the sparse matrix.
    - ``.csv``: static gossip, as the dense matrix with labels, up to 5,000 nodes.
    """
    gossip, path = topology(gossip), Path(path)
    check_export(path, static=gossip.period == 1)
    _WRITERS[path.suffix.lower()](gossip, path)


def check_export(path: Path, static: bool) -> None:
    """Refuse a file name whose format is unknown, or cannot hold gossip of this kind."""
    if (suffix := path.suffix.lower()) not in _WRITERS:
        raise ValueError(
            f"Cannot tell a format from {path.name!r}; end it in .json, .graphml, .mtx or .csv."
        )
    if suffix != ".json" and not static:
        raise ValueError(
            f"A {suffix} file holds one matrix, and this gossip changes from round to round; "
            "use .json."
        )


def _json(gossip: Gossip, path: Path) -> None:
    write_text(path, strict_json(gossip_file.encode(gossip), indent=None))


def _graphml(gossip: Gossip, path: Path) -> None:
    import networkx as nx

    network, matrix = gossip.network, gossip.matrix()
    for name in (*(network.names or ()), *network.costs):
        if NOT_XML.search(name):
            raise ValueError(
                f"GraphML cannot hold a character of {name!r}; rename it, or use .json."
            )
    graph = nx.Graph() if gossip.symmetric else nx.DiGraph()
    graph.add_nodes_from((node, {"label": network.name_of(node)}) for node in range(network.n))
    entries = (sparse.triu(matrix) if gossip.symmetric else matrix).tocoo()
    arcs = zip(entries.col.tolist(), entries.row.tolist(), entries.data.tolist(), strict=True)
    graph.add_weighted_edges_from(arcs, weight=WEIGHT_ATTRIBUTE)
    for name, costs in network.costs.items():
        for (i, j), cost in zip(network.links.tolist(), costs.tolist(), strict=True):
            for arc in ((i, j), (j, i)):
                if graph.has_edge(*arc) and not math.isnan(cost):
                    graph.edges[arc][name] = cost
    with replacing(path) as scratch:
        nx.write_graphml(graph, scratch)


def _matrix_market(gossip: Gossip, path: Path) -> None:
    from scipy.io import mmwrite

    with replacing(path) as scratch, scratch.open("wb") as file:
        mmwrite(file, gossip.matrix(), comment=" W[i, j] weighs what node i receives from node j")


def _csv(gossip: Gossip, path: Path) -> None:
    if gossip.n > MAX_CSV_NODES:
        raise ValueError(f"A CSV matrix is limited to {MAX_CSV_NODES:,} nodes; use .mtx or .json.")
    names = [" ".join(gossip.network.name_of(node).split()) for node in range(gossip.n)]
    if len(set(names) - {""}) < len(names):
        names = [f"{name} ({node})" for node, name in enumerate(names)]
    matrix = gossip.matrix()
    rows = ([name, *matrix[[node]].toarray()[0].tolist()] for node, name in enumerate(names))
    write_csv(path, ["node", *names], rows, quoted=True)


_WRITERS = {".json": _json, ".graphml": _graphml, ".mtx": _matrix_market, ".csv": _csv}
